//! Collection, backup and restore over a folder store, with the test in the workers' place.

use std::fs;
use std::path::{Path, PathBuf};

use forkyard_catalog::{EndReason, Sandbox};
use forkyard_control::Config;
use forkyard_model::*;
use forkyard_rpc::control::*;
use forkyard_store::{Location, Name};
use tempfile::TempDir;

use crate::harness::*;

pub struct Region {
    pub nodes: Nodes,
    pub worker: Caller,
    prefix: PathBuf,
}

impl Region {
    pub async fn start(store: &Path, count: u16) -> Self {
        Self::start_with(store, count, |_| {}).await
    }

    pub async fn start_with(store: &Path, count: u16, set: fn(&mut Config)) -> Self {
        let mut nodes = Nodes::start(count, 1000);
        nodes.stop_all();
        for config in &mut nodes.configs {
            config.store = Some(Location::Folder(store.into()));
            config.collect_every_seconds = 1;
            set(config);
        }
        nodes.resume_all();
        let worker = nodes.worker("worker", 8).await;
        let region = Self { prefix: store.join(worker.cluster.to_string()), nodes, worker };
        for template in region.nodes.client.inventory(()).await.unwrap().durable {
            region.put(Name::Manifest(template.manifest));
        }
        region
    }

    fn put(&self, name: impl ToString) -> PathBuf {
        let path = self.prefix.join(name.to_string());
        fs::create_dir_all(path.with_file_name("")).unwrap();
        fs::write(&path, [0; 100]).unwrap();
        path
    }

    /// A sandbox that is being paused, and the objects of that pause.
    async fn pausing(&self) -> (Sandbox, SnapshotId, [PathBuf; 2]) {
        let sandbox = self.nodes.create(1).await.remove(0);
        let (snapshot, objects) = self.pause(&sandbox).await;
        (sandbox, snapshot, objects)
    }

    pub async fn pause(&self, sandbox: &Sandbox) -> (SnapshotId, [PathBuf; 2]) {
        let snapshot = SnapshotId(rand::random());
        let pause = Pause { id: sandbox.id.clone(), snapshot, contents: Contents::Everything };
        self.nodes.client.pause(pause).await.unwrap();
        let names = [Name::Layer(LayerId { snapshot, part: 0 }), Name::Manifest(snapshot)];
        (snapshot, names.map(|name| self.put(name)))
    }

    /// The region's backups, oldest first.
    async fn backups(&self) -> Vec<BackupInfo> {
        let mut backups = self.nodes.client.overview(()).await.unwrap().backups;
        backups.sort_by_key(|backup| backup.at);
        backups
    }

    /// Waits for an automatic backup that was begun after this call.
    async fn next_automatic_backup(&self) -> BackupInfo {
        let now = UnixMillis::from(std::time::SystemTime::now());
        eventually(async || self.backups().await.pop().filter(|it| it.automatic && it.at > now))
            .await
    }

    fn files_of(&self, backup: BackupId) -> Vec<PathBuf> {
        let files = fs::read_dir(self.prefix.join("backups")).unwrap().map(|it| it.unwrap().path());
        files.filter(|path| path.to_string_lossy().contains(&backup.to_string())).collect()
    }

    async fn paused(&self) -> (Sandbox, [PathBuf; 2]) {
        let (sandbox, snapshot, objects) = self.pausing().await;
        self.nodes.publish(&self.worker, snapshot).await;
        self.release().await;
        (sandbox, objects)
    }

    async fn release(&self) {
        let caller = self.worker.clone();
        let applied = Revision(u64::MAX);
        let release_holds = ReleaseHolds {
            caller,
            applied,
            in_use: [].into(),
            only_layers: vec![],
            cached: vec![],
        };
        self.nodes.as_worker(&self.worker.worker).release_holds(release_holds).await.unwrap();
    }

    async fn kill(&self, sandbox: &Sandbox) {
        let end = End { id: sandbox.id.clone(), epoch: None, reason: EndReason::TimedOut };
        self.nodes.client.end(end).await.unwrap();
    }

    /// Returns once whatever is dead now has been deleted.
    async fn collect(&self) {
        for _ in 0..2 {
            let (sandbox, objects) = self.paused().await;
            self.kill(&sandbox).await;
            gone(&objects).await;
        }
    }

    pub async fn backup(&self) -> BackupInfo {
        self.nodes.client.backup(BackupId(rand::random())).await.unwrap()
    }

