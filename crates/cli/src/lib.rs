//! The command line's verbs for sandboxes. They speak the public API, as any client would.

use std::process::ExitCode;

#[derive(clap::Subcommand)]
pub enum Verb {}

pub async fn run(verb: Verb) -> anyhow::Result<ExitCode> {
    match verb {}
}
