//! The command line's verbs for sandboxes. They speak the public API, as any client would.

mod api;
mod cp;
mod exec;
mod guest;
mod lifecycle;
mod ls;
mod options;
mod signals;
mod terminal;

use std::process::ExitCode;

use terminal::{OutputClosed, printable};

#[derive(clap::Subcommand)]
pub enum Verb {
    /// Start a sandbox and print its id
    Create(lifecycle::Create),
    /// List the running sandboxes
    Ls(ls::Ls),
    /// Run a command in a sandbox
    Exec(exec::Exec),
    /// Copy a file into or out of a sandbox
    Cp(cp::Cp),
    /// Fork a running sandbox and print its children's ids
    Fork(lifecycle::Fork),
    /// End sandboxes
    Kill(lifecycle::Kill),
}

/// An error is one line, and safe to print to a terminal.
pub async fn run(verb: Verb) -> anyhow::Result<ExitCode> {
    let outcome = match verb {
        Verb::Create(create) => create.run().await,
        Verb::Ls(ls) => ls.run().await,
        Verb::Exec(exec) => exec.run().await,
        Verb::Cp(cp) => cp.run().await,
        Verb::Fork(fork) => fork.run().await,
        Verb::Kill(kill) => kill.run().await,
    };
    match outcome {
        Err(error) if error.is::<OutputClosed>() => Ok(signals::exit_code(signals::SIGPIPE)),
        Err(error) => Err(anyhow::Error::msg(printable(&format!("{error:#}")))),
        code => code,
    }
}
