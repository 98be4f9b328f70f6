//! Builds the benchmarks and runs them. They are in `bench/`.

use std::path::{PathBuf, absolute};

use anyhow::Result;

use crate::checkout::{Checkout, run};
use crate::tools;

#[derive(clap::Args)]
pub struct Options {
    /// Where the figures go [default: target/bench/figures.json]
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
    /// Where the plots go [default: target/bench]
    #[arg(long, value_name = "DIR")]
    plots: Option<PathBuf>,
    /// Run this case alone: start, fanout, idle, large, remote, depth, sizes, commits or scale. It
    /// can be repeated
    #[arg(long, value_name = "CASE")]
    only: Vec<String>,
    /// Take an eighth of the samples
    #[arg(long)]
    quick: bool,
}

pub fn run_all(checkout: &Checkout, options: Options) -> Result<()> {
    tools::install_for_bench(checkout)?;
    let build =
        ["build", "--locked", "--release", "--package=forkyard", "--package=forkyard-bench"];
    run("Building", checkout.cargo().args(build))?;

    let plots = absolute(options.plots.unwrap_or_else(|| checkout.output("bench")))?;
    let json = absolute(options.json.unwrap_or_else(|| plots.join("figures.json")))?;
    // The folder is made here so that it belongs to the caller and not to root. If this fails, the
    // benchmarks report it.
    _ = std::fs::create_dir_all(&plots);

    let mut bench = checkout.python_program("bench/run.py")?;
    bench.arg("--programs").arg(checkout.output("release"));
    bench.arg("--plots").arg(plots).arg("--json").arg(json);
    bench.args(options.only.iter().map(|case| format!("--only={case}")));
    run("Running the benchmarks", bench.args(options.quick.then_some("--quick")))
}
