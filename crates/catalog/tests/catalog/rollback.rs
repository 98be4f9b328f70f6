//! Checkpoints and rollbacks.

use forkyard_catalog::*;
use forkyard_model::limits::FOREVER;
use forkyard_model::*;

use crate::region::*;

/// A sandbox on `a` that keeps three checkpoints.
fn running(room: u64) -> (Region, Sandbox) {
    let mut region = Region::even(&["a", "b"], room);
    let sandbox = region.create_under(Policy { checkpoints: 3, ..Policy::default() });
    (region, sandbox)
}

fn checkpoints(sandbox: &Sandbox) -> Vec<SnapshotId> {
    sandbox.checkpoints.iter().map(|checkpoint| checkpoint.snapshot).collect()
}

fn ordered(region: &Region) -> Vec<SnapshotId> {
    region.assignment("a").captures.iter().map(|order| order.snapshot).collect()
}

fn not_started() -> EndReason {
    EndReason::NotStarted("a layer is missing".into())
}

#[test]
fn the_last_few_checkpoints_stay_on_the_worker_and_undo_walks_back_through_them() {
    let (mut region, sandbox) = running(1);
    let [_, second, third, fourth] = [(); 4].map(|()| region.checkpoint(&sandbox).unwrap());
    assert_eq!(ordered(&region), [second, third, fourth]);
    assert!(region.assignment("a").captures.iter().all(|order| !order.publish));

    let undone = region.rollback(&sandbox, None).unwrap();
    assert_eq!((undone.snapshot, checkpoints(&undone)), (fourth, vec![second, third]));
    assert_eq!((undone.epoch, undone.token), (Epoch(2), sandbox.token));
    assert_eq!((undone.worker, undone.deadline), (sandbox.worker.clone(), sandbox.deadline));
    assert_eq!(region.rollback(&sandbox, Some(called(second))).unwrap().snapshot, second);
    assert_eq!(ordered(&region), [second]);
    assert_eq!(region.rollback(&sandbox, None), Err(Rejection::NoCheckpoint(sandbox.id.clone())));
    assert!(matches!(
        region.rollback(&sandbox, Some(called(third))),
        Err(Rejection::UnknownSnapshot(_))
    ));
}

#[test]
fn a_proposed_checkpoint_pushes_out_another_only_once_its_command_has_started() {
    use CheckpointChange::*;
    let (mut region, sandbox) = running(1);
    let [first, second, third] = [(); 3].map(|()| region.checkpoint(&sandbox).unwrap());
    let [failed, ran, later] = [201, 202, 203].map(|byte| SnapshotId([byte; 16]));
    let propose = |snapshot| {
        Propose(Checkpoint { snapshot, at: UnixMillis(0), label: "ls".into(), sealed_label: None })
    };
    let mut after = |change| {
        region.commit(Command::Checkpoint { id: sandbox.id.clone(), change });
        assert_eq!(ordered(&region).len(), region.current(&sandbox).checkpoints.len());
        checkpoints(&region.current(&sandbox))
    };
    assert_eq!(after(propose(failed)), [first, second, third, failed]);
    assert_eq!(after(Withdraw(failed)), [first, second, third]);
    assert_eq!(after(Confirm(failed)), [first, second, third]);
    after(propose(ran));
    after(propose(later));
    assert_eq!(after(Confirm(ran)), [second, third, ran, later]);
    assert_eq!(after(Withdraw(later)), [second, third, ran]);

    let never_settled = (210..230).map(|byte| after(propose(SnapshotId([byte; 16]))).len());
    assert_eq!(never_settled.max(), Some(11));
    assert_eq!(after(Confirm(SnapshotId([229; 16]))).len(), 3);
}

#[test]
fn checkpoints_go_by_failure_policy_or_pause_but_not_by_silence() {
    let (mut region, sandbox) = running(2);
    let [first, failed, last] = [(); 3].map(|()| region.checkpoint(&sandbox).unwrap());
    region.abandon(failed);
    region.silence("a", true);
    assert_eq!(region.rollback(&sandbox, None), Err(Rejection::WorkerSilent(name("a"))));
    region.silence("a", false);
    assert_eq!(checkpoints(&region.current(&sandbox)), [first, last]);

    let keep = |region: &mut Region, count| region.set(&sandbox, Setting::Checkpoints(count));
    is_invalid(keep(&mut region, 65), "at most 64");
    keep(&mut region, 1).unwrap();
    assert_eq!(ordered(&region), [last]);
    region.pause(&sandbox);
    assert_eq!(ordered(&region), []);
    region.resume(&sandbox, Contents::Everything).unwrap();
    keep(&mut region, 0).unwrap();
    assert_eq!(region.checkpoint(&sandbox), Err(Rejection::NoCheckpoint(sandbox.id)));
}

