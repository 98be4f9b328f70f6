//! `fork`.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use forkyard_model::limits::MAX_FORK_WIDTH;
use forkyard_model::{SandboxId, SnapshotName};

use super::children;
use super::create::Start;
use crate::FAILED;
use crate::client::lineage::{Birth, ChildPolicy, NewChild, NewFork, Source};
use crate::options::Shared;
use crate::terminal::{Progress, complain};

#[derive(clap::Args)]
pub struct Fork {
    /// The sandbox to fork, running or paused
    #[arg(required_unless_present = "snapshot")]
    id: Option<SandboxId>,
    /// Fork this snapshot, by its name or id, in place of a sandbox
    #[arg(long, conflicts_with = "id")]
    snapshot: Option<SnapshotName>,
    /// How many children to make
    #[arg(short = 'n', long, value_name = "N", default_value_t = 1)]
    #[arg(value_parser = clap::value_parser!(u16).range(1..=MAX_FORK_WIDTH as i64))]
    count: u16,
    /// Make a child for each line, such as {"envVars": {"SEED": "1"}, "metadata": {"try": "a"}}.
    /// Use - for standard input
    #[arg(long, value_name = "FILE", conflicts_with = "count")]
    children: Option<PathBuf>,
    /// Cut the children off from the network, so that none repeats a request of its parent
    #[arg(long)]
    no_egress: bool,
    #[command(flatten)]
    start: Start,
    #[command(flatten)]
    shared: Shared,
}

impl Fork {
    pub async fn run(self) -> Result<ExitCode> {
        let api = self.shared.api()?;
        let source = self.id.map(Source::Sandbox).or(self.snapshot.map(Source::Snapshot));
        let new = NewFork {
            policy: ChildPolicy { internet: self.no_egress.then_some(false), ..Default::default() },
            source: source.context("name a sandbox, or a snapshot with --snapshot")?,
            children: match &self.children {
                Some(file) => children::read(file)?,
                None => vec![NewChild::default(); self.count.into()],
            },
            timeout: self.start.timeout,
            placement: self.start.placement.unwrap_or_default(),
        };
        let progress = Progress::of_items("Forking", new.children.len());
        let (mut births, mut code) = (api.fork(&new).await?, ExitCode::SUCCESS);
        while let Some(child) = births.next().await? {
            progress.counter()(1);
            progress.around(|| match &child.fields.birth {
                Birth::Sandbox(born) => self.shared.report(&child, || format!("{}\n", born.id)),
                Birth::Error(failure) => {
                    code = FAILED.into();
                    complain(&format!("child {}: {failure}", child.fields.index));
                    self.shared.report(&child, String::new)
                }
            })?;
        }
        Ok(code)
    }
}
