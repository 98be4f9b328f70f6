//! `cargo xtask`: the demo, the packages, benchmarks, chaos runs, fuzzing, and every check and test.

mod bench;
mod chaos;
mod checkout;
mod checks;
mod dist;
mod fuzz;
mod nested;
mod tools;
mod upgrade;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;

use checkout::{Checkout, run};

#[derive(Parser)]
#[command(bin_name = "cargo xtask", about)]
enum Task {
    /// Install what is missing, build, start a region, and fork a sandbox within and across hosts
    Demo {
        /// Use a debug build, which is quicker to make and slower to run
        #[arg(long)]
        debug: bool,
    },
    /// Build, and make a Debian package and a tarball
    Dist(dist::Options),
    /// Install what is missing, build, and measure Forkyard against its baselines
    Bench(bench::Options),
    /// Install what is missing, build, and check that a region under load survives faults
    Chaos(chaos::Options),
    /// Fuzz the parsers of manifests, layers and what an agent says
    Fuzz(fuzz::Options),
    /// Install what is missing, and run the checks and tests
    Test {
        /// Also run the slow end-to-end tests, which are in `tests/e2e/long`
        #[arg(long)]
        long: bool,
        /// Run only the VMMs' conformance tests, under KVM in an emulated outer guest
        #[arg(long, conflicts_with = "long")]
        nested: bool,
        /// Also run the conformance tests for this Firecracker, with the jailer beside it
        #[arg(long, value_name = "PATH", requires = "nested")]
        firecracker: Option<PathBuf>,
        /// Run only the upgrade of a region from the first release, which it builds once
        #[arg(long, conflicts_with_all = ["long", "nested"])]
        upgrade: bool,
    },
}

fn main() -> ExitCode {
    let task = Task::parse();
    let done = Checkout::find().and_then(|checkout| match task {
        Task::Demo { debug } => demo(&checkout, debug),
        Task::Dist(options) => dist::build_and_pack(&checkout, options),
        Task::Bench(options) => bench::run_all(&checkout, options),
        Task::Chaos(options) => chaos::build_and_run(&checkout, options),
        Task::Fuzz(options) => fuzz::build_and_run(&checkout, options),
        Task::Test { nested: true, firecracker, .. } => {
            nested::run_all(&checkout, firecracker.as_deref())
        }
        Task::Test { upgrade: true, .. } => upgrade::build_and_run(&checkout),
        Task::Test { long, .. } => checks::run_all(&checkout, long),
    });
    if let Err(error) = done {
        eprintln!("error: {error:#}");
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}

fn demo(checkout: &Checkout, debug: bool) -> Result<()> {
    tools::install_for_demo(checkout)?;
    let binary = checkout.build_binary(debug)?;
    let mut demo = checkout.python_program("crates/xtask/python/demo.py")?;
    run("Running the demo", demo.arg(binary))
}