#[test]
fn forks_and_snapshots_of_the_old_run_survive_a_rollback_and_a_pause() {
    let (mut region, sandbox) = running(2);
    region.checkpoint(&sandbox).unwrap();
    let far = region.fork(&sandbox, 1, Placement::OtherHost).unwrap().remove(0);
    let kept = region.order_keep(&sandbox, "before", FOREVER).unwrap();
    region.rollback(&sandbox, None).unwrap();
    region.pause(&sandbox);
    assert_eq!(ordered(&region), [far.snapshot, kept]);
    assert!(region.assignment("a").captures.iter().all(|order| order.epoch == Epoch::FIRST));
    region.publish(far.snapshot).unwrap();
    region.publish(kept).unwrap();
    assert_eq!(region.assignment("b").runs[0].snapshot_location, SnapshotLocation::Store);
    assert_eq!(region.rollback(&sandbox, Some(called("before"))).unwrap().snapshot, kept);
}

#[test]
fn a_rollback_reuses_its_own_room_and_moves_only_if_it_must() {
    let (mut region, sandbox) = running(1);
    region.keep(&sandbox, "good");
    region.checkpoint(&sandbox).unwrap();
    let back = region.rollback(&sandbox, Some(called("good"))).unwrap();
    assert_eq!((back.worker.as_str(), back.checkpoints), ("a", vec![]));
    region.commit(Command::Drain { worker: name("a"), draining: true, now: region.now() });
    assert_eq!(region.rollback(&sandbox, Some(called("good"))).unwrap().worker, name("b"));
    assert_eq!(region.assignment("a").runs, []);
}

#[test]
fn a_rollback_may_change_the_kind_of_worker_but_not_the_size() {
    let (mut region, sandbox) = running(4);
    region.register(offer("k", 8, 8192, Accelerator::Kvm));
    for (template, vcpus) in [("same", 1), ("large", 2)] {
        let snapshot = region.snapshot_id();
        region.commit(Command::AddTemplate {
            name: template.parse().unwrap(),
            worker: name("k"),
            incarnation: FIRST,
            snapshot,
            shape: Shape { vcpus, ..SHAPE },
            layers: vec![],
            edition: None,
        });
        let other = region.create_from(template, Spec::default(), Placement::Auto).unwrap();
        region.keep(&other, &format!("of-{template}"));
    }
    is_invalid(region.rollback(&sandbox, Some(called("of-large"))), "cannot change");
    assert_eq!(region.current(&sandbox), sandbox);
    assert_eq!(region.rollback(&sandbox, Some(called("of-same"))).unwrap().worker, name("k"));
}

#[test]
fn a_rollback_that_never_starts_loses_nothing_durable() {
    let (mut region, sandbox) = running(1);
    let fail = |region: &mut Region, to| {
        let run = region.rollback(&sandbox, to).unwrap();
        region.end_run(&run, not_started()).unwrap();
        let after = region.current(&sandbox);
        assert!(after.is_paused());
        after.snapshot
    };
    let kept = region.keep(&sandbox, "old");
    assert_eq!(fail(&mut region, Some(called("old"))), kept);

    region.resume(&sandbox, Contents::Everything).unwrap();
    let paused_at = region.pause(&sandbox);
    assert_eq!(fail(&mut region, Some(called("old"))), paused_at);

    region.resume(&sandbox, Contents::DiskOnly).unwrap();
    region.checkpoint(&sandbox).unwrap();
    assert_eq!(fail(&mut region, None), paused_at);
}

#[test]
fn an_undo_after_a_boot_restores_memory_and_the_old_run_cannot_end_it() {
    let (mut region, sandbox) = running(1);
    region.pause(&sandbox);
    let booted = region.resume(&sandbox, Contents::DiskOnly).unwrap();
    region.checkpoint(&sandbox).unwrap();
    region.rollback(&sandbox, None).unwrap();
    assert_eq!(region.assignment("a").runs[0].contents, Contents::Everything);
    assert_eq!(region.end_run(&booted, not_started()), Err(Rejection::StaleEpoch(sandbox.id)));
}
