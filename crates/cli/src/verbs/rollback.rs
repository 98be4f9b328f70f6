//! `rollback`, `undo` and `checkpoints`.

use std::time::SystemTime;

use anyhow::Result;
use forkyard_model::{SandboxId, SnapshotName};

use crate::options::{Shared, checkpoints};
use crate::terminal::table::{since, table};
use crate::terminal::{Progress, printable};

#[derive(clap::Args)]
pub struct Rollback {
    /// The sandbox to take back. It keeps its id, token and URLs
    id: SandboxId,
    /// A snapshot's name or id, or the id of one of the sandbox's checkpoints
    snapshot: SnapshotName,
    #[command(flatten)]
    shared: Shared,
}

#[derive(clap::Args)]
pub struct Undo {
    /// A sandbox that keeps checkpoints
    id: SandboxId,
    #[command(flatten)]
    shared: Shared,
}

#[derive(clap::Args)]
pub struct Checkpoints {
    /// The sandbox that has them
    id: SandboxId,
    /// From now on take one before each command, and keep the last N; 0 turns them off
    #[arg(long, value_name = "N", value_parser = checkpoints())]
    keep: Option<u32>,
    #[command(flatten)]
    shared: Shared,
}

impl Rollback {
    pub async fn run(self) -> Result<()> {
        let api = self.shared.api()?;
        let rolled = Progress::during("Rolling back", api.rollback(&self.id, &self.snapshot)).await;
        self.shared.report(&rolled?, String::new)
    }
}

impl Undo {
    pub async fn run(self) -> Result<()> {
        let answer = Progress::during("Undoing", self.shared.api()?.undo(&self.id)).await?;
        self.shared.report(&answer, || format!("Undid: {}\n", printable(&answer.fields.undone)))
    }
}

impl Checkpoints {
    pub async fn run(self) -> Result<()> {
        let api = self.shared.api()?;
        if let Some(keep) = self.keep {
            api.keep_checkpoints(&self.id, keep).await?;
        }
        let all = api.checkpoints(&self.id).await?;
        let now = SystemTime::now();
        let rows = (all.iter().map(|one| &one.fields))
            .map(|one| [one.snapshot_id.clone(), since(one.created_at, now), one.command.clone()]);
        self.shared.report(&all, || match self.keep {
            Some(_) => String::new(),
            None => table(["ID", "AGE", "TAKEN BEFORE"], rows),
        })
    }
}
