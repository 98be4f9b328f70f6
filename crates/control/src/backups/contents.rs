//! A backup's objects in the store: its head, and from level 2 the pieces of its rows and its list.

use forkyard_catalog::{Row, backed_up_objects};
use forkyard_model::{BackupId, ClusterId, Object, Revision, UnixMillis};
use forkyard_store::{Name, Store};
use futures::{StreamExt, TryStreamExt, stream};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::format;
use crate::store::{Failure, off_thread};

/// The number of objects in each piece of a list but the last. This number is part of the format.
const OBJECTS_PER_PIECE: u64 = 50_000;

const PIECES_AT_ONCE: usize = 4;

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Head {
    pub cluster: ClusterId,
    pub id: BackupId,
    /// The revision of the backup's log entry. It orders backups, whatever the leaders' clocks
    /// said.
    pub revision: Revision,
    pub at: UnixMillis,
    /// The catalog's rows. A backup with `pieces` has only the format level here, which is how an
    /// older build knows to refuse it.
    pub rows: Vec<Row>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pieces: Option<Pieces>,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Pieces {
    /// How many pieces contain the backup's rows.
    pub count: u32,
    /// How many objects the backup's list names.
    pub objects: u64,
    pub automatic: bool,
}

impl Head {
    /// Reads a backup's head, or returns `None` if the store does not have it.
    pub async fn read(
        store: &Store,
        cluster: ClusterId,
        id: BackupId,
    ) -> Result<Option<Self>, Failure> {
        match read::<Self>(&store.of(cluster), Name::Backup(id)).await {
            Ok(head) if (head.cluster, head.id) == (cluster, id) => Ok(Some(head)),
            Ok(it) => Err(Failure::Invalid(format!(
                "backup {cluster}/{id} is a copy of {}/{}",
                it.cluster, it.id
            ))),
            Err(Failure::Store(forkyard_store::Error::Missing { .. })) => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// Finds a region's newest backup. A head that cannot be read is an error, since it may be the
    /// newest.
    pub async fn newest(store: &Store, cluster: ClusterId) -> Result<Option<Self>, Failure> {
        let mut newest = None::<Self>;
        for id in store.of(cluster).backups().await? {
            let found = Self::read(store, cluster, id).await?;
            newest = newest.into_iter().chain(found).max_by_key(|head| head.revision);
        }
        Ok(newest)
    }

    pub async fn write(self, store: &Store) -> Result<(), Failure> {
        write(store, Name::Backup(self.id), self).await
    }

    /// Writes the rows and their list of objects as pieces, and returns the head that remains to be
    /// written.
    pub async fn move_rows_out(mut self, store: &Store, automatic: bool) -> Result<Self, Failure> {
        let level = Row::Level(format::level_of(&self.rows));
        let rows = std::mem::replace(&mut self.rows, vec![level]);
        let (list, pieces) = off_thread(move || {
            let list = Vec::from_iter(backed_up_objects(rows.iter().cloned()));
            Ok((list, format::pieces(rows).collect::<Vec<_>>()))
        })
        .await?;
        let Self { id, revision, .. } = self;
        let count = pieces.len() as u32;
        let objects = list.len() as u64;
        write_all(store, |number| Name::BackupRows(id, revision, number), pieces).await?;
        let list = list.chunks(OBJECTS_PER_PIECE as usize).map(<[_]>::to_vec).collect();
        write_all(store, |number| Name::BackupList(id, revision, number), list).await?;
        Ok(Self { pieces: Some(Pieces { count, objects, automatic }), ..self })
    }

    pub async fn into_rows(self, store: &Store) -> Result<Vec<Row>, Failure> {
        let Some(Pieces { count, .. }) = self.pieces else { return Ok(self.rows) };
        let name = |number| Name::BackupRows(self.id, self.revision, number);
        read_all(&store.of(self.cluster), name, count).await
    }
}

/// Reads the list of the objects that a backup keeps, which must have `length` entries.
pub async fn read_list(
    store: &Store,
    id: BackupId,
    revision: Revision,
    length: u64,
) -> Result<Vec<Object>, Failure> {
    let count = length.div_ceil(OBJECTS_PER_PIECE) as u32;
    let list = read_all(store, |number| Name::BackupList(id, revision, number), count).await?;
    match list.len() as u64 {
        found if found == length => Ok(list),
        found => Err(Failure::Invalid(format!("it lists {found} objects, not {length}"))),
    }
}

async fn write_all<T: Serialize + Send + 'static>(
    store: &Store,
    name: impl Fn(u32) -> Name,
    pieces: Vec<Vec<T>>,
) -> Result<(), Failure> {
    let writes = (0..).zip(pieces).map(|(number, piece)| write(store, name(number), piece));
    let writes: Vec<_> = writes.collect();
    stream::iter(writes).buffer_unordered(PIECES_AT_ONCE).try_collect().await
}

async fn read_all<T: DeserializeOwned + Send + 'static>(
    store: &Store,
    name: impl Fn(u32) -> Name,
    count: u32,
) -> Result<Vec<T>, Failure> {
    let reads: Vec<_> = (0..count).map(|number| read::<Vec<T>>(store, name(number))).collect();
    stream::iter(reads).buffered(PIECES_AT_ONCE).try_concat().await
}

async fn write(
    store: &Store,
    name: Name,
    value: impl Serialize + Send + 'static,
) -> Result<(), Failure> {
    let encode = move || format::encode(&value).map_err(|it| Failure::Invalid(it.to_string()));
    Ok(store.put_backup(name, off_thread(encode).await?).await?)
}

async fn read<T: DeserializeOwned + Send + 'static>(
    store: &Store,
    name: Name,
) -> Result<T, Failure> {
    let body = store.backup(name).await?;
    let decode = move || format::decode(&name.to_string(), &body);
    off_thread(move || decode().map_err(|error| Failure::Invalid(error.to_string()))).await
}

