//! Pauses, resumes, timeouts and retention.

use std::time::Duration;

use forkyard_catalog::*;
use forkyard_model::Contents::*;
use forkyard_model::*;

use crate::region::*;

const SECOND: Duration = Duration::from_secs(1);

fn running() -> (Region, Sandbox) {
    let mut region = Region::even(&["b", "a"], 2);
    let sandbox = region.create_under(Policy::default());
    (region, sandbox)
}

#[test]
fn a_pause_frees_its_worker_in_the_entry_that_publishes_it() {
    let (mut region, sandbox) = running();
    let snapshot = region.order_pause(&sandbox).unwrap();
    let Assignment { runs, captures, .. } = region.assignment("b");
    assert_eq!((runs[0].pausing, captures[0].publish), (Some(snapshot), true));
    let pausing = Rejection::Pausing(sandbox.id.clone());
    assert_eq!(region.order_pause(&sandbox).unwrap_err(), pausing);
    assert_eq!(region.resume(&sandbox, Everything).unwrap_err(), pausing);
    assert_eq!(region.fork(&sandbox, 1, Placement::Auto).unwrap_err(), pausing);
    assert_eq!(region.catalog.outcome_of(&sandbox.id, snapshot), Ok(None));

    region.publish(snapshot).unwrap();
    let paused = region.current(&sandbox);
    assert!(paused.is_paused());
    assert_eq!((paused.snapshot, paused.deadline), (snapshot, UnixMillis::NEVER));
    assert_eq!(region.catalog.reserved_on(&name("b")), Resources::default());
    let Assignment { runs, captures, .. } = region.assignment("b");
    assert_eq!((runs, captures), (vec![], vec![]));
    assert_eq!(region.order_pause(&sandbox), Err(Rejection::Paused(sandbox.id)));
}

#[test]
fn a_pause_that_fails_leaves_the_sandbox_running_and_says_why() {
    let abandon: fn(&mut Region, SnapshotId) = Region::abandon;
    let silence: fn(&mut Region, SnapshotId) = |region, _| region.silence("b", true);
    for (fail, words) in [(abandon, "store is full"), (silence, "stopped answering")] {
        let (mut region, sandbox) = running();
        let snapshot = region.order_pause(&sandbox).unwrap();
        fail(&mut region, snapshot);
        assert_eq!(
            Sandbox { last_failure: None, recent: vec![], ..region.current(&sandbox) },
            sandbox
        );
        let why = region.catalog.outcome_of(&sandbox.id, snapshot).unwrap_err();
        assert!(matches!(&why, Rejection::NotCaptured(why) if why.contains(words)), "{why}");
        assert_eq!(region.publish(snapshot), Err(Rejection::OrderClosed(snapshot)));
        assert_eq!(region.assignment("b").runs[0].pausing, None);
    }
}

#[test]
fn a_kill_leaves_nothing_of_a_sandbox_in_any_state() {
    for steps in 1..=3 {
        let (mut region, sandbox) = running();
        let snapshot = region.order_pause(&sandbox).unwrap();
        if steps > 1 {
            region.publish(snapshot).unwrap();
        }
        if steps > 2 {
            region.resume(&sandbox, Everything).unwrap();
        }
        region.kill(&sandbox);
        assert_eq!((region.catalog.sandboxes().len(), region.catalog.snapshots().len()), (0, 1));
    }
}

#[test]
fn nothing_that_happens_to_its_last_worker_touches_a_paused_sandbox() {
    let (mut region, sandbox) = running();
    region.pause(&sandbox);
    let paused = region.current(&sandbox);
    let late = region.end_run(&sandbox, EndReason::Failed("the VMM exited".into()));
    assert_eq!(late, Err(Rejection::StaleEpoch(sandbox.id.clone())));
    region.silence("b", true);
    region.restart("b", region.revision);
    region.wait(MINUTE * 1_000_000);
    assert_eq!(region.current(&sandbox), paused);
}

#[test]
fn a_resume_prefers_the_last_worker_and_takes_any_that_is_compatible() {
    let (mut region, sandbox) = running();
    region.register(offer("k", 8, 8192, Accelerator::Kvm));
    region.pause(&sandbox);
    let second = region.resume(&sandbox, DiskOnly).unwrap();
    assert_eq!(
        (second.worker.as_str(), second.epoch, second.token),
        ("b", Epoch(2), sandbox.token)
    );
    assert_eq!(region.assignment("b").runs[0].contents, DiskOnly);

    let snapshot = region.pause(&sandbox);
    assert_eq!(region.catalog.snapshots().len(), 2);
    region.silence("b", true);
    region.silence("a", true);
    assert!(matches!(region.resume(&sandbox, Everything), Err(Rejection::NoCapacity(_))));
    region.silence("a", false);
    region.resume(&sandbox, Everything).unwrap();
    let run = region.assignment("a").runs.remove(0);
    assert_eq!((run.epoch, run.snapshot, run.contents), (Epoch(3), snapshot, Everything));
}

