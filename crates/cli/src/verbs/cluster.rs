//! `cluster`: the control nodes, the format level and backups.

use std::time::{Duration, SystemTime};

use anyhow::{Result, ensure};
use forkyard_api_types::SealingKey;
use forkyard_model::{BackupId, ClusterId};
use serde_json::json;
use tokio::time::Instant;

use super::status;
use crate::client::region::backup_name;
use crate::options::{Shared, duration};
use crate::terminal::table::{since, table};
use crate::terminal::{Progress, print_error};

#[derive(clap::Subcommand)]
pub enum Cluster {
    /// Show the leader, how far each control node lags, and the workers and their leases
    Status(Shared),
    /// Add a control node that is running with `join = true`, and wait until it votes
    Add {
        /// The `id` in its config, which this region has never had
        id: u64,
        /// Its host:port, as all other nodes reach it
        address: String,
        /// How long it may take to catch up
        #[arg(long, value_name = "TIME", value_parser = duration, default_value = "10m")]
        timeout: Duration,
        #[command(flatten)]
        shared: Shared,
    },
    /// Remove a control node for good, whether or not it is running
    Remove {
        /// Its id
        id: u64,
        #[command(flatten)]
        shared: Shared,
    },
    /// Commit the highest format level that every node supports. Older builds then cannot run
    Upgrade(Shared),
    /// Show which sealing key is in use, how many values each holds, and which nodes lack it
    Sealing(Shared),
    /// Back the catalog up into the store, and print the backup's name. It stays until you delete it
    Backup(Shared),
    /// List the backups
    Backups(Shared),
    /// Delete a backup, so that what only it kept is collected
    DeleteBackup {
        /// Its name or id
        #[arg(value_parser = backup_id)]
        backup: BackupId,
        #[command(flatten)]
        shared: Shared,
    },
    /// Fill this region, which must be new, from another's backup in the same store
    Restore {
        /// The backup's name, or the old region's id for its newest
        #[arg(value_parser = parse_backup_name)]
        backup: (ClusterId, Option<BackupId>),
        #[command(flatten)]
        shared: Shared,
    },
    /// Declare that the region which this one was restored from will never run again
    Retire {
        /// The old region's id
        cluster: ClusterId,
        #[command(flatten)]
        shared: Shared,
    },
}

fn parse_backup_name(text: &str) -> Result<(ClusterId, Option<BackupId>)> {
    Ok(match text.trim().split_once('/') {
        Some((cluster, backup)) => (cluster.parse()?, Some(backup.parse()?)),
        None => (text.trim().parse()?, None),
    })
}

fn backup_id(text: &str) -> Result<BackupId> {
    Ok(text.split_once('/').map_or(text, |(_, id)| id).trim().parse()?)
}

impl Cluster {
    pub async fn run(self) -> Result<()> {
        match self {
            Self::Status(shared) => status::show(&shared).await,
            Self::Add { id, address, timeout, shared } => {
                let api = shared.api()?;
                let began = Instant::now();
                let voting = async {
                    while !api.add_control(id, &address).await? {
                        ensure!(
                            began.elapsed() < timeout,
                            "control node {id} is a learner and has not caught up; check its log, \
                             and then add it again or remove it"
                        );
                    }
                    Ok(())
                };
                Progress::during("Catching up", voting).await?;
                shared.report(&json!({"id": id, "address": address}), String::new)
            }
            Self::Remove { id, shared } => {
                Progress::during("Removing", shared.api()?.remove_control(id)).await?;
                shared.report(&json!({"id": id}), String::new)
            }
            Self::Upgrade(shared) => {
                let upgrade = shared.api()?.upgrade().await?;
                let before = upgrade.fields.previous_level;
                let after = upgrade.fields.format_level;
                shared.report(&upgrade, || match before == after {
                    true => format!("the format level is {after}, the highest that any node has\n"),
                    false => format!("the format level was {before}, and is now {after}\n"),
                })
            }
            Self::Sealing(shared) => {
                let keys = shared.api()?.sealing_keys().await?;
                let rows = keys.iter().map(|key| &key.fields).map(|key| {
                    let place = key.place.map_or("MISSING".to_owned(), |place| place.to_string());
                    let in_use = if key.in_use { "yes" } else { "" }.to_owned();
                    [
                        key.id.clone(),
                        place,
                        key.values.to_string(),
                        in_use,
                        key.lacked_by.join(", "),
                    ]
                });
                shared.report(&keys, || {
                    table(["KEY", "PLACE IN FILE", "VALUES", "IN USE", "LACKED BY"], rows)
                })
            }
            Self::Backup(shared) => {
                let backup = Progress::during("Backing up", shared.api()?.back_up()).await?;
                shared.report(&backup, || backup_name(&backup.fields) + "\n")
            }
            Self::Backups(shared) => {
                let backups = shared.api()?.backups().await?;
                let now = SystemTime::now();
                let rows = backups.iter().map(|backup| &backup.fields);
                let rows = rows.map(|it| {
                    let kind = if it.automatic { "automatic" } else { "manual" };
                    [
                        backup_name(it),
                        since(it.created_at, now),
                        it.objects.to_string(),
                        kind.to_owned(),
                    ]
                });
                shared.report(&backups, || table(["NAME", "AGE", "OBJECTS", "KIND"], rows))
            }
            Self::DeleteBackup { backup, shared } => {
                shared.api()?.delete_backup(backup).await?;
                shared.report(&json!({"backupID": backup}), String::new)
            }
            Self::Restore { backup: (cluster, backup), shared } => {
                let api = shared.api()?;
                let restored = Progress::during("Restoring", api.restore(cluster, backup)).await?;
                // The restore is done, so a failure to list the keys is ignored.
                for key in api.sealing_keys().await.unwrap_or_default() {
                    if let SealingKey { id, place: None, values, .. } = key.fields {
                        print_error(&format!(
                            "{values} values are sealed under key {id}, which the gateway lacks, so \
                             what has them cannot start; add the old region's keys to every \
                             `sealing.keys`, and restart those nodes"
                        ));
                    }
                }
                let it = &restored.fields;
                let name = backup_name(&it.backup);
                shared.report(&restored, || {
                    format!(
                        "restored {name}: {} sandboxes, {} snapshots\nOnce the old region is \
                         stopped for good, run: forkyard cluster backup && \
                         forkyard cluster retire {cluster}\n",
                        it.sandboxes, it.snapshots
                    )
                })
            }
            Self::Retire { cluster, shared } => {
                shared.api()?.retire(cluster).await?;
                shared.report(&json!({"clusterID": cluster}), String::new)
            }
        }
    }
}