#[cfg(test)]
mod tests {
    use forkyard_store::Location;
    use tempfile::TempDir;

    use super::*;

    const CLUSTER: ClusterId = ClusterId([7; 16]);
    const ID: BackupId = BackupId([8; 16]);

    fn head() -> Head {
        let revision = Revision(300);
        let at = UnixMillis(1000);
        let rows = vec![Row::Cluster(CLUSTER)];
        Head { cluster: CLUSTER, id: ID, revision, at, rows, pieces: None }
    }

    fn store_in(dir: &TempDir) -> Store {
        Store::open(&Location::Folder(dir.path().into()), &CLUSTER.to_string()).unwrap()
    }

    #[tokio::test]
    async fn a_backup_of_version_1_still_opens_under_its_own_name_alone() {
        let dir = TempDir::new().unwrap();
        let store = store_in(&dir);
        let path = |id| dir.path().join(format!("{CLUSTER}/backups/{id}"));
        head().write(&store).await.unwrap();
        assert_eq!(Head::read(&store, CLUSTER, ID).await.unwrap(), Some(head()));

        let fixture =
            hex::decode(include_str!("../../tests/fixtures/v1-backup.hex").trim()).unwrap();
        std::fs::write(path(ID), &fixture).unwrap();
        let newest = Head::newest(&store, CLUSTER).await.unwrap().unwrap();
        assert_eq!(newest, head());
        assert_eq!(newest.into_rows(&store).await.unwrap(), head().rows);
        std::fs::write(path(BackupId([9; 16])), fixture).unwrap();
        let error = Head::newest(&store, CLUSTER).await.unwrap_err();
        assert!(error.to_string().contains("is a copy of"), "{error}");
    }

    #[tokio::test]
    async fn a_backup_in_pieces_keeps_its_names_and_bytes() {
        let dir = TempDir::new().unwrap();
        let store = store_in(&dir);
        head().move_rows_out(&store, true).await.unwrap().write(&store).await.unwrap();
        let list = vec![Object::Blob(forkyard_model::BlobId([9; 16]))];
        write(&store, Name::BackupList(ID, Revision(300), 0), list.clone()).await.unwrap();
        let mut names = store.backup_names().await.unwrap();
        let mut lines = String::new();
        names.sort();
        for name in names {
            lines += &format!("{name} {}\n", hex::encode(store.backup(name).await.unwrap()));
        }
        assert_eq!(lines, include_str!("../../tests/fixtures/v2-backup.hex"));
        let stored = Head::read(&store, CLUSTER, ID).await.unwrap().unwrap();
        assert_eq!(stored.into_rows(&store).await.unwrap(), head().rows);
        assert_eq!(read_list(&store, ID, Revision(300), 1).await.unwrap(), list);
    }
}
