//! Installs what the demo, the benchmarks, chaos runs and the tests need, and only what is missing.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result};

use crate::checkout::{Checkout, run};

const TO_RUN: [&str; 10] = [
    "build-essential",
    "ca-certificates",
    "debian-archive-keyring",
    "e2fsprogs",
    "git",
    "mmdebstrap",
    "mount",
    "python3-venv",
    "qemu-system-x86",
    "xz-utils",
];
const TO_BENCH: [&str; 1] = ["iproute2"];
const FOR_CHAOS: [&str; 2] = ["iproute2", "nftables"];
const TO_TEST: [&str; 4] = ["busybox-static", "debootstrap", "shellcheck", "slirp4netns"];
const TO_PACK: [&str; 2] = ["binutils", "dpkg-dev"];
const TO_TEST_LONG: [&str; 1] = ["chromium"];
const TO_NEST: [&str; 3] = ["busybox-static", "cpio", "kmod"];

const SDK: &str = "e2b==2.68.0";
const S3_CLIENT: &str = "boto3==1.45.8";
const BLAKE3: &str = "blake3==1.0.12";
const PYTHON_TO_BENCH: [&str; 2] = [S3_CLIENT, "matplotlib==3.11.2"];
const PYTHON_TO_TEST: [&str; 12] = [
    BLAKE3,
    "cryptography==51.0.1",
    "e2b-code-interpreter==2.11.15",
    "jupyter-client==8.10.0",
    "markdown-it-py==4.4.0",
    "mcp==2.4.1",
    "mypy==2.5.0",
    "pandastack==0.10.0",
    "pytest==9.2.0",
    "pytest-xdist==3.9.0",
    "ruff==0.17.8",
    "websockets==17.4",
];

const PYTHON_TO_TEST_LONG: [&str; 2] = ["opentelemetry-proto==1.46.2", "playwright==1.66.1"];

/// A Rust program that Debian does not package.
struct RustProgram {
    name: &'static str,
    conda_version: &'static str,
    crate_version: &'static str,
    /// Arguments of `cargo install` that keep the build short.
    build_arguments: &'static [&'static str],
}

const CARGO_DENY: RustProgram = RustProgram {
    name: "cargo-deny",
    conda_version: "0.19.0",
    crate_version: "0.22.3",
    build_arguments: &["--debug", "--config=profile.dev.debug=false"],
};
/// The S3 server. The tests move gigabytes through it, so it needs some optimisation.
const GARAGE: RustProgram = RustProgram {
    name: "garage",
    conda_version: "2.2.0",
    crate_version: "2.5.0",
    build_arguments: &[
        "--no-default-features",
        "--features=bundled-libs,sqlite",
        "--config=profile.release.opt-level=1",
    ],
};
const CONDA_NODE: &str = "nodejs=22.21.1";
/// The oldest version of Node.js that E2B's JavaScript SDK supports.
const OLDEST_NODE: [u32; 2] = [22, 19];

/// The npm package that contains the JavaScript tests and their tools.
pub const JAVASCRIPT: &str = "tests/e2e/javascript";

pub fn install_for_demo(checkout: &Checkout) -> Result<()> {
    debian_packages(checkout, &TO_RUN)?;
    python_packages(checkout, &[SDK])
}

pub fn install_for_bench(checkout: &Checkout) -> Result<()> {
    debian_packages(checkout, &[&TO_RUN[..], &TO_BENCH].concat())?;
    rust_program(checkout, &GARAGE)?;
    if !checkout.has("etcd") {
        unpacked(checkout, "etcd-server")?;
    }
    python_packages(checkout, &[&[SDK][..], &PYTHON_TO_BENCH].concat())
}

pub fn install_for_chaos(checkout: &Checkout) -> Result<()> {
    debian_packages(checkout, &[&TO_RUN[..], &FOR_CHAOS].concat())?;
    rust_program(checkout, &GARAGE)?;
    python_packages(checkout, &[SDK, S3_CLIENT, BLAKE3])
}

/// Installs a C++ compiler, which libFuzzer needs.
pub fn install_for_fuzzing(checkout: &Checkout) -> Result<()> {
    debian_packages(checkout, &["g++"])
}

