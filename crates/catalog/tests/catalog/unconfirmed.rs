//! Starts and creates whose outcome a gateway never learned.

use std::sync::Arc;

use forkyard_catalog::*;
use forkyard_model::*;

use crate::region::*;

fn region_at(level: u32) -> Region {
    let mut region = Region::even(&["a"], 4);
    region.commit(Command::RaiseLevel { level });
    region
}

/// A sandbox that has been resumed, whose start is unconfirmed, and the snapshot of its pause.
fn unconfirmed(region: &mut Region) -> (Sandbox, SnapshotId) {
    let sandbox = region.create(Placement::Auto).unwrap();
    let pause = region.pause(&sandbox);
    let run = region.resume(&sandbox, Contents::Everything).unwrap();
    let stale = Command::MarkUnconfirmed { id: run.id.clone(), epoch: sandbox.epoch };
    assert_eq!(region.apply(stale).changes, []);
    region.commit(Command::MarkUnconfirmed { id: run.id.clone(), epoch: run.epoch });
    assert_eq!(region.current(&run).state, State::Running);
    (run, pause)
}

#[test]
fn an_unconfirmed_run_that_is_lost_leaves_its_sandbox_paused_and_says_so() {
    let mut region = region_at(2);
    let (run, pause) = unconfirmed(&mut region);
    region.restart("a", region.revision);
    let left = region.current(&run);
    assert!(left.is_at_rest());
    assert_eq!((left.snapshot, left.last_move.unwrap().cause), (pause, Cause::Lost));
}

#[test]
fn an_unconfirmed_run_is_paused_at_its_timeout_once_its_worker_is_back() {
    let mut region = region_at(2);
    let (run, _) = unconfirmed(&mut region);
    region.silence("a", true);
    region.wait(MINUTE);
    assert_eq!(region.current(&run).state, State::Running);
    region.silence("a", false);
    region.wait(MINUTE);
    region.publish(region.current(&run).pausing().unwrap()).unwrap();
    assert!(region.current(&run).is_at_rest());
}

#[test]
fn a_run_that_is_confirmed_later_ends_like_any_other() {
    for is_lost in [false, true] {
        let mut region = region_at(2);
        let (run, _) = unconfirmed(&mut region);
        region.commit(Command::ConfirmRun { id: run.id.clone(), epoch: run.epoch.next() });
        assert!(region.current(&run).is_unconfirmed(), "another run's readiness proves nothing");
        region.commit(Command::ConfirmRun { id: run.id.clone(), epoch: run.epoch });
        let reason = if is_lost {
            region.restart("a", region.revision);
            EndReason::WorkerRestarted(run.worker.clone())
        } else {
            region.wait(MINUTE * 2);
            EndReason::TimedOut
        };
        let ended = Rejection::Ended { id: run.id.clone(), reason };
        assert_eq!(region.catalog.sandbox(&run.id), Err(ended));
    }
}

#[test]
fn from_level_2_a_create_that_comes_after_its_discard_makes_nothing() {
    for (level, made) in [(1, 1), (2, 0)] {
        let mut region = region_at(level);
        let new = region.new_sandbox();
        let spec = Arc::default();
        let size = Size::default();
        let plan = region.planner().create(
            &new,
            &called("base"),
            &spec,
            size,
            None,
            MINUTE,
            Placement::Auto,
        );
        let reason = EndReason::NotStarted("no answer".into());
        region.apply(Command::End { id: new.id, epoch: None, reason, now: region.now() });
        region.apply(plan.unwrap().unwrap());
        assert_eq!(region.catalog.sandboxes().len(), made);
        crate::invariants::check(&region.catalog);
    }
}
