//! The command line's verbs, and the MCP server. Both speak the public API through
//! `client`, as any other program would.

mod client;
mod mcp;
mod options;
mod recipe;
mod signals;
mod terminal;
mod verbs;

use std::process::ExitCode;

use terminal::{OutputClosed, printable};
pub use verbs::{Verb, WorkerVerb};

/// The exit code of Forkyard's own failure. `env`, `timeout` and `git bisect` also set it apart
/// from a command's.
pub const FAILED: u8 = 125;

/// `program` is the whole command line, for completions. An error is one line, and safe to print
/// to a terminal.
pub async fn run(verb: Verb, program: fn() -> clap::Command) -> anyhow::Result<ExitCode> {
    match verb.run(program).await {
        Err(error) if error.is::<OutputClosed>() => Ok(signals::exit_code(signals::SIGPIPE)),
        Err(error) => Err(anyhow::Error::msg(printable(&format!("{error:#}")))),
        code => code,
    }
}