    pub async fn restore(
        &self,
        cluster: ClusterId,
        backup: Option<BackupId>,
    ) -> Result<Restored, String> {
        let restored = self.nodes.client.restore(Restore { cluster, backup }).await;
        restored.map_err(|error| error.to_string())
    }
}

async fn gone(paths: &[PathBuf]) {
    eventually(async || (!paths.iter().any(|path| path.exists())).then_some(())).await;
}

fn exist(paths: &[PathBuf]) -> bool {
    paths.iter().all(|path| path.exists())
}

#[tokio::test]
async fn only_what_nothing_needs_is_deleted_whoever_leads() {
    let store = TempDir::new().unwrap();
    let mut region = Region::start(store.path(), 3).await;
    let (_, kept) = region.paused().await;
    let (backed_up, in_backup) = region.paused().await;
    let backup = region.backup().await;
    region.kill(&backed_up).await;
    let (_, open, uploading) = region.pausing().await;
    let (killed, dead) = region.paused().await;
    let orphan = Name::Layer(LayerId { snapshot: SnapshotId([1; 16]), part: 0 });
    let unfinished = region.put(format!("layers/{open}-1#1"));
    let untouched = [region.put("notes"), region.put(format!("{orphan}.copy")), unfinished];
    let orphans = [region.put(orphan), region.put(format!("{orphan}#1"))];
    region.kill(&killed).await;
    region.nodes.stop(region.nodes.leader().await);
    gone(&[dead, orphans].concat()).await;
    region.collect().await;
    assert!(exist(&[kept.clone(), in_backup.clone(), uploading].concat()) && exist(&untouched));

    region.nodes.client.delete_backup(backup.id).await.unwrap();
    assert!(region.files_of(backup.id).is_empty());
    gone(&in_backup).await;
    assert!(exist(&kept));
}

#[tokio::test]
async fn a_backup_that_is_not_written_is_dropped() {
    let store = TempDir::new().unwrap();
    let mut region = Region::start(store.path(), 1).await;
    let client = region.nodes.client.clone();
    let obstacle = region.put("backups");
    let refused = rejection(client.backup(BackupId([1; 16])).await).to_string();
    assert!(refused.contains("cannot use the object store"), "{refused}");
    assert!(client.overview(()).await.unwrap().backups.is_empty());

    fs::remove_file(obstacle).unwrap();
    let whole = region.backup().await;
    let lost = region.backup().await;
    assert_eq!(client.backup(whole.id).await.unwrap().at, whole.at);
    // A leader that dies before it writes the head leaves the store like this.
    region.nodes.stop_all();
    fs::remove_file(region.prefix.join(Name::Backup(lost.id).to_string())).unwrap();
    region.nodes.resume_all();
    let left = async || client.overview(()).await.ok().filter(|it| it.backups.len() == 1);
    assert_eq!(eventually(left).await.backups[0].id, whole.id);
}

#[tokio::test]
async fn a_restored_region_is_restored_again_and_collects_once_it_retires_the_old() {
    let store = TempDir::new().unwrap();
    let first = Region::start(store.path(), 1).await;
    let (doomed, dead) = first.paused().await;
    let older = first.backup().await;
    let (sandbox, objects) = first.paused().await;
    let backup = first.backup().await;
    let (_, too_late) = first.paused().await;
    let a = backup.cluster;
    let old_prefix = first.prefix.clone();
    assert!(first.restore(a, None).await.unwrap_err().contains("only into a new region"));
    drop(first);

    let second = Region::start(store.path(), 1).await;
    assert!(second.restore(ClusterId([0; 16]), None).await.unwrap_err().contains("no backup"));
    fs::write(&objects[0], "short").unwrap();
    assert!(second.restore(a, None).await.unwrap_err().contains("missing from the store or cut"));
    assert!(!second.prefix.join("ancestors").exists());
    fs::write(&objects[0], [0; 100]).unwrap();
    for _ in 0..2 {
        let restored = second.restore(a, None).await.unwrap();
        assert_eq!((restored.backup.id, restored.sandboxes), (backup.id, 2));
        assert_eq!(restored.backup.objects, backup.objects);
    }
    assert!(second.restore(a, Some(older.id)).await.unwrap_err().contains("only into a new"));
    second.kill(&doomed).await;
    let (_, newer) = second.paused().await;
    let b = second.backup().await;
    tokio::time::sleep(std::time::Duration::from_secs(3)).await;
    assert!(exist(&dead) && exist(&too_late));
    drop(second);

    let third = Region::start(store.path(), 1).await;
    assert_eq!(third.restore(b.cluster, Some(b.id)).await.unwrap().sandboxes, 2);
    let own = forkyard_store::Store::open(&Location::Folder(store.path().into()), "").unwrap();
    assert_eq!(own.of(third.worker.cluster).ancestors().await.unwrap(), [b.cluster, a]);
    let guard = third.backup().await;
    for region in [b.cluster, a] {
        third.nodes.client.retire(region).await.unwrap();
    }
    third.nodes.client.delete_backup(guard.id).await.unwrap();
    gone(&[dead, too_late].concat()).await;
    gone(&[old_prefix.join(Name::Backup(backup.id).to_string())]).await;
    third.collect().await;
    assert!(exist(&objects) && exist(&newer) && third.prefix.join("ancestors").exists());
    third.kill(&sandbox).await;
    gone(&objects).await;
}

