//! Which objects the catalog needs, as snapshots and holds come and go.

use forkyard_catalog::*;
use forkyard_model::*;

use crate::region::*;

pub fn layer_of(snapshot: SnapshotId) -> Object {
    Object::Layer(LayerId { snapshot, part: 0 })
}

impl Region {
    pub fn tidy(&mut self, worker: &str, in_use: &[SnapshotId]) {
        self.report(worker, in_use, &[]);
    }

    /// Has a worker report that it uses the whole of some snapshots, and some layers of others.
    fn report(&mut self, worker: &str, whole: &[SnapshotId], layers: &[LayerUse]) {
        let Assignment { revision, .. } = self.assignment(worker);
        let incarnation = self.catalog.worker(&name(worker)).unwrap().offer.incarnation;
        let in_use = whole.iter().copied().chain(layers.iter().map(|it| it.id.snapshot)).collect();
        let release = self.catalog.release(&name(worker), incarnation, revision, &in_use, layers);
        release.unwrap().into_iter().for_each(|command| self.commit(command));
    }
}

#[test]
fn a_deleted_snapshots_layer_lives_while_its_run_uses_it() {
    let mut region = Region::even(&["a"], 2);
    let sandbox = region.create_under(Policy::default());
    let kept = region.keep(&sandbox, "");
    region.delete(kept).unwrap();
    region.tidy("a", &[kept]);
    assert!(region.catalog.needs(layer_of(kept)));
    region.tidy("a", &[]);
    assert!(!region.catalog.needs(layer_of(kept)) && !region.catalog.needs(Object::Manifest(kept)));

    let snapshot = region.order_pause(&sandbox).unwrap();
    let id = LayerId { snapshot: kept, part: 0 };
    region.tidy("a", &[]);
    assert!(region.catalog.needs(layer_of(snapshot)));
    let layers = vec![LayerUse { id, stored_bytes: 1 }];
    let now = region.now();
    let publish = Command::Publish { snapshot, incarnation: FIRST, layers, now };
    assert_eq!(region.apply(publish).result, Err(Rejection::Collected(id)));
}

#[test]
fn a_loan_stays_open_for_the_descendants_of_a_borrower() {
    let mut region = Region::even(&["a", "b"], 4);
    let parent = region.create_under(Policy::default());
    let child = region.fork(&parent, 1, Placement::OtherHost).unwrap().remove(0);
    let grandchild = region.child_of(&child);
    region.kill(&child);
    assert!(region.catalog.is_lent(child.snapshot));
    region.silence("a", true);
    let removal = Command::RemoveWorker {
        worker: name("a"),
        judged: Revision(region.revision),
        now: region.now(),
    };
    is_invalid(region.apply(removal).result, "pause or kill them first");
    region.kill(&grandchild);
    assert_eq!(region.catalog.snapshot(child.snapshot), None);
}

#[test]
fn a_restarted_lender_lets_go_of_nothing_until_its_loans_are_resolved() {
    let mut region = Region::even(&["a", "b"], 4);
    let parent = region.create_under(Policy::default());
    let kept = region.keep(&parent, "");
    region.delete(kept).unwrap();
    let child = region.fork(&parent, 1, Placement::OtherHost).unwrap().remove(0);
    region.restart("a", region.revision);
    region.tidy("a", &[]);
    assert!(region.catalog.needs(layer_of(kept)));
    region.kill(&child);
    region.tidy("a", &[]);
    assert!(!region.catalog.needs(layer_of(kept)));
}

#[test]
fn a_late_repeat_does_not_upload_under_a_name_that_is_being_deleted() {
    let mut region = Region::even(&["a"], 2);
    let sandbox = region.create_under(Policy::default());
    let snapshot = region.keep(&sandbox, "");
    region.delete(snapshot).unwrap();
    region.tidy("a", &[]);
    let contents = Contents::Everything;
    let now = region.now();
    let expires_at = UnixMillis::NEVER;
    let repeat = Command::Keep { id: sandbox.id, snapshot, contents, name: None, now, expires_at };
    assert_eq!(region.apply(repeat), Applied { result: Ok(()), changes: vec![], story: vec![] });
}

