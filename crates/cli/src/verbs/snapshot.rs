//! `snapshot`, `snapshot ls` and `snapshot rm`.

use std::process::ExitCode;
use std::time::SystemTime;

use anyhow::{Context, Result};
use forkyard_api_types::SnapshotRequest;
use forkyard_model::{SandboxId, SnapshotName};
use serde_json::json;

use crate::FAILED;
use crate::client::signed_seconds;
use crate::options::{Shared, seconds};
use crate::terminal::table::{NOTHING, bytes, since, table, until};
use crate::terminal::{Progress, print_error, printable};

const HEADINGS: [&str; 7] = ["ID", "NAME", "SANDBOX", "HOLDS", "ALONE", "AGE", "EXPIRES IN"];

#[derive(clap::Args)]
#[command(args_conflicts_with_subcommands = true, subcommand_negates_reqs = true)]
pub struct Snapshot {
    #[command(subcommand)]
    subcommand: Option<Subcommand>,
    /// The sandbox to capture. It stays as it is, running or paused
    #[arg(required = true)]
    id: Option<SandboxId>,
    /// A name to use in place of its id
    #[arg(short, long)]
    name: Option<SnapshotName>,
    /// Delete it after this long: seconds, or a time such as 7d [default: never]
    #[arg(long, value_name = "TIME", value_parser = seconds)]
    ttl: Option<u64>,
    /// Keep only the disk, so that a sandbox made from it boots
    #[arg(long)]
    disk_only: bool,
    #[command(flatten)]
    shared: Shared,
}

#[derive(clap::Subcommand)]
enum Subcommand {
    /// List the snapshots that are kept
    Ls(Ls),
    /// Delete snapshots. Sandboxes that started from them go on
    Rm(Rm),
}

#[derive(clap::Args)]
struct Ls {
    /// Only those of this sandbox
    id: Option<SandboxId>,
    /// Print only ids, one a line
    #[arg(short, long, conflicts_with = "json")]
    quiet: bool,
    #[command(flatten)]
    shared: Shared,
}

#[derive(clap::Args)]
struct Rm {
    /// Their names or ids
    #[arg(required = true, value_name = "SNAPSHOT")]
    snapshots: Vec<SnapshotName>,
    #[command(flatten)]
    shared: Shared,
}

impl Snapshot {
    pub async fn run(self) -> Result<ExitCode> {
        match self.subcommand {
            Some(Subcommand::Rm(rm)) => return rm.run().await,
            Some(Subcommand::Ls(ls)) => ls.run().await?,
            None => {
                let api = self.shared.api()?;
                let id = self.id.context("name a sandbox")?;
                let new = SnapshotRequest {
                    name: self.name.map(|name| name.to_string()),
                    ttl_seconds: self.ttl.map(signed_seconds),
                    memory: Some(!self.disk_only),
                };
                let kept =
                    Progress::during("Storing the snapshot", api.snapshot(&id, &new)).await?;
                self.shared.report(&kept, || printable(&kept.fields.snapshot_id) + "\n")?;
            }
        }
        Ok(ExitCode::SUCCESS)
    }
}

impl Ls {
    async fn run(self) -> Result<()> {
        let all = self.shared.api()?.snapshots(self.id.as_ref()).await?;
        let snapshots = all.iter().map(|one| &one.fields);
        let now = SystemTime::now();
        let rows = snapshots.clone().map(|one| {
            [
                one.snapshot_id.clone(),
                one.names.first().map_or(NOTHING, |name| name).to_owned(),
                one.sandbox_id.clone(),
                if one.memory { "everything" } else { "disk" }.to_owned(),
                bytes(one.exclusive_bytes),
                since(one.created_at, now),
                until(one.expires_at, now),
            ]
        });
        self.shared.report(&all, || match self.quiet {
            true => snapshots.map(|one| printable(&one.snapshot_id) + "\n").collect(),
            false => table(HEADINGS, rows),
        })
    }
}

impl Rm {
    /// A deletion that fails does not stop the others.
    async fn run(self) -> Result<ExitCode> {
        let api = self.shared.api()?;
        let mut results = Vec::new();
        let mut code = ExitCode::SUCCESS;
        for snapshot in &self.snapshots {
            let error = api.delete_snapshot(snapshot).await.err().map(|error| format!("{error:#}"));
            if let Some(error) = &error {
                print_error(&format!("cannot delete {snapshot}: {error}"));
                code = FAILED.into();
            }
            let deleted = error.is_none();
            results.push(json!({"snapshotID": snapshot, "deleted": deleted, "error": error}));
        }
        self.shared.report(&results, String::new)?;
        Ok(code)
    }
}
