//! Lent snapshots, restarts of workers, and the bounds on expiry.

use forkyard_catalog::*;
use forkyard_model::limits::MAX_FORK_WIDTH;
use forkyard_model::*;

use crate::region::*;

/// A parent on `a`, with a child beside it and one that waits on `b`.
fn family() -> (Region, [Sandbox; 3]) {
    let mut region = Region::even(&["a", "b"], 2);
    let parent = region.create(Placement::SameHost).unwrap();
    let [near, far] = region.fork(&parent, 2, Placement::Auto).unwrap().try_into().unwrap();
    (region, [parent, near, far])
}

#[test]
fn a_child_elsewhere_borrows_its_snapshot_and_outlasts_the_lenders_silence() {
    let (mut region, [parent, near, far]) = family();
    let revision = region.assignment("a").revision;
    let lender = Lender { worker: name("a"), address: "w:1".into(), revision };
    assert_eq!(region.assignment("b").runs[0].snapshot_location, SnapshotLocation::Lent(lender));
    assert!(region.assignment("a").captures[0].lent);
    region.silence("a", true);
    assert_eq!([&parent, &near, &far].map(|it| region.ending(it)), [None, None, None]);
    region.publish(far.snapshot).unwrap();
    assert_eq!(region.assignment("b").runs[0].snapshot_location, SnapshotLocation::Store);
}

#[test]
fn a_lender_that_has_restarted_is_asked_whether_it_stored_the_snapshot() {
    let (mut region, [.., far]) = family();
    region.restart("a", region.revision);
    assert!(region.assignment("a").captures[0].lent);
    let incarnation = region.catalog.worker(&name("a")).unwrap().offer.incarnation;
    let snapshot = far.snapshot;
    let now = region.now();
    region.commit(Command::Publish { snapshot, incarnation, layers: vec![], now });
    assert_eq!(region.assignment("b").runs[0].snapshot_location, SnapshotLocation::Store);
}

#[test]
fn a_restart_ends_a_workers_runs_but_not_their_published_children() {
    let (mut region, [parent, _, far]) = family();
    region.publish(far.snapshot).unwrap();
    region.restart("a", region.revision);
    assert_eq!(region.ending(&parent), Some(EndReason::WorkerRestarted(name("a"))));
    assert_eq!(region.catalog.sandboxes().collect::<Vec<_>>(), [&far]);
}

#[test]
fn a_fork_cannot_take_the_id_of_another_snapshot() {
    let mut region = Region::even(&["a"], 2);
    let parent = region.create(Placement::Auto).unwrap();
    let child = region.new_sandbox();
    let fork =
        region.planner().fork(&Source::Sandbox(parent.id), BASE, &[child], MINUTE, Placement::Auto);
    assert_eq!(
        region.apply(fork.unwrap().unwrap()).result,
        Err(Rejection::IdTaken(BASE.to_string()))
    );
}

#[test]
fn expiry_and_the_memory_of_endings_are_bounded() {
    let mut region = Region::even(&["a"], 20_000);
    let parent = region.create(Placement::Auto).unwrap();
    for _ in 0..10 {
        region.fork(&parent, MAX_FORK_WIDTH, Placement::Auto).unwrap();
    }
    for left in (0..=10).rev() {
        assert_eq!(region.catalog.sandboxes().len(), left * 1000 + 1);
        region.commit(Command::Expire { now: region.now() + MINUTE, seed: BASE });
    }
    assert_eq!(region.catalog.rows().filter(|row| matches!(row, Row::Ended(_))).count(), 10_000);
    assert_eq!(region.catalog.sandbox(&parent.id), Err(Rejection::UnknownSandbox(parent.id)));
    assert_eq!(region.catalog.snapshots().len(), 1);
}