pub fn install_for_tests(checkout: &Checkout) -> Result<()> {
    debian_packages(checkout, &[&TO_RUN[..], &FOR_CHAOS, &TO_TEST].concat())?;
    rust_program(checkout, &GARAGE)?;
    rust_program(checkout, &CARGO_DENY)?;
    node(checkout)?;
    npm_packages(checkout)?;
    registry(checkout)?;
    prometheus(checkout)?;
    python_packages(checkout, &[&[SDK][..], &PYTHON_TO_BENCH, &PYTHON_TO_TEST].concat())
}

/// Call this after [`install_for_tests`].
pub fn install_for_long_tests(checkout: &Checkout) -> Result<()> {
    install_for_bench(checkout)?;
    debian_packages(checkout, &[&TO_PACK[..], &TO_TEST_LONG].concat())?;
    let python = [&[SDK][..], &PYTHON_TO_BENCH, &PYTHON_TO_TEST, &PYTHON_TO_TEST_LONG];
    python_packages(checkout, &python.concat())
}

pub fn install_for_packing(checkout: &Checkout) -> Result<()> {
    debian_packages(checkout, &TO_PACK)
}

/// Returns where the outer guest's kernel is unpacked.
pub fn install_for_nesting(checkout: &Checkout) -> Result<PathBuf> {
    debian_packages(checkout, &[&TO_RUN[..], &FOR_CHAOS, &TO_NEST].concat())?;
    python_packages(checkout, &[&[SDK][..], &PYTHON_TO_BENCH, &PYTHON_TO_TEST].concat())?;
    unpacked(checkout, "kernel")
}

/// The QEMUs to test under: the system's and, if that is QEMU 7, also QEMU 10. The last is the
/// newest.
pub fn qemus(checkout: &Checkout) -> Result<Vec<PathBuf>> {
    let system = PathBuf::from("/usr/bin/qemu-system-x86_64");
    let version = checkout.command(&system).arg("--version").output()?.stdout;
    if !String::from_utf8_lossy(&version).contains("version 7.") {
        return Ok(vec![system]);
    }
    Ok(vec![system, unpacked(checkout, "qemu")?.join("usr/bin/qemu-system-x86_64")])
}

pub fn registry(checkout: &Checkout) -> Result<PathBuf> {
    Ok(unpacked(checkout, "registry")?.join("usr/bin/docker-registry"))
}

/// The folder that contains `prometheus` and `promtool`.
pub fn prometheus(checkout: &Checkout) -> Result<PathBuf> {
    Ok(unpacked(checkout, "prometheus")?.join("usr/bin"))
}

/// The root file system that the deployment test boots its hosts from.
pub fn blank_host(checkout: &Checkout) -> Result<PathBuf> {
    let folder = checkout.output("blank-host");
    if !folder.exists() {
        let step = format!("Making a Debian with systemd in {}", folder.display());
        run(&step, checkout.as_root("sh")?.arg("crates/xtask/blank-host.sh").arg(&folder))?;
    }
    Ok(folder)
}

fn unpacked(checkout: &Checkout, what: &str) -> Result<PathBuf> {
    let folder = checkout.output(what);
    if !folder.exists() {
        let step = format!("Unpacking a Debian {what} into {}", folder.display());
        run(&step, checkout.as_root("sh")?.args(["crates/xtask/unpack.sh", what]).arg(&folder))?;
    }
    Ok(folder)
}

fn debian_packages(checkout: &Checkout, wanted: &[&str]) -> Result<()> {
    let mut query = checkout.command("dpkg-query");
    query.args(["--show", "--showformat=${Package} ${db:Status-Status}\n"]);
    let known = query.output().context("cannot run dpkg-query: this command needs Debian")?;
    let known = String::from_utf8_lossy(&known.stdout);
    let has = |name: &str| known.lines().any(|line| line.strip_suffix(" installed") == Some(name));
    let missing: Vec<_> = wanted.iter().copied().filter(|name| !has(name)).collect();
    if missing.is_empty() {
        return Ok(());
    }
    let step = format!("Installing with apt: {}", missing.join(" "));
    let mut apt = checkout.as_root("sh")?;
    // A broken third-party source fails the update, though Debian's own were fetched.
    let script = r#"apt-get update -qq; apt-get install -qq --no-install-recommends "$@""#;
    run(
        &step,
        apt.args(["-c", script, "sh"]).args(missing).env("DEBIAN_FRONTEND", "noninteractive"),
    )
}

