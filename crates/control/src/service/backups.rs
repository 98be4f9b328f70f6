//! The calls that back the catalog up and restore it.
//!
//! A backup's row is committed before its object is written, and deleted after its object. So an
//! object that is there has all that it names held, and a row without one is dropped.

use std::collections::BTreeMap;
use std::future::ready;
use std::sync::Arc;

use forkyard_catalog::{Backup, Catalog, Command, Row, Snapshot};
use forkyard_model::{Object, Revision, UnixMillis};
use forkyard_rpc::control::*;
use forkyard_store::{Listed, Name, Store};
use futures::TryStreamExt;
use serde::{Deserialize, Serialize};

use crate::node::{Node, now};
use crate::store::{Failure, off_thread};
use crate::{acting, format};

/// What a backup's object holds.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Contents {
    cluster: ClusterId,
    id: BackupId,
    /// Of its entry. It orders backups, whatever the leaders' clocks said.
    revision: Revision,
    at: UnixMillis,
    rows: Vec<Row>,
}

impl Contents {
    async fn read(store: &Store, cluster: ClusterId, id: BackupId) -> Result<Self, Failure> {
        let body = store.of(cluster).backup(id).await?;
        let what = format!("backup {cluster}/{id}");
        off_thread(move || match format::decode::<Self>(&what, &body) {
            Ok(contents) if (contents.cluster, contents.id) == (cluster, id) => Ok(contents),
            Ok(it) => {
                Err(Failure::Invalid(format!("{what} is a copy of {}/{}", it.cluster, it.id)))
            }
            Err(error) => Err(Failure::Invalid(error.to_string())),
        })
        .await
    }

    /// One that cannot be read may be the newest, so it is an error.
    async fn newest(store: &Store, cluster: ClusterId) -> Result<Self, Failure> {
        let mut newest = None::<Self>;
        for id in store.of(cluster).backups().await? {
            let contents = Self::read(store, cluster, id).await?;
            newest = newest.filter(|it| it.revision > contents.revision).or(Some(contents));
        }
        newest.ok_or_else(|| {
            let cure = "check its id, and that `store` is the same as that region's";
            Failure::Invalid(format!("the store has no backup of region {cluster}; {cure}"))
        })
    }

    fn durable(&self) -> impl Iterator<Item = &Snapshot> {
        self.rows.iter().filter_map(|row| match row {
            Row::Snapshot(snapshot) if snapshot.pending.is_none() => Some(&**snapshot),
            _ => None,
        })
    }

    /// Each with the least size that it may have.
    fn objects(&self) -> BTreeMap<Object, u64> {
        let layers = self.durable().flat_map(|snapshot| &snapshot.layers);
        let layers = layers.map(|layer| (Object::Layer(layer.id), layer.stored_bytes));
        let blobs = self.rows.iter().flat_map(Row::blobs).map(|it| (Object::Blob(it.id), it.bytes));
        layers
            .chain(blobs)
            .chain(self.durable().map(|it| (Object::Manifest(it.manifest), 1)))
            .collect()
    }
}

impl Node {
    pub(super) async fn backup(self: &Arc<Self>, id: BackupId) -> Answer<BackupInfo> {
        let node = self.clone();
        let work = async move { node.make_backup(id).await };
        self.store.backups.join(id, acting::by(acting::actor(), work)).await
    }

    async fn make_backup(&self, id: BackupId) -> Result<BackupInfo, Failure> {
        let (cluster, store) = self.open_store().await?;
        let rows = self.replica.rows_at_backup(id);
        let committed = self.write(Command::Backup { id, now: now() }).await;
        let rows = rows.take();
        committed?;
        let info = || self.read(|catalog| Ok(catalog.backup(id).map(|it| described(cluster, it))));
        let interrupted = || {
            let cause = "the backup was interrupted, and has been dropped; make another";
            Failure::Invalid(cause.into())
        };
        let at = info().await?.ok_or_else(interrupted)?.at;
        let written = match rows {
            Some((revision, rows)) => {
                let encode = move || {
                    let body = format::encode(&Contents { cluster, id, revision, at, rows });
                    body.map_err(|error| Failure::Invalid(error.to_string()))
                };
                async { Ok(store.put_backup(id, off_thread(encode).await?).await?) }.await
            }
            // An earlier attempt made the entry, and only that one had its rows.
            None if store.backups().await?.contains(&id) => Ok(()),
            None => Err(interrupted()),
        };
        if written.is_err() {
            // Should the write land after all, the collector deletes it.
            // A failure here must not invite a repeat, which could write the same name again.
            _ = self.write(Command::DeleteBackup { id }).await;
        }
        written?;
        // Another leader may have found it unwritten meanwhile.
        let info = info().await?.ok_or_else(interrupted)?;
        tracing::info!(backup = %format_args!("{cluster}/{id}"), "backed up");
        Ok(info)
    }

