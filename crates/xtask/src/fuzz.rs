//! Builds the targets in `crates/fuzz` with libFuzzer, on the stable toolchain, and runs them.

use std::fs;

use anyhow::Result;

use crate::checkout::{Checkout, run};
use crate::tools;

const TARGETS: [&str; 3] = ["manifest", "layer", "agent"];

/// With a platform named, build scripts are left uninstrumented.
const PLATFORM: &str = "x86_64-unknown-linux-gnu";
const RUSTFLAGS: &str = "-Cpasses=sancov-module -Cllvm-args=-sanitizer-coverage-level=4 \
    -Cllvm-args=-sanitizer-coverage-inline-8bit-counters -Cllvm-args=-sanitizer-coverage-pc-table \
    -Cllvm-args=-sanitizer-coverage-trace-compares -Cdebug-assertions -Coverflow-checks";

#[derive(clap::Args)]
pub struct Options {
    /// The targets to fuzz [default: all of them, in turn]
    #[arg(value_parser = TARGETS)]
    targets: Vec<String>,
    /// How long each target runs, on one core
    #[arg(long, value_name = "N", default_value_t = 120, value_parser = clap::value_parser!(u32).range(1..))]
    seconds: u32,
}

pub fn build_and_run(checkout: &Checkout, Options { targets, seconds }: Options) -> Result<()> {
    tools::install_for_fuzzing(checkout)?;
    let folder = checkout.output("fuzz");
    let mut build = checkout.cargo();
    build.args([
        "build",
        "--locked",
        "--release",
        "--package=forkyard-fuzz",
        "--features=libfuzzer",
    ]);
    build.args(["--target", PLATFORM, "--target-dir"]).arg(&folder).env("RUSTFLAGS", RUSTFLAGS);
    run("Building the fuzz targets", &mut build)?;
    for target in
        TARGETS.iter().filter(|it| targets.is_empty() || targets.iter().any(|named| named == *it))
    {
        // The fuzzer saves new inputs in the first folder that it is given, where the next run
        // finds them.
        let corpus = folder.join("corpus").join(target);
        fs::create_dir_all(&corpus)?;
        let mut fuzzer = checkout.command(folder.join(format!("{PLATFORM}/release/fuzz-{target}")));
        fuzzer.arg(corpus).arg(format!("crates/fuzz/inputs/{target}"));
        fuzzer.arg(format!("-artifact_prefix={}/{target}-", folder.display()));
        fuzzer.arg(format!("-max_total_time={seconds}"));
        fuzzer.args(["-timeout=20", "-use_value_profile=1", "-print_final_stats=1"]);
        run(&format!("Fuzzing {target}"), &mut fuzzer)?;
    }
    Ok(())
}
