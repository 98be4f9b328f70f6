//! The checkout's folders, and commands that run in it.

use std::env;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

pub struct Checkout {
    pub root: PathBuf,
    target: PathBuf,
    /// The caller's `PATH`, after the tools that are installed under `target`.
    path: OsString,
}

impl Checkout {
    pub fn find() -> Result<Self> {
        let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("../..").canonicalize()?;
        let program = env::current_exe()?;
        let target = program.ancestors().nth(2).context("run this as `cargo xtask`")?.to_owned();
        let mut checkout = Self { root, target, path: OsString::new() };
        let ours = ["venv", "garage", "node", "etcd-server/usr", "cargo-deny"];
        let ours = ours.map(|name| checkout.output(name).join("bin"));
        let theirs = env::var_os("PATH").unwrap_or_default();
        let folders = ours.into_iter().chain(env::split_paths(&theirs));
        checkout.path = env::join_paths(folders.chain(["/usr/sbin".into()]))?;
        Ok(checkout)
    }

    pub fn venv(&self) -> PathBuf {
        self.target.join("venv")
    }

    pub fn python_tool(&self, name: &str) -> PathBuf {
        self.venv().join("bin").join(name)
    }

    /// A folder for what is built, installed or measured.
    pub fn output(&self, name: &str) -> PathBuf {
        self.target.join(name)
    }

    pub fn binary(&self, profile_folder: &str) -> PathBuf {
        self.output(profile_folder).join("forkyard")
    }

    /// Builds the `forkyard` binary, and returns its path.
    pub fn build_binary(&self, debug: bool) -> Result<PathBuf> {
        let mut build = self.cargo();
        build.args(["build", "--locked", "--package=forkyard"]);
        run("Building", build.args((!debug).then_some("--release")))?;
        Ok(self.binary(if debug { "debug" } else { "release" }))
    }

    pub fn has(&self, program: &str) -> bool {
        which::which_in(program, Some(&self.path), &self.root).is_ok()
    }

    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        command.current_dir(&self.root).env("PATH", &self.path);
        // Root would leave files in the checkout that its owner cannot remove.
        command.env("PYTHONDONTWRITEBYTECODE", "1");
        // `cargo run` describes xtask in these variables, and some build scripts rerun when they
        // change.
        let names = env::vars_os().filter_map(|(name, _)| name.into_string().ok());
        for name in
            names.filter(|n| n.starts_with("CARGO_PKG_") || n.starts_with("CARGO_MANIFEST_"))
        {
            command.env_remove(name);
        }
        command
    }

    pub fn cargo(&self) -> Command {
        self.command(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()))
    }

    pub fn as_root(&self, program: impl AsRef<OsStr>) -> Result<Command> {
        let Some([sudo, options @ ..]) = self.sudo()? else { return Ok(self.command(program)) };
        let mut command = self.command(sudo);
        command.args(options).arg(program);
        Ok(command)
    }

    /// Runs a Python program as root, where it can import the shared harness.
    pub fn python_program(&self, path: &str) -> Result<Command> {
        // Sudo drops `PYTHONPATH`, so `env` sets it afterwards.
        let mut program = self.as_root("env")?;
        program.arg("PYTHONPATH=tests/harness").arg(self.python_tool("python")).arg(path);
        Ok(program)
    }

    /// What to put before a command so that it runs as root, unless this process is root.
    pub fn sudo(&self) -> Result<Option<[String; 4]>> {
        if rustix::process::geteuid().is_root() {
            return Ok(None);
        }
        ensure!(self.has("sudo"), "this step needs root: install sudo, or run this as root");
        let path = format!("PATH={}", self.path.display());
        Ok(Some(["sudo".into(), "--preserve-env".into(), "env".into(), path]))
    }
}

/// Announces a step, and runs it to a successful end.
pub fn run(step: &str, command: &mut Command) -> Result<()> {
    eprintln!("==> {step}");
    let program = command.get_program().display().to_string();
    let status = command.status().with_context(|| format!("cannot run {program}"))?;
    ensure!(status.success(), "this step failed ({status}): {step}");
    Ok(())
}
