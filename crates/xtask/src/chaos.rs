//! Builds a region's binary and runs it under load and faults. The harness is in `chaos-tests/`.

use std::path::{PathBuf, absolute};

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
    tools::install_for_chaos(checkout)?;
    // One at a time, so that the checker turns on no feature in the binary's dependencies.
    for package in ["forkyard", "forkyard-linearizable"] {
        let mut build = checkout.cargo();
        build.args(["build", "--locked", "--package", package]);
        run(&format!("Building {package}"), build.args((!options.debug).then_some("--release")))?;
    }
    run_built(checkout, options)
}

pub fn run_built(checkout: &Checkout, options: Options) -> Result<()> {
    let programs = checkout.output(if options.debug { "debug" } else { "release" });
    let mut chaos = checkout.as_root("env")?;
    chaos.arg("PYTHONPATH=crates/xtask/python").arg(checkout.python_tool("python"));
    chaos.args(["chaos-tests/chaos.py", "--programs"]).arg(programs);
    chaos.arg("--json").arg(checkout.output("chaos.json"));
    chaos.arg(format!("--minutes={}", options.minutes));
    chaos.args(options.seed.map(|seed| format!("--seed={seed}")));
    if let Some(keep) = options.keep {
        chaos.arg("--keep").arg(absolute(keep)?);
    }
    run("Chaos", &mut chaos)
}
