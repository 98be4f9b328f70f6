use forkyard_catalog::{Change, Command, FORMAT_LEVEL, Key, Row};
use forkyard_model::ClusterId;
use openraft::storage::RaftStateMachine;
use openraft::testing::log::{StoreBuilder, Suite};
use openraft::{RaftLogReader, StorageError};
use tempfile::TempDir;

use super::journal::Write;
use super::mirror::Mirror;
use super::*;
use crate::format::{self, Position, Progress};
use crate::raft_types::{APPEND_BYTES, Entry, Types};

fn owner() -> Owner {
    Owner { node: 1 }
}

struct Folders {
    recent_entries: usize,
}

impl StoreBuilder<Types, Log, StateMachine, TempDir> for Folders {
    async fn build(&self) -> Result<(TempDir, Log, StateMachine), StorageError<Types>> {
        let dir = TempDir::new().unwrap();
        let (log, machine) =
            open_folder(dir.path(), &owner(), Arc::default(), self.recent_entries).unwrap();
        Ok((dir, log, machine))
    }
}

#[tokio::test]
async fn passes_openrafts_suite() {
    Suite::test_all(Folders { recent_entries: RECENT_ENTRIES }).await.unwrap();
}

#[tokio::test]
async fn passes_openrafts_suite_when_entries_come_from_disk() {
    Suite::test_all(Folders { recent_entries: 0 }).await.unwrap();
}

fn progress(index: u64) -> Progress {
    Progress { applied: Some(Position { term: 1, node: 1, index }), ..Progress::default() }
}

fn journal(dir: &TempDir) -> Journal {
    let folder = File::open(dir.path()).unwrap();
    Journal::open(&dir.path().join("raft.redb"), folder, &owner()).unwrap()
}

fn snapshot_file(dir: &TempDir) -> io::Result<SnapshotFile> {
    SnapshotFile::open(dir.path().join("raft.snapshot"), File::open(dir.path())?)
}

fn refusal(dir: &TempDir) -> String {
    forkyard_rpc::chain(&open_folder(dir.path(), &owner(), Arc::default(), 0).err().unwrap())
}

fn loaded(dir: &TempDir) -> (Progress, Vec<Row>) {
    let loaded = snapshot_file(dir).unwrap().load().unwrap().unwrap();
    ((&loaded.meta).into(), format::gather(loaded.snapshot).unwrap())
}

fn fixture(hex: &str) -> Vec<u8> {
    hex::decode(hex.trim()).unwrap()
}

#[test]
fn a_snapshot_of_level_2_is_read_in_pieces_and_no_older_one_replaces_it() {
    let dir = TempDir::new().unwrap();
    let large = (0..5).map(|id| Row::Control(id, Some("a".repeat(1 << 20))));
    let rows: Vec<_> = large.chain([Row::Level(2)]).collect();
    snapshot_file(&dir).unwrap().store(progress(9), &rows).unwrap();
    let file = snapshot_file(&dir).unwrap();
    file.store(progress(5), &[]).unwrap();
    assert!(loaded(&dir) == (progress(9), rows));
    assert_eq!(file.load().unwrap().unwrap().snapshot.count(), 3);
    assert!(dir.path().join("raft.snapshot").metadata().unwrap().len() < 10_000);
}

#[test]
fn a_snapshot_of_version_2_still_opens() {
    let dir = TempDir::new().unwrap();
    let file = fixture(include_str!("../../tests/fixtures/v2-snapshot-file.hex"));
    std::fs::write(dir.path().join("raft.snapshot"), file).unwrap();
    assert_eq!(loaded(&dir), (progress(4), vec![Row::Cluster(ClusterId([3; 16])), Row::Level(2)]));
}

#[test]
fn a_snapshot_keeps_its_bytes_and_one_that_is_damaged_stops_the_start() {
    let dir = TempDir::new().unwrap();
    let path = dir.path().join("raft.snapshot");
    let rows = vec![Row::Cluster(ClusterId([3; 16]))];
    snapshot_file(&dir).unwrap().store(progress(4), &rows).unwrap();
    let whole = std::fs::read(&path).unwrap();
    assert_eq!(whole, fixture(include_str!("../../tests/fixtures/v1-snapshot-file.hex")));
    assert_eq!(loaded(&dir), (progress(4), rows));

    let mut altered = whole.clone();
    altered[whole.len() - 40] ^= 1;
    for damaged in [&altered[..], &whole[..whole.len() - 1], &[]] {
        std::fs::write(&path, damaged).unwrap();
        assert!(refusal(&dir).contains("raft.snapshot fails its checksum"));
    }
}

