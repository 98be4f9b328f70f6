//! `fork`.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use forkyard_api_types::{ChildRequest, ForkRequest};
use forkyard_model::limits::MAX_FORK_WIDTH;
use forkyard_model::{SandboxId, SnapshotName};

use super::children;
use super::create::StartOptions;
use crate::FAILED;
use crate::client::lineage::{Source, child_outcome};
use crate::client::signed_seconds;
use crate::options::Shared;
use crate::terminal::{Progress, print_error};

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
    start: StartOptions,
    #[command(flatten)]
    shared: Shared,
}

impl Fork {
    pub async fn run(self) -> Result<ExitCode> {
        let api = self.shared.api()?;
        let source = self.id.map(Source::Sandbox).or(self.snapshot.map(Source::Snapshot));
        let source = source.context("name a sandbox, or a snapshot with --snapshot")?;
        let children = match &self.children {
            Some(file) => children::read(file)?,
            None => vec![ChildRequest::default(); self.count.into()],
        };
        let progress = Progress::of_items("Forking", children.len());
        let request = ForkRequest {
            children: Some(children),
            timeout: self.start.timeout.map(signed_seconds),
            allow_internet_access: self.no_egress.then_some(false),
            ..ForkRequest::default()
        };
        let mut children =
            api.fork(&source, self.start.placement.unwrap_or_default(), &request).await?;
        let mut code = ExitCode::SUCCESS;
        while let Some(child) = children.next().await? {
            progress.counter()(1);
            progress.around(|| match child_outcome(&child.fields) {
                Ok(id) => self.shared.report(&child, || format!("{id}\n")),
                Err(failure) => {
                    code = FAILED.into();
                    print_error(&format!("child {}: {failure}", child.fields.index));
                    self.shared.report(&child, String::new)
                }
            })?;
        }
        Ok(code)
    }
}
