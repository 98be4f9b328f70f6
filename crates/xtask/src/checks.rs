//! Every check and test, quickest first. None changes a tracked file.

use std::panic::resume_unwind;
use std::process::Command;
use std::thread;
use std::time::Instant;

use anyhow::{Result, ensure};

use crate::checkout::{Checkout, run};
use crate::{chaos, dist, tools};

const END_TO_END: &str = "tests/e2e";
/// Pytest runs two files at once, because one process mostly waits for a single guest. Each process
/// has regions of its own. Files keep their order: sorted by their count of tests, the slowest
/// would come last and run alone.
const TWO_FILES_AT_ONCE: [&str; 3] =
    ["--numprocesses=2", "--dist=loadfile", "--no-loadscope-reorder"];
/// The benchmarks wait for an idle machine, and the installation keeps both cores busy.
const LONG_TESTS_THAT_RUN_ALONE: [&str; 2] = ["long_bench.py", "long_install.py"];

pub fn run_all(checkout: &Checkout, long: bool) -> Result<()> {
    let started = Instant::now();
    run("rustfmt", checkout.cargo().args(["fmt", "--all", "--check"]))?;
    thread::scope(|scope| {
        let linted =
            scope.spawn(|| tools::install_for_tests(checkout).and_then(|()| lint(checkout)));
        let built = build(checkout);
        linted.join().unwrap_or_else(|panic| resume_unwind(panic)).and(built)
    })?;
    rust_tests(checkout)?;
    run("End-to-end tests", pytest(checkout, "test_*.py")?.args(TWO_FILES_AT_ONCE))?;
    chaos::run_built(checkout, chaos::Options::ONE_ROUND)?;
    if long {
        long_tests(checkout)?;
    }
    eprintln!("==> Everything passed, in {} s", started.elapsed().as_secs());
    Ok(())
}

/// Builds everything with the tests' features, so that the binary costs no second build of the
/// dependencies.
pub fn build(checkout: &Checkout) -> Result<()> {
    let build = ["build", "--locked", "--workspace", "--all-targets"];
    run("clippy, and building", cargo_with_clippy(checkout).args(build))
}

/// Clippy compiles the workspace's crates as it lints them, and denies warnings. `cargo clippy`
/// shares nothing with a build, and would go through every dependency a second time.
fn cargo_with_clippy(checkout: &Checkout) -> Command {
    let mut cargo = checkout.cargo();
    cargo.env("RUSTC_WORKSPACE_WRAPPER", "clippy-driver").env("CLIPPY_ARGS", "--deny=warnings");
    cargo
}

/// Runs every check that needs no build.
fn lint(checkout: &Checkout) -> Result<()> {
    let tool = |name| checkout.command(checkout.python_tool(name));
    let python = files(checkout, &["*.py"])?;
    run("ruff check", tool("ruff").arg("check").args(&python))?;
    run("ruff format", tool("ruff").args(["format", "--check"]).args(&python))?;
    let programs = python.iter().filter(|file| !file.starts_with(END_TO_END));
    run("mypy", tool("mypy").arg("--strict").args(programs))?;

    let javascript = checkout.root.join(tools::JAVASCRIPT);
    let mut eslint = checkout.command(javascript.join("node_modules/.bin/eslint"));
    eslint.args(["--max-warnings=0", "--config"]).arg(javascript.join("eslint.config.js"));
    run("eslint", eslint.args(files(checkout, &["*.js", "*.mjs", "*.cjs"])?))?;
    let mut tsc = checkout.command(javascript.join("node_modules/.bin/tsc"));
    run("tsc", tsc.arg("--project").arg(javascript.join("console.tsconfig.json")))?;

    let scripts = files(checkout, &["*.sh", ".ci/run"])?;
    let strictness = ["--shell=sh", "--severity=warning"];
    run("shellcheck", checkout.command("shellcheck").args(strictness).args(scripts))?;

    let deny = ["--locked", "--log-level=error", "check", "licenses", "sources", "bans"];
    run("cargo deny", checkout.command("cargo-deny").args(deny))
}

fn rust_tests(checkout: &Checkout) -> Result<()> {
    let mut test = cargo_with_clippy(checkout);
    test.args(["test", "--locked", "--workspace", "--no-fail-fast"]);
    // Tests make namespaces and serve page faults. Only they run as root, and the build does not.
    if let Some(sudo) = checkout.sudo()? {
        test.arg(format!("--config=target.'cfg(unix)'.runner={sudo:?}"));
    }
    run("Rust tests", &mut test)
}

fn long_tests(checkout: &Checkout) -> Result<()> {
    tools::install_for_long_tests(checkout)?;
    let packages = checkout.output("debug/dist");
    // Old packages are removed, because the deployment test takes whichever package it finds there.
    _ = std::fs::remove_dir_all(&packages);
    dist::pack(checkout, &checkout.binary("debug"), &packages)?;
    let mut paired = pytest(checkout, "long_*.py")?;
    paired.args(TWO_FILES_AT_ONCE);
    paired.args(LONG_TESTS_THAT_RUN_ALONE.map(|file| format!("--ignore-glob=*/{file}")));
    paired.env("FORKYARD_TEST_BLANK_HOST", tools::blank_host(checkout)?);
    let paired = run("Long end-to-end tests", paired.env("FORKYARD_TEST_DIST", packages));
    let mut alone = pytest(checkout, &LONG_TESTS_THAT_RUN_ALONE.join(" "))?;
    paired.and(run("Long end-to-end tests that run alone", &mut alone))
}

fn pytest(checkout: &Checkout, pattern: &str) -> Result<Command> {
    let mut pytest = checkout.as_root(checkout.python_tool("pytest"))?;
    pytest.arg(format!("--override-ini=python_files={pattern}")).arg(END_TO_END);
    let qemus = tools::qemus(checkout)?;
    pytest.args(qemus.iter().map(|qemu| format!("--vmm=tcg:{}", qemu.display())));
    pytest.env("FORKYARD_TEST_REGISTRY", tools::registry(checkout)?);
    pytest.env("FORKYARD_TEST_PROMETHEUS", tools::prometheus(checkout)?);
    pytest.env("FORKYARD_BINARY", checkout.binary("debug"));
    Ok(pytest)
}

/// The files that match, whether they are committed yet or not.
fn files(checkout: &Checkout, patterns: &[&str]) -> Result<Vec<String>> {
    let mut git = checkout.command("git");
    git.args(["ls-files", "-z", "--cached", "--others", "--exclude-standard", "--"]).args(patterns);
    let listed = git.output()?;
    ensure!(listed.status.success(), "git: {}", String::from_utf8_lossy(&listed.stderr).trim());
    let listed = String::from_utf8(listed.stdout)?;
    let present = listed.split_terminator('\0').filter(|file| checkout.root.join(file).exists());
    Ok(present.map(str::to_owned).collect())
}
