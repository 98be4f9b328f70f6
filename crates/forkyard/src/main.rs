//! The one binary: the roles of a region's nodes, what sets them up, and the command-line client.

mod bootstrap;
mod certs;
mod dev;
mod doctor;
mod heap;
mod init;
mod node;

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::{Args, CommandFactory, Parser, Subcommand};
use forkyard_cli::{Verb, WorkerVerb};

/// The exit code `EX_CONFIG`, after which the systemd units do not start a node again.
const EXIT_DO_NOT_RESTART: u8 = 78;

#[derive(Parser)]
#[command(version, about)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    #[command(flatten)]
    Client(Verb),
    /// Run a whole region on this machine, in the foreground
    Dev(dev::Options),
    /// Write a new region's configs, certificates and first key
    Init(init::Options),
    /// Check that this host can run its nodes, and say how to mend what it lacks
    Doctor(doctor::Options),
    /// Make a region's CA and its nodes' certificates; renew or revoke them
    Certs(certs::Options),
    /// Run a control node, which keeps the catalog
    Control(Role),
    /// Run a worker, which runs sandboxes; or drain or remove one
    Worker(Worker),
    /// Run a gateway, which serves the public API
    Gateway(Role),
    /// A worker starts this, with a config in JSON
    #[command(hide = true)]
    Pager { config: String },
    /// `dev` starts this, with a worker's config in JSON, and perhaps a deadline
    #[command(hide = true)]
    Preflight { config: String, seconds: Option<u64> },
    /// Write a man page for each command, for a package
    #[command(hide = true)]
    ManPages { folder: PathBuf },
}

#[derive(Args)]
struct Role {
    /// The node's settings, in TOML
    #[arg(long, value_name = "FILE")]
    config: PathBuf,
}

#[derive(Args)]
#[command(args_conflicts_with_subcommands = true, subcommand_negates_reqs = true)]
struct Worker {
    #[command(subcommand)]
    verb: Option<WorkerVerb>,
    /// The node's settings, in TOML
    #[arg(long, value_name = "FILE", required = true)]
    config: Option<PathBuf>,
}

fn main() -> ExitCode {
    let command = match Arguments::try_parse() {
        Ok(Arguments { command: Command::Worker(Worker { verb: Some(verb), .. }) }) => {
            Command::Client(Verb::Worker(verb))
        }
        Ok(arguments) => arguments.command,
        // Clap's usual exit code, 2, could be mistaken for that of the command in the sandbox.
        Err(error) if error.use_stderr() && passes_exit_codes() => {
            _ = error.print();
            return forkyard_cli::FAILED.into();
        }
        Err(error) => error.exit(),
    };
    let failed = if matches!(command, Command::Client(_)) { forkyard_cli::FAILED } else { 1 };
    run(command).unwrap_or_else(|error| {
        _ = writeln!(io::stderr(), "error: {}", forkyard_rpc::chain(error.as_ref()));
        if must_not_restart(&error) { EXIT_DO_NOT_RESTART } else { failed }.into()
    })
}

/// Whether the node was removed or superseded, and so would only exit again if it were restarted.
fn must_not_restart(error: &anyhow::Error) -> bool {
    let Some(node::Error::Role(error)) = error.downcast_ref() else { return false };
    matches!(error.downcast_ref(), Some(forkyard_control::Error::Removed(_)))
        || error.downcast_ref().is_some_and(forkyard_worker::Error::is_superseded)
}

fn passes_exit_codes() -> bool {
    std::env::args_os().nth(1).is_some_and(|verb| Verb::passes_exit_codes(&verb.to_string_lossy()))
}

fn run(command: Command) -> Result<ExitCode> {
    match command {
        Command::Client(verb) => return block_on(forkyard_cli::run(verb, Arguments::command))?,
        Command::Preflight { config, seconds } => {
            return block_on(dev::preflight::serve(&config, seconds));
        }
        Command::Doctor(options) => return doctor::run(options),
        Command::Init(options) => init::run(options)?,
        Command::ManPages { folder } => clap_mangen::generate_to(Arguments::command(), &folder)
            .with_context(|| format!("cannot write man pages in {}", folder.display()))?,
        Command::Certs(options) => certs::run(options)?,
        Command::Dev(options) => block_on(dev::run(options))??,
        Command::Control(role) => block_on(node::control(&role.config))??,
        Command::Worker(role) => block_on(node::worker(&role.config.unwrap_or_default()))??,
        Command::Gateway(role) => block_on(node::gateway(&role.config))??,
        Command::Pager { config } => {
            // This comes before the runtime, since a process with threads cannot change its mount
            // namespace.
            forkyard_pager::isolate().map_err(node::Error::Isolate)?;
            block_on(node::pager(&config))??;
        }
    }
    Ok(ExitCode::SUCCESS)
}

/// Runs `work` on the main thread, and does not wait for the tasks that it leaves.
fn block_on<T>(work: impl Future<Output = T>) -> Result<T> {
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .enable_all()
        .on_thread_park(heap::trim_now_and_then)
        .thread_keep_alive(heap::BLOCKING_THREAD_LINGERS)
        .build()?;
    let outcome = runtime.block_on(work);
    runtime.shutdown_background();
    Ok(outcome)
}

#[test]
fn the_command_line_is_consistent() {
    Arguments::command().debug_assert();
}
