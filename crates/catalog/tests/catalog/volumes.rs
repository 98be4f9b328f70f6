//! Changes to volumes, and who may make them.

use forkyard_catalog::FsError::{Exists, Invalid, IsAFolder, NotEmpty, Stale, TooLong};
use forkyard_catalog::Rejection::{Conflict, NotFound, StaleEpoch};
use forkyard_catalog::*;
use forkyard_model::Placement::Auto;
use forkyard_model::limits::MAX_UPLOAD_TIME;
use forkyard_model::*;

use crate::region::*;

const VOLUME: VolumeId = VolumeId([7; 16]);
const FILE: Inode = 2;

impl Region {
    fn with_a_file() -> Self {
        let mut region = Self::even(&["a"], 8);
        region.change(VolumeChange::Create("data".parse().unwrap())).unwrap();
        region.make(FILE, ROOT, "file", Content::File(None)).unwrap();
        region
    }

    fn change_as(&mut self, requester: Requester, change: VolumeChange) -> Result<(), Rejection> {
        self.apply(Command::Volume { requester, volume: VOLUME, change, now: self.now() }).result
    }

    fn change(&mut self, change: VolumeChange) -> Result<(), Rejection> {
        self.change_as(Requester::Team(self.team.clone()), change)
    }

    fn make(
        &mut self,
        inode: Inode,
        parent: Inode,
        name: &str,
        content: Content,
    ) -> Result<(), Rejection> {
        let name = name.into();
        let attributes = Attributes::default();
        self.change(VolumeChange::Make { inode, parent, name, content, attributes, replace: false })
    }

    fn upload(&mut self, bytes: u64) -> Blob {
        let requester = Requester::Team(self.team.clone());
        let id = BlobId(self.snapshot_id().0);
        self.commit(Command::ClaimBlob { requester, id, now: self.now() });
        Blob { id, bytes }
    }

    fn mounting(&mut self) -> Sandbox {
        let mounts = vec![Mount::new(VOLUME, "data".parse().unwrap(), "/mnt/data").unwrap()];
        self.create_from("base", Spec { mounts, ..Spec::default() }, Auto).unwrap()
    }

    fn contents(&self) -> Option<Blob> {
        self.catalog.node(VOLUME, FILE).unwrap().blob()
    }

    fn keeps(&self, blob: Blob) -> bool {
        self.catalog.needs(Object::Blob(blob.id))
    }
}

fn write(after: Option<u64>, version: u64, blob: Option<Blob>) -> VolumeChange {
    VolumeChange::Write { inode: FILE, after, version, blob, modified_at: None }
}

fn run(sandbox: &Sandbox) -> Requester {
    Requester::Run(sandbox.id.clone(), sandbox.epoch)
}

#[test]
fn of_two_edits_to_one_version_the_second_is_refused_and_a_repeat_changes_nothing() {
    let mut region = Region::with_a_file();
    let [first, second, third] = [10, 20, 30].map(|bytes| region.upload(bytes));
    region.change(write(Some(0), 1, Some(first))).unwrap();
    assert_eq!(region.change(write(Some(0), 2, Some(second))), Err(Stale.into()));
    assert_eq!(region.contents(), Some(first));

    region.change(write(None, 3, Some(third))).unwrap();
    region.change(write(Some(0), 1, Some(first))).unwrap();
    assert_eq!(region.contents(), Some(third));
    assert_eq!([first, second, third].map(|blob| region.keeps(blob)), [false, true, true]);
    assert_eq!(region.catalog.usage(&region.team).stored_bytes, 30);
}

#[test]
fn an_upload_that_the_collector_may_have_taken_is_never_published() {
    let mut region = Region::with_a_file();
    let late = region.upload(10);
    region.wait(MAX_UPLOAD_TIME + MINUTE);
    assert!(!region.keeps(late));
    assert!(matches!(region.change(write(None, 1, Some(late))), Err(Conflict(_))));
    assert_eq!(region.contents(), None);
}

#[test]
fn only_its_team_and_the_newest_run_of_a_sandbox_that_mounts_it_may_change_a_volume() {
    let mut region = Region::with_a_file();
    let mounting = region.mounting();
    let other = region.create(Auto).unwrap();
    let child = region.child_of(&mounting);
    region.change_as(run(&child), write(None, 1, None)).unwrap();
    assert!(matches!(region.change_as(run(&other), write(None, 2, None)), Err(NotFound(_))));
    assert_eq!(region.change_as(run(&child), VolumeChange::Delete), Err(Invalid.into()));

    region.pause(&mounting);
    let resumed = region.resume(&mounting, Contents::Everything).unwrap();
    let fenced = region.change_as(run(&mounting), write(None, 3, None));
    assert_eq!(fenced, Err(StaleEpoch(mounting.id)));
    region.change_as(run(&resumed), write(None, 4, None)).unwrap();

    region.act_as("red", Quotas::default());
    assert!(matches!(region.change(write(None, 5, None)), Err(NotFound(_))));
    assert_eq!(region.catalog.node(VOLUME, FILE).unwrap().versions, [1, 4]);
}

#[test]
fn a_volume_is_deleted_with_its_blobs_only_once_no_sandbox_mounts_it() {
    let mut region = Region::with_a_file();
    let blob = region.upload(10);
    let sandbox = region.mounting();
    region.change(write(None, 1, Some(blob))).unwrap();
    region.pause(&sandbox);
    assert!(matches!(region.change(VolumeChange::Delete), Err(Conflict(_))));
    region.kill(&sandbox);
    assert!(region.keeps(blob));
    region.change(VolumeChange::Delete).unwrap();
    assert!(!region.keeps(blob));
    assert!(!region.catalog.rows().any(|row| matches!(row, Row::Node(_) | Row::Volume(_))));
}

#[test]
fn the_tree_stays_a_tree() {
    let mut region = Region::with_a_file();
    region.make(3, ROOT, "outer", Content::Folder).unwrap();
    region.make(4, 3, "inner", Content::Folder).unwrap();
    let before: Vec<_> = region.catalog.rows().collect();

    let long = "n".repeat(256);
    for (name, why) in [("file", Exists), ("..", Invalid), ("a/b", Invalid), (&long, TooLong)] {
        assert_eq!(region.make(9, ROOT, name, Content::Folder), Err(why.into()));
    }
    let moves = [(3, 4, "loop", Invalid), (FILE, 3, "inner", IsAFolder), (4, 1, "outer", NotEmpty)];
    for (inode, parent, name, why) in moves {
        let change = VolumeChange::Move { inode, parent, name: name.into(), replace: true };
        assert_eq!(region.change(change), Err(why.into()));
    }
    let remove = |recursive| VolumeChange::Remove {
        inode: 3,
        parent: ROOT,
        name: "outer".into(),
        recursive,
    };
    assert_eq!(region.change(remove(false)), Err(NotEmpty.into()));
    assert!(region.catalog.rows().eq(before));

    region.change(remove(true)).unwrap();
    assert!(region.catalog.node(VOLUME, 4).is_err());
}
