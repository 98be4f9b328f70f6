//! Rolls a region of the first release to this build. The harness is in `chaos-tests/upgrade`.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result};

use crate::chaos;
use crate::checkout::{Checkout, run};

const FIRST_RELEASE: &str = "3af2a3f";

pub fn build_and_run(checkout: &Checkout) -> Result<()> {
    chaos::build(checkout, true)?;
    let released = released_binary(checkout)?;
    let mut harness = chaos::harness(checkout, true, "upgrade.json")?;
    run("Upgrading from the first release", harness.arg("--upgrade-from").arg(released))
}

/// The first release's binary, which is built from git once. Only the binary is kept.
fn released_binary(checkout: &Checkout) -> Result<PathBuf> {
    let folder = checkout.output("released").join(FIRST_RELEASE);
    let source = folder.join("source");
    let binary = folder.join("forkyard");
    if binary.exists() {
        return Ok(binary);
    }
    fs::create_dir_all(&source)?;
    let archive = folder.join("source.tar");
    let mut git = checkout.command("git");
    git.args(["archive", FIRST_RELEASE, "--output"]).arg(&archive);
    run("Taking the first release from git", &mut git)
        .context("a shallow clone needs `git fetch --unshallow`")?;
    let mut tar = checkout.command("tar");
    run("Unpacking it", tar.arg("--extract").arg("--file").arg(&archive).current_dir(&source))?;

    // The release's build script builds the agent in the nearest folder that has this file, which
    // Cargo writes only when it ends. Without the file it would use this checkout's folder, and the
    // two releases' agents would be mixed.
    fs::create_dir_all(source.join("target"))?;
    fs::write(source.join("target/.rustc_info.json"), "")?;
    let mut build = checkout.cargo();
    build.current_dir(&source).env("CARGO_TARGET_DIR", source.join("target"));
    build.env("CARGO_INCREMENTAL", "0").env("CARGO_PROFILE_DEV_DEBUG", "false");
    run("Building the first release", build.args(["build", "--locked", "--package=forkyard"]))?;
    fs::rename(source.join("target/debug/forkyard"), &binary)?;
    fs::remove_file(archive)?;
    fs::remove_dir_all(source)?;
    Ok(binary)
}
