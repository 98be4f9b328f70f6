//! The leader's automatic backups.
//!
//! The catalog records when the last backup was made, so a change of leader neither skips nor
//! repeats one.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use forkyard_catalog::Backup;
use forkyard_model::BackupId;
use forkyard_rpc::chain;
use forkyard_store::Name;
use tokio::time::{Instant, sleep};

use crate::context::RequestContext;
use crate::node::{Node, now};
use crate::stats;
use crate::store::{Failure, Schedule};

const CHECK_EVERY: Duration = Duration::from_millis(500);
const RETRY_AFTER: Duration = Duration::from_secs(60);

/// The time from a region's first use to its first backup, which would otherwise be almost empty.
const FIRST_AFTER: Duration = Duration::from_secs(300);

/// Makes each automatic backup when it is due. No failure ends this loop, so an outage of the store
/// does not end the leadership.
pub async fn back_up_when_due(node: &Arc<Node>) -> Infallible {
    if node.store.location.is_none() {
        return std::future::pending().await;
    }
    let mut lacking_since = None;
    loop {
        sleep(CHECK_EVERY).await;
        let outcome = round(node, &mut lacking_since).await;
        stats::backup_round_ended(outcome.is_err());
        if let Err(error) = outcome {
            tracing::warn!(error = chain(&error), "cannot back the catalog up yet");
            sleep(node.store.schedule.every.map_or(RETRY_AFTER, |it| it.min(RETRY_AFTER))).await;
        }
    }
}

/// `lacking_since` is when this leader first saw the region in use with no automatic backup.
async fn round(node: &Arc<Node>, lacking_since: &mut Option<Instant>) -> Result<(), Failure> {
    node.resolve_interrupted_backups().await?;
    // A restore takes this lock, and drops the automatic backups that were made before it.
    let Ok(_no_restore) = node.store.restoring.try_lock() else { return Ok(()) };
    node.drop_staged_rows().await?;
    let Schedule { every: Some(every), kept } = node.store.schedule else { return Ok(()) };
    let is_due = match automatic_backups(node).last() {
        // If the clock was ahead at the last backup, that must not delay the next one for long.
        Some(newest) => now().since(newest.at).max(newest.at.since(now())) >= every,
        None if has_nothing_to_back_up(node) => {
            *lacking_since = None;
            false
        }
        None => lacking_since.get_or_insert_with(Instant::now).elapsed() >= every.min(FIRST_AFTER),
    };
    if is_due {
        let made = node.back_up(RequestContext::INTERNAL, BackupId(rand::random()), true).await;
        // Prune even after a failure, since its cause may be the limit on the number of backups.
        let pruned = prune(node, kept).await;
        made?;
        *lacking_since = None;
        pruned?;
    }
    Ok(())
}

/// A region at level 1 makes no automatic backups, since its rows cannot mark a backup as
/// automatic.
fn has_nothing_to_back_up(node: &Node) -> bool {
    let catalog = node.replica.catalog();
    catalog.level() < 2 || catalog.is_unused()
}

/// The complete automatic backups, oldest first.
fn automatic_backups(node: &Node) -> Vec<Backup> {
    let mut backups = node.idle_backups(|it| it.is_automatic() && it.object_count().is_some());
    backups.sort_by_key(|backup| backup.stored.map(|stored| stored.revision));
    backups
}

/// Deletes all but the newest `kept` automatic backups. A backup that another region was restored
/// from is exempt, since it keeps that region's objects.
///
/// A restore writes its mark and then looks for the head. Pruning deletes the head and then looks
/// for the mark again. So if the two race, either the restore fails or the backup's row stays.
async fn prune(node: &Node, kept: usize) -> Result<(), Failure> {
    let (_, store) = node.open_store().await?;
    for backup in automatic_backups(node).iter().rev().skip(kept) {
        let mark = Name::BackupRestored(backup.id);
        if !store.has_backup(mark).await? {
            store.delete(&[Name::Backup(backup.id)]).await?;
            if !store.has_backup(mark).await? {
                node.forget_backup(RequestContext::INTERNAL, &store, backup).await?;
                continue;
            }
        }
        tracing::info!(
            backup = %backup.id,
            "keeping a backup that another region was restored from; delete it once that region is gone"
        );
    }
    Ok(())
}