/// A small layer and a large one, both named after `snapshot`.
fn small_and_large(snapshot: SnapshotId) -> [LayerUse; 2] {
    [(0, 10), (1, 6000)]
        .map(|(part, stored_bytes)| LayerUse { id: LayerId { snapshot, part }, stored_bytes })
}

/// A region in which only the hold of worker `a` keeps the two layers of a deleted snapshot.
fn held_at_level(level: u32) -> (Region, Sandbox, [LayerUse; 2]) {
    let mut region = Region::even(&["a"], 2);
    region.commit(Command::RaiseLevel { level });
    region.act_as("blue", Quotas { stored_bytes: Some(1000), ..Quotas::default() });
    let sandbox = region.create_under(Policy::default());
    let snapshot = region.order_keep(&sandbox, "", limits::FOREVER).unwrap();
    let layers = small_and_large(snapshot);
    let now = region.now();
    region.commit(Command::Publish { snapshot, incarnation: FIRST, layers: layers.into(), now });
    region.delete(snapshot).unwrap();
    (region, sandbox, layers)
}

fn needed(region: &Region, layers: [LayerUse; 2]) -> ([bool; 2], u64) {
    let needed = layers.map(|layer| region.catalog.needs(Object::Layer(layer.id)));
    (needed, region.catalog.usage(&region.team).stored_bytes)
}

#[test]
fn a_small_layer_in_use_keeps_no_large_one_and_both_count_while_they_are_held() {
    let (mut region, _, layers @ [small, _]) = held_at_level(2);
    let snapshot = small.id.snapshot;
    region.report("a", &[snapshot], &[]);
    assert_eq!(needed(&region, layers), ([true, true], 6010));
    assert!(matches!(region.create(Placement::Auto), Err(Rejection::OverQuota(_))));

    region.report("a", &[], &[small]);
    assert_eq!(needed(&region, layers), ([true, false], 10));
    assert!(!region.catalog.needs(Object::Manifest(snapshot)));
    region.create(Placement::Auto).unwrap();

    // Neither a late report nor one from an older worker brings a dead layer back.
    region.report("a", &[], &layers);
    region.report("a", &[snapshot], &[]);
    assert_eq!(needed(&region, layers), ([true, false], 10));
    region.tidy("a", &[]);
    assert_eq!(needed(&region, layers), ([false, false], 0));
}

#[test]
fn at_level_1_a_hold_stays_whole_and_uncounted_until_the_level_is_raised() {
    let (mut region, _, layers @ [small, _]) = held_at_level(1);
    region.report("a", &[], &[small]);
    assert_eq!(needed(&region, layers), ([true, true], 0));
    region.commit(Command::RaiseLevel { level: 2 });
    region.report("a", &[], &[small]);
    assert_eq!(needed(&region, layers).0, [true, false]);
}

#[test]
fn a_hold_stays_whole_during_its_upload_and_counts_what_a_failed_one_stored() {
    let (mut region, sandbox, _) = held_at_level(2);
    let snapshot = region.order_pause(&sandbox).unwrap();
    let layers @ [small, _] = small_and_large(snapshot);
    region.report("a", &[], &[small]);
    assert_eq!(needed(&region, layers), ([true, true], 0));
    region.abandon(snapshot);
    region.report("a", &[], &[small]);
    assert_eq!(needed(&region, layers), ([true, false], 10));
}

#[test]
fn a_new_team_is_not_charged_for_the_holds_of_a_deleted_one() {
    let (mut region, sandbox, layers) = held_at_level(2);
    region.kill(&sandbox);
    region.commit(Command::DeleteTeam { name: region.team.clone() });
    region.act_as("blue", Quotas::default());
    assert_eq!(needed(&region, layers), ([true, true], 0));
}

#[test]
fn layers_that_only_a_forks_pending_snapshot_keeps_are_counted() {
    let mut region = Region::even(&["a"], 2);
    region.commit(Command::RaiseLevel { level: 2 });
    let parent = region.create_under(Policy::default());
    region.pause(&parent);
    region.resume(&parent, Contents::Everything).unwrap();
    let child = region.child_of(&parent);
    region.kill(&parent);
    region.tidy("a", &[]);
    assert_eq!(region.catalog.usage(&region.team).stored_bytes, 100);
    region.kill(&child);
    assert_eq!(region.catalog.usage(&region.team).stored_bytes, 0);
}
