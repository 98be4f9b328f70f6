//! Builds a region's binary and runs it under load and faults. The harness is in `chaos-tests/`.

use std::path::{PathBuf, absolute};
use std::process::Command;

use anyhow::Result;

use crate::checkout::{Checkout, run};
use crate::tools;

#[derive(clap::Args)]
pub struct Options {
    /// Start rounds of faults for this long. There is always one, which takes about a minute
    #[arg(long, value_name = "N", default_value_t = 5)]
    minutes: u32,
    /// Decides the faults' order, lengths and targets [default: a random one]
    #[arg(long, value_name = "S")]
    seed: Option<u64>,
    /// Use a debug build, which is quicker to make and slower to run
    #[arg(long)]
    debug: bool,
    /// Put the logs and the history in this new folder, and keep them even if the run passes
    #[arg(long, value_name = "DIR")]
    keep: Option<PathBuf>,
}

impl Options {
    pub const ONE_ROUND: Self = Self { minutes: 0, seed: None, debug: true, keep: None };
}

pub fn build_and_run(checkout: &Checkout, options: Options) -> Result<()> {
    build(checkout, options.debug)?;
    run_built(checkout, options)
}

pub fn build(checkout: &Checkout, debug: bool) -> Result<()> {
    tools::install_for_chaos(checkout)?;
    // The packages are built one at a time, so that the checker turns on no feature in the binary's
    // dependencies.
    for package in ["forkyard", "forkyard-linearizable"] {
        let mut build = checkout.cargo();
        build.args(["build", "--locked", "--package", package]);
        run(&format!("Building {package}"), build.args((!debug).then_some("--release")))?;
    }
    Ok(())
}

pub fn run_built(checkout: &Checkout, options: Options) -> Result<()> {
    let mut chaos = harness(checkout, options.debug, "chaos.json")?;
    chaos.arg(format!("--minutes={}", options.minutes));
    chaos.args(options.seed.map(|seed| format!("--seed={seed}")));
    if let Some(keep) = options.keep {
        chaos.arg("--keep").arg(absolute(keep)?);
    }
    run("Chaos", &mut chaos)
}

/// The command that runs the chaos harness, which writes its report to the file `report` in
/// `target`.
pub fn harness(checkout: &Checkout, debug: bool, report: &str) -> Result<Command> {
    let programs = checkout.output(if debug { "debug" } else { "release" });
    let mut harness = checkout.python_program("chaos-tests/chaos.py")?;
    harness.arg("--programs").arg(programs);
    harness.arg("--json").arg(checkout.output(report));
    Ok(harness)
}
