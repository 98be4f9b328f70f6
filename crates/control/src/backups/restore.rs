//! Fills a new region from another's backup.
//!
//! From format level 2 the rows are committed a piece at a time, and one last entry puts them all to
//! use. So a restore that is interrupted changes nothing that a user sees.

use std::collections::BTreeMap;
use std::sync::Arc;

use forkyard_catalog::{Backup, Catalog, Command, RecoveryStep, Row, Staged};
use forkyard_model::{BackupId, ClusterId, Object, Revision};
use forkyard_rpc::control::{Answer, BackupInfo, Refusal, Restore, Restored};
use forkyard_store::{Name, Store};
use futures::TryStreamExt;

use super::contents::Head;
use crate::context::RequestContext;
use crate::format;
use crate::node::{Node, now};
use crate::store::{Failure, off_thread};

impl Node {
    pub async fn restore(
        self: &Arc<Self>,
        context: &RequestContext,
        request: Restore,
    ) -> Answer<Restored> {
        let node = self.clone();
        let key = (request.cluster, request.backup);
        let context = context.clone();
        let work = async move { node.restore_backup(&context, request).await };
        self.store.restores.join(key, work).await
    }

    async fn restore_backup(
        &self,
        context: &RequestContext,
        Restore { cluster, backup }: Restore,
    ) -> Result<Restored, Failure> {
        let _alone = self.store.restoring.lock().await;
        let (own_cluster, store) = self.open_store().await?;
        let own: Vec<_> = self.read(|catalog| Ok(catalog.rows().collect())).await?;
        let head = find(&store, cluster, backup).await?;
        check_level(format::level_of(&head.rows), format::level_of(&own))?;
        let id = head.id;
        let at = head.at;
        let automatic = head.pieces.is_some_and(|it| it.automatic);
        let rows = head.into_rows(&store).await?;
        let tried = rows.clone();
        let dry_run = off_thread(move || dry_run_restore(own, id, tried)).await?;
        let DryRun { is_repeat, ancestors, objects, sandboxes, snapshots } = dry_run;

        let backup = BackupInfo { cluster, id, at, objects: objects.len(), automatic };
        if !is_repeat {
            check_present(&store, &ancestors, objects).await?;
            // The backup's region may still be running. The mark stops it from pruning the backup
            // or rekeying its objects.
            let mark = format!("{own_cluster}\n").into_bytes();
            store.of(cluster).put_backup(Name::BackupRestored(id), mark).await?;
            find(&store, cluster, Some(id)).await?;
            // These backups show this region before the restore, and must not be taken for its
            // newest.
            for earlier in self.idle_backups(Backup::is_automatic) {
                self.delete_backup(&context.unaudited(), earlier.id).await?;
            }
            store.put_ancestors(&ancestors).await?;
            self.commit_rows(context, id, rows).await?;
            tracing::info!(backup = %format_args!("{cluster}/{id}"), "restored");
        }
        Ok(Restored { backup, sandboxes, snapshots })
    }

    async fn commit_rows(
        &self,
        context: &RequestContext,
        backup: BackupId,
        rows: Vec<Row>,
    ) -> Result<(), Failure> {
        if self.replica.catalog().level() < 2 {
            return Ok(self.write(context, Command::Restore { backup, rows, now: now() }).await?);
        }
        let pieces: Vec<_> = off_thread(move || Ok(format::pieces(rows).collect())).await?;
        let attempt = rand::random();
        let last = RecoveryStep::Restore { backup, attempt, pieces: pieces.len() as u32 };
        for (number, rows) in (0..).zip(pieces) {
            let step = RecoveryStep::Stage(Staged { attempt, number, rows }.into());
            self.write(context, Command::Recovery { step, now: now() }).await?;
        }
        Ok(self.write(context, Command::Recovery { step: last, now: now() }).await?)
    }

    /// Drops the rows that a failed restore has staged. The caller must have locked `restoring`.
    pub(super) async fn drop_staged_rows(&self) -> Answer<()> {
        let Some(attempt) = self.replica.catalog().staged_attempt() else { return Ok(()) };
        let step = RecoveryStep::Unstage { attempt };
        self.write(RequestContext::INTERNAL, Command::Recovery { step, now: now() }).await
    }

    pub async fn retire(&self, context: &RequestContext, region: ClusterId) -> Answer<()> {
        self.write(context, Command::Retire { region }).await
    }
}

/// Reads the head of a backup or, with no id, of the region's newest.
async fn find(store: &Store, cluster: ClusterId, id: Option<BackupId>) -> Result<Head, Failure> {
    let (found, which) = match id {
        Some(id) => (Head::read(store, cluster, id).await?, format!(" {id}")),
        None => (Head::newest(store, cluster).await?, String::new()),
    };
    found.ok_or_else(|| {
        let cure = "check its id, and that `store` is the same as that region's";
        Failure::Invalid(format!("the store has no backup{which} of region {cluster}; {cure}"))
    })
}

fn check_level(backup: u32, region: u32) -> Result<(), Failure> {
    if backup <= region {
        return Ok(());
    }
    Err(Failure::Invalid(format!(
        "the backup has format level {backup}, and this region only {region}; upgrade its nodes, \
         and run `forkyard cluster upgrade`"
    )))
}

struct DryRun {
    /// The region has been restored from this backup already.
    is_repeat: bool,
    ancestors: Vec<ClusterId>,
    /// The objects that the backup keeps, each with the smallest size that it may have.
    objects: BTreeMap<Object, u64>,
    sandboxes: usize,
    snapshots: usize,
}

/// Restores `rows` into a copy of the catalog, so that a restore which the catalog would refuse
/// writes nothing.
fn dry_run_restore(own: Vec<Row>, backup: BackupId, rows: Vec<Row>) -> Result<DryRun, Failure> {
    let mut objects = BTreeMap::new();
    for row in &rows {
        objects.extend(row.blobs().iter().map(|blob| (Object::Blob(blob.id), blob.bytes)));
        if let Row::Snapshot(snapshot) = row
            && snapshot.pending.is_none()
        {
            objects
                .extend(snapshot.layers.iter().map(|it| (Object::Layer(it.id), it.stored_bytes)));
            objects.insert(Object::Manifest(snapshot.manifest), 1);
        }
    }
    let mut catalog: Catalog = own.into_iter().collect();
    let is_repeat = catalog.restore_origin().is_some();
    let restore = Command::Restore { backup, rows, now: now() };
    catalog.apply(Revision(u64::MAX), restore).result.map_err(Refusal::from)?;
    Ok(DryRun {
        is_repeat,
        ancestors: catalog.restore_origin().map(|it| it.regions.clone()).unwrap_or_default(),
        objects,
        sandboxes: catalog.sandboxes().len(),
        snapshots: catalog.snapshots().filter(|it| it.kept.is_some()).count(),
    })
}

async fn check_present(
    store: &Store,
    regions: &[ClusterId],
    mut wanted: BTreeMap<Object, u64>,
) -> Result<(), Failure> {
    for &region in regions {
        let store = store.of(region);
        let mut listing = store.list();
        while let Some(found) = listing.try_next().await? {
            if let Some(object) = found.name.and_then(Name::object)
                && wanted.get(&object).is_some_and(|bytes| found.bytes >= *bytes)
            {
                wanted.remove(&object);
            }
        }
    }
    let Some(&first) = wanted.keys().next() else { return Ok(()) };
    Err(Failure::Invalid(format!(
        "{} of the backup's objects are missing from the store or cut short, such as {}; put them \
         back, or restore another backup",
        wanted.len(),
        Name::from(first)
    )))
}