fn back_up_often(config: &mut Config) {
    config.backup_every_seconds = 1;
    config.backups_kept = 2;
}

#[tokio::test]
async fn the_last_automatic_backups_are_kept_with_an_operators_and_one_that_was_restored() {
    let store = TempDir::new().unwrap();
    let old = Region::start_with(store.path(), 1, back_up_often).await;
    let new = Region::start(store.path(), 1).await;
    assert!(old.backups().await.is_empty());
    let (for_operator, kept_by_operator) = old.paused().await;
    let own = old.backup().await;
    old.kill(&for_operator).await;
    let (for_restore, inherited) = old.paused().await;
    let source = old.next_automatic_backup().await;
    assert_eq!(new.restore(source.cluster, Some(source.id)).await.unwrap().sandboxes, 1);
    old.kill(&for_restore).await;

    let (doomed, dead) = old.paused().await;
    let pruned = old.next_automatic_backup().await;
    old.kill(&doomed).await;
    gone(&dead).await;
    let left = eventually(async || Some(old.backups().await).filter(|it| it.len() == 4)).await;
    assert_eq!([left[0].id, left[1].id], [own.id, source.id]);
    assert!(!left[0].automatic && left[2].at > pruned.at);
    gone(&old.files_of(pruned.id)).await;
    assert!(exist(&kept_by_operator) && exist(&inherited));

    old.nodes.client.delete_backup(source.id).await.unwrap();
    gone(&inherited).await;
}

#[tokio::test]
async fn nothing_is_collected_while_a_backups_list_cannot_be_read() {
    let store = TempDir::new().unwrap();
    let mut region = Region::start(store.path(), 1).await;
    let (sandbox, objects) = region.paused().await;
    let backup = region.backup().await;
    region.kill(&sandbox).await;
    let pinned = region.nodes.client.inventory(()).await.unwrap().pinned;
    assert_eq!(pinned.len(), backup.objects);

    region.nodes.stop_all();
    let is_list = |path: &PathBuf| path.to_string_lossy().contains("-list-");
    fs::remove_file(region.files_of(backup.id).into_iter().find(is_list).unwrap()).unwrap();
    region.nodes.resume_all();
    let why = rejection(region.nodes.client.inventory(()).await).to_string();
    assert!(why.contains(&format!("cannot tell what backup {} keeps", backup.id)), "{why}");
    // This is time enough for two passes of the collector.
    tokio::time::sleep(std::time::Duration::from_secs(3)).await;
    assert!(exist(&objects));
    region.nodes.client.delete_backup(backup.id).await.unwrap();
    gone(&objects).await;
}

#[tokio::test]
async fn a_backup_is_audited_for_its_caller_though_it_is_made_in_a_job_of_its_own() {
    let store = TempDir::new().unwrap();
    let region = Region::start(store.path(), 1).await;
    let key = KeyRef::Config(1);
    let operator = region.nodes.client.acting_for(Some(Actor { key, team: None }));
    operator.backup(BackupId([1; 16])).await.unwrap();
    let log = operator.events(ListEvents { team: None, before: None, limit: 10 }).await.unwrap();
    let actions: Vec<_> = log.events.iter().map(|it| (it.key, &*it.audit_action.action)).collect();
    assert_eq!(actions, [(key, "backup.create")]);
}