#[test]
fn a_snapshot_that_does_not_reach_the_log_stops_the_start() {
    let dir = TempDir::new().unwrap();
    journal(&dir).write([Write::Purge(progress(5).applied.unwrap())]).unwrap();
    assert!(refusal(&dir).contains("raft.snapshot is missing"));
    let rows = [];
    snapshot_file(&dir).unwrap().store(progress(4), &rows).unwrap();
    assert!(refusal(&dir).contains("older than the log's start"));
    snapshot_file(&dir).unwrap().store(progress(5), &rows).unwrap();
    open_folder(dir.path(), &owner(), Arc::default(), 0).unwrap();
}

#[test]
fn the_last_deferred_write_is_made_by_the_time_that_the_writer_has_stopped() {
    let dir = TempDir::new().unwrap();
    let journal = Arc::new(journal(&dir));
    let writer = Writer::start(journal.clone()).unwrap();
    for index in [1_u64, 2] {
        writer.defer(Write::Set(Slot::Committed, format::encode(&index).unwrap()));
    }
    drop(writer);
    assert_eq!(journal.get(Slot::Committed).unwrap(), Some(2_u64));
}

#[tokio::test]
async fn no_more_is_read_for_a_follower_than_one_append_carries() {
    let entry = |index| {
        let command = Command::SetControl { id: 1, address: Some("a".repeat(APPEND_BYTES / 2)) };
        let log_id = progress(index).applied.unwrap().into();
        let entry = Entry { log_id, payload: openraft::EntryPayload::Normal(command.into()) };
        (index, format::encode_entry(&entry).unwrap())
    };
    let dir = TempDir::new().unwrap();
    journal(&dir).write([Write::Append((0..3).map(entry).collect())]).unwrap();
    let (mut log, _) = open_folder(dir.path(), &owner(), Arc::default(), 0).unwrap();
    for (start, count) in [(0, 2), (2, 1)] {
        assert_eq!(log.limited_get_log_entries(start, 3).await.unwrap().len(), count);
    }
}

#[test]
fn a_first_start_that_was_cut_short_is_done_again() {
    let dir = TempDir::new().unwrap();
    std::fs::write(dir.path().join("raft.new"), [0; 100]).unwrap();
    assert_eq!(journal(&dir).get(Slot::Owner).unwrap(), Some(owner()));
}

#[test]
fn an_entry_of_a_newer_version_stops_the_start() {
    let dir = TempDir::new().unwrap();
    journal(&dir).write([Write::Append(vec![(0, vec![2, 0x80])])]).unwrap();
    assert!(refusal(&dir).contains("a log entry has format version 2"));
}

#[test]
fn a_format_level_above_this_builds_stops_the_start_from_the_log_or_from_sled() {
    let level = FORMAT_LEVEL + 1;
    let at = progress(0).applied.unwrap();
    let payload = openraft::EntryPayload::Normal(Command::RaiseLevel { level }.into());
    let entry = format::encode_entry(&Entry { log_id: at.into(), payload }).unwrap();
    let dir = TempDir::new().unwrap();
    journal(&dir).write([Write::Append(vec![(0, entry)])]).unwrap();
    assert!(refusal(&dir).contains(&format!("a log entry has the region at format level {level}")));

    let dir = TempDir::new().unwrap();
    let mut mirror = Mirror::recreate(&dir.path().join("catalog.sled")).unwrap();
    mirror.replace(vec![Row::Level(level)], Progress::default()).unwrap();
    drop(mirror);
    assert!(refusal(&dir).contains("catalog.sled has the region at format level"));
}

#[tokio::test]
async fn a_snapshot_of_a_higher_level_or_with_an_unknown_row_is_neither_stored_nor_applied() {
    let cluster = Row::Cluster(ClusterId([3; 16]));
    let higher = vec![cluster.clone(), Row::Level(FORMAT_LEVEL + 1)];
    let unknown = zstd::encode_all(&format::encode(&(cluster, "Teleporter")).unwrap()[..], 1);
    let unknown = format::decompress(&unknown.unwrap());
    for (rows, cause) in [(Ok(higher.clone()), "format level"), (unknown, "Teleporter")] {
        let dir = TempDir::new().unwrap();
        let replica = Arc::<Replica>::default();
        let (_, mut machine) = open_folder(dir.path(), &owner(), replica.clone(), 0).unwrap();
        let pieces = Box::new(std::iter::once(rows));
        let error = machine.install_snapshot(&progress(4).into(), pieces).await.unwrap_err();
        assert!(error.to_string().contains(cause), "{error}");
        assert_eq!(replica.catalog().cluster(), None);
        assert_eq!(snapshot_file(&dir).unwrap().progress(), None);
    }

    // The folder is as a newer build would have left it.
    let dir = TempDir::new().unwrap();
    snapshot_file(&dir).unwrap().store(progress(4), &higher).unwrap();
    let error = crate::run(lone_node(&dir), Default::default()).await.unwrap_err();
    let error = forkyard_rpc::chain(&error);
    assert!(error.contains("format level") && error.contains("upgrade this node"), "{error}");
}

