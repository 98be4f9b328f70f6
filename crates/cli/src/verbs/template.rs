//! `template build`, `ls`, `rm`, `share` and `prune`.

mod base;
mod build;

use std::time::SystemTime;

use anyhow::Result;
use forkyard_model::TemplateName;
use serde_json::json;

use crate::options::Shared;
use crate::terminal::table::{bytes, since, table};

const HEADINGS: [&str; 8] = ["NAME", "TAGS", "STATUS", "CPUS", "MEMORY", "DISK", "FOR", "AGE"];

#[derive(clap::Subcommand)]
pub enum Template {
    /// Build a template, showing its log, and print its name
    Build(Box<build::Build>),
    /// List the team's templates and the public ones
    Ls(Shared),
    /// Delete a template. Sandboxes that started from it go on
    Rm {
        name: TemplateName,
        #[command(flatten)]
        shared: Shared,
    },
    /// Let every team start sandboxes from a template; it needs an operator's key
    Share {
        name: TemplateName,
        /// Make it the team's alone again
        #[arg(long)]
        undo: bool,
        #[command(flatten)]
        shared: Shared,
    },
    /// Forget the team's cached steps and uploads
    Prune(Shared),
}

impl Template {
    pub async fn run(self) -> Result<()> {
        match self {
            Self::Build(build) => build.run().await,
            Self::Ls(shared) => {
                let all = shared.api()?.templates().await?;
                let now = SystemTime::now();
                let rows = all.iter().map(|it| &it.fields).map(|it| {
                    let [memory, disk] = [it.build.memory_mb, it.build.disk_size_mb]
                        .map(|mib| bytes(u64::from(mib) << 20));
                    let audience = if it.public { "all" } else { "team" }.to_owned();
                    [
                        it.template_id.clone(),
                        it.tags.join(","),
                        it.build_status.clone(),
                        it.build.cpu_count.to_string(),
                        memory,
                        disk,
                        audience,
                        since(it.updated_at, now),
                    ]
                });
                shared.report(&all, || table(HEADINGS, rows))
            }
            Self::Rm { name, shared } => {
                // The same route deletes a snapshot of that name.
                let api = shared.api()?;
                api.template(&name).await?;
                api.delete_snapshot(&name.clone().into()).await?;
                shared.report(&json!({"templateID": name, "deleted": true}), String::new)
            }
            Self::Share { name, undo, shared } => {
                shared.report(&shared.api()?.share_template(&name, !undo).await?, String::new)
            }
            Self::Prune(shared) => {
                shared.api()?.prune_build_cache().await?;
                shared.report(&json!({"pruned": true}), String::new)
            }
        }
    }
}