    /// A leader that dies between a backup's commit and its write leaves one.
    pub async fn drop_unwritten_backups(&self, store: &Store) -> Result<(), Failure> {
        let mut ids: Vec<_> = self.replica.catalog().backups().map(|it| it.id).collect();
        ids.retain(|id| !self.store.backups.has(*id));
        // A prefix with no snapshot is more likely a wrong `store`, or a disk that is not mounted.
        let is_object = |found: &Listed| ready(found.name.and_then(Name::object).is_some());
        if ids.is_empty() || store.list().try_filter(is_object).try_next().await?.is_none() {
            return Ok(());
        }
        let written = store.backups().await?;
        for id in ids.into_iter().filter(|id| !written.contains(id)) {
            if let Err(forkyard_store::Error::Missing { .. }) = store.backup(id).await {
                tracing::warn!(backup = %id, "dropping a backup that is not in the store");
                self.write(Command::DeleteBackup { id }).await?;
            }
        }
        Ok(())
    }

    pub(super) async fn delete_backup(&self, id: BackupId) -> Answer<()> {
        if self.store.collect_every().is_some() {
            let (_, store) = self.open_store().await?;
            store.delete(&[Name::Backup(id)]).await.map_err(Failure::from)?;
        }
        self.write(Command::DeleteBackup { id }).await
    }

    pub(super) async fn restore(self: &Arc<Self>, request: Restore) -> Answer<Restored> {
        let (node, key) = (self.clone(), (request.cluster, request.backup));
        let work = async move { node.take_backup(request).await };
        self.store.restores.join(key, acting::by(acting::actor(), work)).await
    }

    async fn take_backup(&self, Restore { cluster, backup }: Restore) -> Result<Restored, Failure> {
        let _alone = self.store.restoring.lock().await;
        let (_, store) = self.open_store().await?;
        let own: Vec<_> = self.read(|catalog| Ok(catalog.rows().collect())).await?;
        let contents = match backup {
            Some(id) => Contents::read(&store, cluster, id).await?,
            None => Contents::newest(&store, cluster).await?,
        };
        let objects = contents.objects();
        let Contents { id, at, rows, .. } = contents;
        let command = Command::Restore { backup: id, rows, now: now() };
        let tried = command.clone();
        let (is_repeat, restored) = off_thread(move || rehearse(own, tried)).await?;

        let backup = BackupInfo { cluster, id, at, objects: objects.len() };
        if !is_repeat {
            let ancestors = restored.heritage().map(|it| &it.regions[..]).unwrap_or_default();
            check_present(&store, ancestors, objects).await?;
            store.put_ancestors(ancestors).await?;
            self.write(command).await?;
            tracing::info!(backup = %format_args!("{cluster}/{id}"), "restored");
        }
        let snapshots = restored.snapshots().filter(|it| it.kept.is_some()).count();
        Ok(Restored { backup, sandboxes: restored.sandboxes().len(), snapshots })
    }

    pub(super) async fn retire(&self, region: ClusterId) -> Answer<()> {
        self.write(Command::Retire { region }).await
    }
}

/// Whether the region has been restored already, and what `restore` would make of its rows. So a
/// restore that the catalog would refuse writes nothing.
fn rehearse(rows: Vec<Row>, restore: Command) -> Result<(bool, Catalog), Failure> {
    let mut catalog: Catalog = rows.into_iter().collect();
    if let Command::Restore { rows, .. } = &restore
        && let Some(Row::Level(level)) = rows.iter().find(|row| matches!(row, Row::Level(_)))
        && *level > catalog.level()
    {
        return Err(Failure::Invalid(format!(
            "the backup has format level {level}, and this region only {}; upgrade its nodes, and \
             run `forkyard cluster upgrade`",
            catalog.level()
        )));
    }
    let is_repeat = catalog.heritage().is_some();
    catalog.apply(Revision(u64::MAX), restore).result.map_err(Refusal::from)?;
    Ok((is_repeat, catalog))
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

pub(super) fn described(cluster: ClusterId, backup: &Backup) -> BackupInfo {
    BackupInfo { cluster, id: backup.id, at: backup.at, objects: backup.objects.len() }
}

#[cfg(test)]
mod tests {
    use forkyard_store::Location;

    use super::*;

    #[tokio::test]
    async fn a_backup_of_version_1_still_opens_under_its_own_name_alone() {
        let (cluster, id) = (ClusterId([7; 16]), BackupId([8; 16]));
        let (revision, at, rows) = (Revision(300), UnixMillis(1000), vec![Row::Cluster(cluster)]);
        let contents = Contents { cluster, id, revision, at, rows };
        let dir = tempfile::TempDir::new().unwrap();
        let store = Store::open(&Location::Folder(dir.path().into()), "other").unwrap();
        let path = |id| dir.path().join(format!("{cluster}/backups/{id}"));
        store.of(cluster).put_backup(id, format::encode(&contents).unwrap()).await.unwrap();
        assert_eq!(Contents::read(&store, cluster, id).await.unwrap(), contents);

        let fixture =
            hex::decode(include_str!("../../tests/fixtures/v1-backup.hex").trim()).unwrap();
        std::fs::write(path(id), &fixture).unwrap();
        assert_eq!(Contents::newest(&store, cluster).await.unwrap(), contents);
        std::fs::write(path(BackupId([9; 16])), fixture).unwrap();
        let error = Contents::newest(&store, cluster).await.unwrap_err();
        assert!(error.to_string().contains("is a copy of"), "{error}");
    }
}