fn lone_node(dir: &TempDir) -> Config {
    let authority = forkyard_tls::Authority::create_or_open(&dir.path().join("certs")).unwrap();
    let control = authority.credentials(&"control".parse().unwrap()).unwrap();
    Config {
        id: 1,
        dir: dir.path().into(),
        node_certificate: authority.file_of(&control.identity().name),
        listen: ([127, 0, 0, 1], 0).into(),
        peers: vec![],
        compact_every: Config::DEFAULT_COMPACT_EVERY,
        store: None,
        collect_every_seconds: Config::DEFAULT_COLLECT_EVERY_SECONDS,
        backup_every_seconds: Config::DEFAULT_BACKUP_EVERY_SECONDS,
        backups_kept: Config::DEFAULT_BACKUPS_KEPT,
        catalog_mib: Config::DEFAULT_CATALOG_MIB,
        join: true,
    }
}

#[test]
fn the_mirror_loads_what_it_followed() {
    let dir = TempDir::new().unwrap();
    let path = dir.path().join("catalog.sled");
    let row = |byte| Row::Cluster(ClusterId([byte; 16]));
    let mut mirror = Mirror::recreate(&path).unwrap();
    mirror.replace(vec![row(1)], progress(1)).unwrap();
    mirror.replace(vec![], progress(2)).unwrap();
    mirror.follow(vec![Change::Put(row(2))], progress(3)).unwrap();
    mirror.follow(vec![Change::Delete(Key::Cluster), Change::Put(row(3))], progress(4)).unwrap();
    let (reached, catalog) = mirror.contents().unwrap();
    assert_eq!((reached, catalog.rows().collect()), (progress(4), vec![row(3)]));
}

#[test]
fn a_version_1_mirror_loads_unless_a_row_was_altered_or_lost() {
    let head = hex::decode(include_str!("../../tests/fixtures/v1-head.hex").trim()).unwrap();
    let cluster = |byte: Option<u8>| {
        let tree = sled::Config::new().temporary(true).open().unwrap();
        tree.insert("head", head.clone()).unwrap();
        if let Some(byte) = byte {
            let row = format::encode(&Row::Cluster(ClusterId([byte; 16]))).unwrap();
            tree.insert("cluster", row).unwrap();
        }
        let (reached, catalog) = Mirror::over(tree).contents().ok()?;
        assert_eq!(reached, progress(4));
        Some(catalog.cluster())
    };
    assert_eq!(cluster(Some(3)), Some(Some(ClusterId([3; 16]))));
    assert_eq!(cluster(Some(4)), None);
    assert_eq!(cluster(None), None);
}

#[test]
fn a_mirror_that_is_ahead_of_the_log_is_not_believed() {
    let dir = TempDir::new().unwrap();
    let mut mirror = Mirror::recreate(&dir.path().join("catalog.sled")).unwrap();
    mirror.replace(vec![Row::Cluster(ClusterId([1; 16]))], progress(4)).unwrap();
    drop(mirror);
    let replica = Arc::<Replica>::default();
    open_folder(dir.path(), &owner(), replica.clone(), 0).unwrap();
    assert_eq!(replica.catalog().cluster(), None);
}

#[test]
fn a_mirror_is_believed_at_the_snapshot_or_at_an_entry_of_the_log() {
    let dir = TempDir::new().unwrap();
    let journal = journal(&dir);
    let at = Position { term: 1, node: 1, index: 6 };
    let entry = Entry { log_id: at.into(), payload: openraft::EntryPayload::Blank };
    let append = Write::Append(vec![(6, format::encode_entry(&entry).unwrap())]);
    journal.write([append]).unwrap();
    let snapshot = snapshot_file(&dir).unwrap();
    snapshot.store(progress(5), &[]).unwrap();
    let believed = |progress| state_machine::matches_log(&progress, &journal, &snapshot).unwrap();
    assert_eq!([4, 5, 6, 7].map(|index| believed(progress(index))), [false, true, true, false]);
    assert!(!believed(Progress { applied: Some(Position { term: 2, ..at }), ..progress(6) }));
}

#[test]
fn a_step_of_a_purge_ends_with_the_entry_that_fills_it() {
    let dir = TempDir::new().unwrap();
    let journal = journal(&dir);
    journal.write([Write::Append((0..8).map(|index| (index, vec![0; 100])).collect())]).unwrap();
    let ends = [1, 250, 300, 9000].map(|bytes| journal.end_of_prefix(2..7, bytes).unwrap());
    assert_eq!(ends, [3, 5, 5, 7]);
}
