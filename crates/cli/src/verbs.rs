//! The verbs, a module for each or for a few of a kind.

mod audit;
mod bench;
mod children;
mod cluster;
mod cp;
mod create;
mod exec;
mod fork;
mod key;
mod kill;
mod logs;
mod ls;
mod pause;
mod port_forward;
mod rollback;
mod run;
mod shell;
mod snapshot;
mod status;
mod store;
mod story;
mod team;
mod template;
mod tree;
mod volume;
mod worker;
mod working_tree;

use std::process::ExitCode;

use anyhow::Result;

use crate::{mcp, terminal};
pub use worker::WorkerVerb;

#[derive(clap::Subcommand)]
pub enum Verb {
    /// Run a command on a copy of this working tree, in a sandbox of its own
    Run(run::Run),
    /// Start a sandbox from a template or a snapshot, and print its id
    Create(create::Create),
    /// List the sandboxes
    Ls(ls::Ls),
    /// Run a command in a sandbox
    Exec(exec::Exec),
    /// Open a terminal in a sandbox
    Shell(shell::Shell),
    /// Copy a file into or out of a sandbox
    Cp(cp::Cp),
    /// Show a sandbox's recent commands and their output
    Logs(logs::Logs),
    /// Tell all that happened to a sandbox, also after its end
    Story(story::Story),
    /// Follow sandboxes' lifecycle events as they happen
    Events(story::Events),
    /// Show the vCPU time, memory and storage that a sandbox or a team has used
    Usage(story::Usage),
    /// Carry TCP connections from local ports into a sandbox
    PortForward(port_forward::PortForward),
    /// Fork a sandbox or a snapshot, and print each child's id as it becomes ready
    Fork(fork::Fork),
    /// Show who came from whom, and what their snapshots hold
    Tree(tree::Tree),
    /// Move a sandbox into the object store, and free its host
    Pause(pause::Pause),
    /// Run a paused sandbox again, or give a running one more time
    Resume(pause::Resume),
    /// Keep a snapshot of a sandbox, or list or delete snapshots
    Snapshot(snapshot::Snapshot),
    /// Take a sandbox back to a snapshot or a checkpoint
    Rollback(rollback::Rollback),
    /// Take back a sandbox's last command
    Undo(rollback::Undo),
    /// List a sandbox's checkpoints, or set how many it keeps
    Checkpoints(rollback::Checkpoints),
    /// End sandboxes
    Kill(kill::Kill),
    /// Build templates from images, Dockerfiles or stock recipes; list and delete them
    #[command(subcommand)]
    Template(template::Template),
    /// Make, list and delete volumes
    #[command(subcommand)]
    Volume(volume::Volume),
    /// Show a team's quotas, or make, change and delete teams
    #[command(subcommand)]
    Team(team::Team),
    /// Issue, list and revoke API keys
    #[command(subcommand)]
    Key(key::Key),
    /// Show who changed what, newest first
    Audit(audit::Audit),
    /// Look at the region, change its control nodes, upgrade it or back it up
    #[command(subcommand)]
    Cluster(cluster::Cluster),
    /// The binary's own `worker` command contains these verbs, since that command also runs a
    /// worker.
    #[command(skip)]
    Worker(WorkerVerb),
    /// Check the object store against the catalog
    #[command(subcommand)]
    Store(store::Store),
    /// Put a region under load, and report its latencies
    Bench(bench::Bench),
    /// Serve sandboxes as MCP tools, on standard input and output
    Mcp(mcp::Mcp),
    /// Print a shell's completion script
    Completions {
        #[arg(ignore_case = true)]
        shell: clap_complete::Shell,
    },
}

impl Verb {
    /// Whether the verb of that name ends with its command's exit code.
    pub fn passes_exit_codes(name: &str) -> bool {
        matches!(name, "run" | "exec" | "shell")
    }

    pub(crate) async fn run(self, program: fn() -> clap::Command) -> Result<ExitCode> {
        match self {
            Self::Run(verb) => return verb.run().await,
            Self::Exec(verb) => return verb.run().await,
            Self::Shell(verb) => return verb.run().await,
            Self::Cp(verb) => return verb.run().await,
            Self::Fork(verb) => return verb.run().await,
            Self::Kill(verb) => return verb.run().await,
            Self::Bench(verb) => return verb.run().await,
            Self::Worker(verb) => return verb.run().await,
            Self::Cluster(verb) => verb.run().await?,
            Self::Template(verb) => verb.run().await?,
            Self::Volume(verb) => verb.run().await?,
            Self::Team(verb) => verb.run().await?,
            Self::Key(verb) => verb.run().await?,
            Self::Audit(verb) => verb.run().await?,
            Self::Store(verb) => verb.run().await?,
            Self::Create(verb) => verb.run().await?,
            Self::Ls(verb) => verb.run().await?,
            Self::Logs(verb) => verb.run().await?,
            Self::Story(verb) => verb.run().await?,
            Self::Events(verb) => verb.run().await?,
            Self::Usage(verb) => verb.run().await?,
            Self::PortForward(verb) => verb.run().await?,
            Self::Tree(verb) => verb.run().await?,
            Self::Pause(verb) => verb.run().await?,
            Self::Resume(verb) => verb.run().await?,
            Self::Snapshot(verb) => return verb.run().await,
            Self::Rollback(verb) => verb.run().await?,
            Self::Undo(verb) => verb.run().await?,
            Self::Checkpoints(verb) => verb.run().await?,
            Self::Mcp(verb) => verb.run().await?,
            Self::Completions { shell } => {
                // The script goes to a buffer first, since the generator panics if it cannot write.
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut program(), "forkyard", &mut script);
                terminal::print(&String::from_utf8_lossy(&script))?;
            }
        }
        Ok(ExitCode::SUCCESS)
    }
}