fn python_packages(checkout: &Checkout, wanted: &[&str]) -> Result<()> {
    let venv = checkout.venv();
    // The receipt is written last, so that an interrupted installation is done again.
    let receipt = venv.join("installed.txt");
    let installed = fs::read_to_string(&receipt).unwrap_or_default();
    if wanted.iter().all(|pin| installed.lines().any(|line| line == *pin)) {
        return Ok(());
    }
    let mut create = checkout.command("/usr/bin/python3");
    let step = format!("Making a Python environment in {}", venv.display());
    run(&step, create.args(["-m", "venv", "--clear"]).arg(&venv))?;
    let mut pip = checkout.command(checkout.python_tool("pip"));
    let step = format!("Installing into it: {}", wanted.join(" "));
    run(&step, pip.args(["install", "--quiet"]).args(wanted))?;
    Ok(fs::write(receipt, wanted.join("\n"))?)
}

/// Installs a program from conda-forge, or without `micromamba` builds it, which takes minutes.
fn rust_program(checkout: &Checkout, program: &RustProgram) -> Result<()> {
    let RustProgram { name, conda_version, crate_version, build_arguments } = *program;
    if checkout.has(name) {
        return Ok(());
    }
    if checkout.has("micromamba") {
        return from_conda_forge(checkout, name, &format!("{name}={conda_version}"));
    }
    let root = checkout.output(name);
    let mut install = checkout.cargo();
    install.args(["install", "--locked", "--quiet"]).args(build_arguments).arg("--root").arg(&root);
    let step = format!("Building {name} {crate_version} from crates.io into {}", root.display());
    run(&step, install.arg(format!("{name}@{crate_version}")))
}

fn node(checkout: &Checkout) -> Result<()> {
    let version = checkout.command("node").arg("--version").output().map(|run| run.stdout);
    let version = String::from_utf8(version.unwrap_or_default())?;
    let numbers = version.trim_start_matches('v').split('.').map_while(|n| n.parse::<u32>().ok());
    if numbers.ge(OLDEST_NODE) && checkout.has("npm") {
        return Ok(());
    }
    if checkout.has("micromamba") {
        return from_conda_forge(checkout, "node", CONDA_NODE);
    }
    debian_packages(checkout, &["bubblewrap"])?;
    let folder = checkout.output("node");
    let step = format!("Unpacking Node.js from Debian testing into {}", folder.display());
    run(&step, checkout.as_root("sh")?.arg("crates/xtask/node.sh").arg(&folder))
}

fn from_conda_forge(checkout: &Checkout, program: &str, pin: &str) -> Result<()> {
    let prefix = checkout.output(program);
    let mut create = checkout.command("micromamba");
    create.args(["create", "--yes", "--quiet", "--override-channels", "--channel=conda-forge"]);
    let step = format!("Installing {pin} from conda-forge into {}", prefix.display());
    run(&step, create.arg("--prefix").arg(&prefix).arg(pin))
}

fn npm_packages(checkout: &Checkout) -> Result<()> {
    let folder = checkout.root.join(JAVASCRIPT);
    let wanted = fs::read(folder.join("package-lock.json"))?;
    // `npm ci` begins by removing the receipt, so an interrupted installation is done again.
    let receipt = folder.join("node_modules/.installed.json");
    if fs::read(&receipt).is_ok_and(|installed| installed == wanted) {
        return Ok(());
    }
    let mut npm = checkout.command("npm");
    npm.args(["ci", "--no-audit", "--no-fund", "--no-update-notifier"]).current_dir(&folder);
    run(&format!("Installing with npm into {JAVASCRIPT}"), &mut npm)?;
    Ok(fs::write(receipt, wanted)?)
}
