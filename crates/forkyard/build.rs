//! Builds the guest agent and the VMM's preload library, which the binary embeds.
//!
//! They need a profile and link flags of their own, and stable Cargo cannot depend on another
//! package's binary, so a nested Cargo builds them.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, io};

use anyhow::{Context, Result, ensure};

const PROFILE: &str = "embedded";

struct Program {
    package: &'static str,
    file: &'static str,
    /// The arguments that follow `cargo rustc`.
    arguments: &'static [&'static str],
}

const PROGRAMS: [Program; 2] = [
    // The agent is linked statically, because it starts from an initrd that has no C library.
    Program {
        package: "forkyard-agent",
        file: "forkyard-agent",
        arguments: &["--bin", "forkyard-agent", "--", "-Ctarget-feature=+crt-static"],
    },
    Program { package: "forkyard-preload", file: "libforkyard_preload.so", arguments: &["--lib"] },
];

fn main() -> Result<()> {
    let out = PathBuf::from(env::var("OUT_DIR")?);
    let workspace = PathBuf::from(env::var("CARGO_MANIFEST_DIR")?).join("../..");
    let triple = env::var("TARGET")?;
    // Debug, release and clippy runs have different `OUT_DIR`s under one target folder.
    let shared = out.ancestors().find(|folder| folder.join(".rustc_info.json").exists());
    let target = shared.unwrap_or(&out).join("nested");

    watch(&workspace.join("Cargo.toml"));
    watch(&workspace.join("Cargo.lock"));
    for program in PROGRAMS {
        let status = cargo(&workspace, &target)?
            .args(["rustc", "--locked", "--profile", PROFILE, "--target", &triple])
            .args(["--package", program.package])
            .args(program.arguments)
            .status()?;
        ensure!(status.success(), "cannot build {}", program.package);
        let built = target.join(&triple).join(PROFILE).join(program.file);
        fs::copy(&built, out.join(program.file))
            .with_context(|| format!("cannot copy {}", built.display()))?;
        watch_sources(&built.with_extension("d"))?;
    }
    Ok(())
}

/// A Cargo that takes neither the outer run's flags nor its folders, which are locked.
fn cargo(workspace: &Path, target: &Path) -> Result<Command> {
    let mut cargo = Command::new(env::var("CARGO")?);
    cargo.current_dir(workspace).stdout(io::stderr());
    cargo.env("CARGO_TARGET_DIR", target).env("CARGO_BUILD_BUILD_DIR", target);
    // Empty values also override Cargo's config files.
    cargo.env("CARGO_ENCODED_RUSTFLAGS", "").env("RUSTC_WORKSPACE_WRAPPER", "");
    cargo.env_remove("RUSTC_BOOTSTRAP").env_remove("CLIPPY_ARGS");
    Ok(cargo)
}

/// Watches the workspace's files that went into a program, and their packages' manifests.
fn watch_sources(dep_info: &Path) -> Result<()> {
    let rule = fs::read_to_string(dep_info)?.replace("\\ ", "\0");
    for source in rule.split_whitespace().skip(1) {
        let source = PathBuf::from(source.replace('\0', " "));
        watch(&source);
        let manifests = source.ancestors().map(|folder| folder.join("Cargo.toml"));
        manifests.filter(|manifest| manifest.exists()).take(1).for_each(|path| watch(&path));
    }
    Ok(())
}

fn watch(path: &Path) {
    println!("cargo::rerun-if-changed={}", path.display());
}