#[test]
fn of_two_resumes_at_once_the_second_only_puts_off_the_deadline() {
    let (mut region, sandbox) = running();
    region.pause(&sandbox);
    let plans = [(1, 2), (2, 3), (3, 1)].map(|(request, minutes)| {
        region.planner().resume(
            &sandbox.id,
            request,
            Everything,
            Size::default(),
            MINUTE * minutes,
            Placement::Auto,
        )
    });
    plans.into_iter().for_each(|plan| region.commit(plan.unwrap().unwrap()));
    let Sandbox { epoch, last_request, deadline, .. } = region.current(&sandbox);
    assert_eq!((epoch, last_request, deadline), (Epoch(2), 1, region.now() + MINUTE * 3));
}

#[test]
fn a_resume_that_never_starts_goes_back_to_paused() {
    let (mut region, sandbox) = running();
    let snapshot = region.pause(&sandbox);
    let paused = region.current(&sandbox);
    let run = region.resume(&sandbox, DiskOnly).unwrap();
    // The worker and the gateway both report the failed start.
    for _ in 0..2 {
        region.end_run(&run, EndReason::NotStarted("a layer is missing".into())).unwrap();
    }
    let after = region.current(&sandbox);
    assert_eq!((after.state, after.snapshot), (paused.state, snapshot));
    assert_eq!(after.last_failure, Some((snapshot, "a layer is missing".into())));
    assert_eq!(region.resume(&sandbox, Everything).unwrap().epoch, Epoch(3));
    assert_eq!(region.assignment("b").runs[0].contents, Everything);
}

#[test]
fn a_restart_keeps_a_resume_only_if_the_worker_was_never_sent_it() {
    for was_sent in [false, true] {
        let (mut region, sandbox) = running();
        region.pause(&sandbox);
        region.resume(&sandbox, Everything).unwrap();
        region.restart("b", region.revision - u64::from(!was_sent));
        match region.catalog.sandbox(&sandbox.id) {
            Ok(sandbox) => assert!(sandbox.is_paused() && !was_sent),
            Err(_) => assert!(was_sent),
        }
    }
}

#[test]
fn a_timeout_pauses_and_tries_again_until_it_succeeds() {
    let mut region = Region::even(&["a"], 2);
    let on_timeout = OnTimeout::Pause(DiskOnly);
    let sandbox = region.create_under(Policy { on_timeout, ..Policy::default() });
    region.silence("a", true);
    region.wait(MINUTE);
    assert_eq!(region.current(&sandbox).state, State::Running);
    region.silence("a", false);
    region.wait(SECOND * 30);
    let first = region.assignment("a").captures.remove(0);
    assert_eq!((first.contents, region.catalog.next_deadline()), (DiskOnly, None));

    // The delay is counted from the failure, however long the upload was tried.
    region.wait(MINUTE * 10);
    region.abandon(first.snapshot);
    region.wait(SECOND * 29);
    assert_eq!(region.current(&sandbox).state, State::Running);
    region.wait(SECOND);
    region.publish(region.current(&sandbox).pausing().unwrap()).unwrap();
    region.resume(&sandbox, Everything).unwrap();
    assert_eq!(region.assignment("a").runs[0].contents, DiskOnly);
}

#[test]
fn a_timeout_that_passes_during_a_pause_kills_nothing() {
    for (upload, by_silence) in [(MINUTE * 2, false), (MINUTE * 2, true), (SECOND * 59, false)] {
        let (mut region, sandbox) = running();
        let snapshot = region.order_pause(&sandbox).unwrap();
        region.wait(upload);
        if by_silence {
            region.silence("b", true)
        } else {
            region.abandon(snapshot)
        }
        region.wait(SECOND * 29);
        assert_eq!(region.current(&sandbox).state, State::Running);
    }
}

#[test]
fn a_disk_boots_on_another_kind_of_worker_whose_captures_are_then_its_own() {
    let mut region = Region::even(&["a"], 8);
    let sandbox = region.create_under(Policy::default());
    region.register(offer("k", 2, 8192, Accelerator::Kvm));
    region.pause(&sandbox);
    region.silence("a", true);
    assert!(matches!(region.resume(&sandbox, Everything), Err(Rejection::NoCapacity(_))));
    assert_eq!(region.resume(&sandbox, DiskOnly).unwrap().worker, name("k"));

    region.silence("a", false);
    let child = region.child_of(&sandbox);
    assert_eq!(
        region.catalog.snapshot(child.snapshot).unwrap().compat.accelerator,
        Accelerator::Kvm
    );
    assert!(matches!(region.fork(&sandbox, 1, Placement::Auto), Err(Rejection::NoCapacity(_))));
}

#[test]
fn retention_is_counted_from_the_pause_and_follows_the_policy() {
    let (mut region, sandbox) = running();
    region.pause(&sandbox);
    region.wait(MINUTE * 5);
    let retain = |region: &mut Region, retention| {
        region.set(&sandbox, Setting::Retention(retention)).unwrap();
        region.current(&sandbox).deadline
    };
    assert_eq!(retain(&mut region, Some(MINUTE * 9)), UnixMillis(0) + MINUTE * 9);
    assert_eq!(retain(&mut region, None), UnixMillis::NEVER);
    retain(&mut region, Some(MINUTE * 6));
    region.wait(MINUTE);
    assert_eq!(region.ending(&sandbox), Some(EndReason::RetentionPassed));
}
