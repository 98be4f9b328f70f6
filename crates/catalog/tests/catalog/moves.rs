//! Automatic snapshots, failover, drains, and workers that restart or are removed.

use std::time::Duration;

use forkyard_catalog::*;
use forkyard_model::*;

use crate::region::*;

const EVERY: Duration = Duration::from_secs(5);

impl Region {
    fn create_saved(&mut self, failover: bool) -> (Sandbox, SnapshotId) {
        let sandbox =
            self.create_under(Policy { autosave: Some(EVERY), failover, ..Policy::default() });
        self.wait(EVERY);
        let saved = self.finish_save(&sandbox);
        (sandbox, saved)
    }

    fn finish_save(&mut self, sandbox: &Sandbox) -> SnapshotId {
        let snapshot = self.current(sandbox).saves.under_way.unwrap().snapshot;
        self.publish(snapshot).unwrap();
        snapshot
    }

    /// Only worker `b` renews its lease while this time passes.
    fn judge_after(&mut self, time: Duration) {
        self.age += time;
        self.renew("b", &[]);
        let verdicts = self.leases.verdicts(&self.catalog, self.age, self.now());
        verdicts.into_iter().for_each(|verdict| self.commit(verdict));
    }

    fn move_on(&mut self, sandbox: &Sandbox) -> Result<Sandbox, Rejection> {
        let snapshot = self.snapshot_id();
        let command = self.planner().next_move(&sandbox.id, snapshot)?;
        self.commit(command.unwrap());
        Ok(self.current(sandbox))
    }

    fn drain(&mut self, worker: &str) {
        self.commit(Command::Drain { worker: name(worker), draining: true, now: self.now() });
    }
}

#[test]
fn each_save_takes_the_place_of_the_last_and_a_failed_one_does_not() {
    let mut region = Region::even(&["a"], 2);
    let (sandbox, first) = region.create_saved(false);
    region.wait(EVERY);
    region.abandon(region.current(&sandbox).saves.under_way.unwrap().snapshot);
    let saves = region.current(&sandbox).saves;
    assert_eq!(
        (saves.last.unwrap().snapshot, &*saves.failure.unwrap().1),
        (first, "the store is full")
    );
    region.wait(EVERY);
    region.finish_save(&sandbox);
    assert_eq!(
        (region.catalog.snapshot(first), region.current(&sandbox).saves.failure),
        (None, None)
    );
}

#[test]
fn only_a_fenced_run_fails_over_and_only_after_the_margin() {
    let mut region = Region::even(&["a", "b"], 4);
    let (fenced, saved) = region.create_saved(true);
    let (unfenced, _) = region.create_saved(false);
    region.judge_after(LEASE + Duration::from_secs(1));
    region.judge_after(MARGIN - Duration::from_secs(1));
    assert_eq!(region.current(&fenced).state, State::Running);
    region.judge_after(Duration::from_secs(1));
    let landed = region.move_on(&fenced).unwrap();
    assert_eq!((landed.worker, landed.epoch, landed.snapshot), (name("b"), Epoch(2), saved));
    assert_eq!(landed.last_move.unwrap().restored_to, Some(UnixMillis(5000)));
    assert_eq!(region.current(&unfenced).epoch, Epoch::FIRST);
    let late = region.end_run(&fenced, EndReason::Failed("late".into()));
    assert_eq!(late, Err(Rejection::StaleEpoch(fenced.id)));
}

#[test]
fn failover_that_is_turned_on_later_waits_until_the_worker_knows() {
    let mut region = Region::even(&["a", "b"], 4);
    let (sandbox, _) = region.create_saved(false);
    region.set(&sandbox, Setting::Autosave { every: Some(EVERY), failover: true }).unwrap();
    assert_eq!(region.current(&sandbox).fails_over_to(), None);
    region.wait(Duration::ZERO);
    let saved = region.finish_save(&sandbox);
    assert_eq!(region.current(&sandbox).fails_over_to().unwrap().snapshot, saved);
    is_invalid(
        region.set(&sandbox, Setting::Autosave { every: None, failover: true }),
        "how often",
    );
}

#[test]
fn a_worker_that_keeps_its_incarnation_keeps_its_runs() {
    let mut region = Region::even(&["a"], 4);
    let plain = region.create_under(Policy::default());
    let (saved, save) = region.create_saved(false);
    region.register(offer("a", 8, 8192, Accelerator::Tcg));
    assert_eq!(region.assignment("a").runs.len(), 2);

    let late = region.registration(
        Offer { incarnation: Incarnation([9; 16]), ..offer("a", 1, 1, Accelerator::Tcg) },
        0,
    );
    region.restart("a", region.revision);
    assert_eq!(region.ending(&plain), Some(EndReason::WorkerRestarted(name("a"))));
    let saved = region.current(&saved);
    assert!(saved.is_at_rest() && saved.snapshot == save);
    assert_eq!(region.apply(late).result, Err(Rejection::Overtaken(name("a"))));
}

#[test]
fn a_guest_that_fails_twice_from_one_save_is_not_started_for_ever() {
    let mut region = Region::even(&["a"], 4);
    let sandbox =
        region.create_under(Policy { autosave: Some(EVERY), failover: true, ..Policy::default() });
    region.end_run(&sandbox, EndReason::Failed("panic".into())).unwrap();
    let again = region.move_on(&sandbox).unwrap();
    region.end_run(&again, EndReason::Failed("panic".into())).unwrap();
    assert!(region.current(&sandbox).is_at_rest());
}

#[test]
fn a_drain_saves_then_pauses_then_resumes_elsewhere() {
    let mut region = Region::even(&["a", "b"], 1);
    let sandbox = region.create_under(Policy::default());
    let blocker = region.create(Placement::Auto).unwrap();
    region.drain("a");
    assert!(matches!(region.move_on(&sandbox), Err(Rejection::NoCapacity(_))));
    region.kill(&blocker);

    assert_eq!(region.move_on(&sandbox).unwrap().state, State::Running);
    region.finish_save(&sandbox);
    let pause = region.move_on(&sandbox).unwrap().pausing().unwrap();
    region.publish(pause).unwrap();
    assert_eq!(region.order_pause(&sandbox), Err(Rejection::Pausing(sandbox.id.clone())));
    assert_eq!(region.catalog.region_counts().paused, 0);

    let landed = region.move_on(&sandbox).unwrap();
    assert_eq!((landed.worker, landed.snapshot), (name("b"), pause));
    assert_eq!((landed.deadline, landed.token), (sandbox.deadline, sandbox.token));
    let Err(Rejection::NoCapacity(why)) = region.create(Placement::SameHost) else { panic!() };
    assert!(why.contains("draining"), "{why}");
}

#[test]
fn transit_ends_in_a_pause_if_no_worker_takes_it() {
    let mut region = Region::even(&["a"], 1);
    let (sandbox, _) = region.create_saved(true);
    region.drain("a");
    region.end_run(&sandbox, EndReason::Failed("killed".into())).unwrap();
    region.wait(TRANSIT_LIMIT);
    let stranded = region.current(&sandbox);
    assert!(stranded.is_at_rest() && stranded.deadline == UnixMillis::NEVER);
    assert!(stranded.last_failure.unwrap().1.contains("no worker could start it"));
}

#[test]
fn a_worker_is_removed_only_when_it_is_lost_or_empty() {
    let mut region = Region::even(&["a", "b"], 4);
    let running = region.create_under(Policy::default());
    let paused = region.create_under(Policy::default());
    region.pause(&paused);
    is_invalid(region.planner().remove_worker(&name("a")), "drain it first");
    region.judge_after(LEASE + MARGIN * 2);
    let rollback = region.keep(&paused, "");
    assert_eq!(
        region.rollback(&running, Some(called(rollback))),
        Err(Rejection::WorkerSilent(name("a")))
    );

    region.commit(region.planner().remove_worker(&name("a")).unwrap().unwrap());
    assert_eq!(region.ending(&running), Some(EndReason::WorkerRemoved(name("a"))));
    assert_eq!(region.resume(&paused, Contents::Everything).unwrap().worker, name("b"));
}

#[test]
fn a_second_failover_reports_the_time_of_the_save_and_not_of_the_first_failover() {
    let mut region = Region::even(&["a"], 4);
    let (sandbox, _) = region.create_saved(true);
    let saved_at = region.now();
    for _ in 0..2 {
        region.wait(EVERY / 2);
        region.restart("a", region.revision);
        let landed = region.move_on(&sandbox).unwrap();
        assert_eq!(landed.last_move.unwrap().restored_to, Some(saved_at));
        assert_eq!(landed.saves.last.unwrap().at, saved_at);
    }
}

#[test]
fn a_drain_to_a_worker_that_was_dead_already_leaves_the_sandbox_paused() {
    for (silent_after, survives) in [(LEASE, true), (LEASE * 4, false)] {
        let mut region = Region::even(&["a", "b"], 1);
        let sandbox = region.create_under(Policy::default());
        region.drain("a");
        region.move_on(&sandbox).unwrap();
        region.finish_save(&sandbox);
        let pause = region.move_on(&sandbox).unwrap().pausing().unwrap();
        region.publish(pause).unwrap();
        region.move_on(&sandbox).unwrap();

        region.age += silent_after;
        region.silence("b", true);
        region.age += MINUTE * 10;
        region.restart("b", region.revision);
        let left = region.catalog.sandbox(&sandbox.id).ok();
        let left =
            left.map(|it| (it.is_at_rest(), it.snapshot, it.last_move.clone().unwrap().cause));
        assert_eq!(left, survives.then_some((true, pause, Cause::Lost)));
    }
}

#[test]
fn an_undo_that_does_not_start_leaves_the_last_save_and_says_so() {
    let mut region = Region::even(&["a"], 4);
    let (sandbox, saved) = region.create_saved(false);
    region.set(&sandbox, Setting::Checkpoints(1)).unwrap();
    region.checkpoint(&sandbox).unwrap();
    let run = region.rollback(&sandbox, None).unwrap();
    region.end_run(&run, EndReason::NotStarted("no VMM".into())).unwrap();
    let left = region.current(&sandbox);
    assert!(left.is_at_rest() && left.snapshot == saved);
    assert_eq!(left.last_move.unwrap().restored_to, Some(UnixMillis(5000)));
}

#[test]
fn a_sandbox_that_nobody_was_given_ends_though_its_autosave_has_paused_it() {
    let mut region = Region::even(&["a"], 4);
    let sandbox = region.create_under(Policy { autosave: Some(EVERY), ..Policy::default() });
    region.restart("a", region.revision);
    let id = sandbox.id.clone();
    let reason = EndReason::NotStarted("no pager".into());
    region.commit(Command::End { id, epoch: None, reason: reason.clone(), now: region.now() });
    assert_eq!(region.ending(&sandbox), Some(reason));
}

#[test]
fn a_resume_that_is_placed_again_says_so_and_never_drops_a_newer_save() {
    let mut region = Region::even(&["a", "b"], 4);
    let (sandbox, _) = region.create_saved(false);
    region.pause(&sandbox);
    let replace = |region: &mut Region, run: &Sandbox, worker| {
        let id = run.id.clone();
        let epoch = run.epoch;
        let worker = name(worker);
        region.apply(Command::Replace { id, epoch, worker, now: region.now() }).result
    };
    let resumed = region.resume(&sandbox, Contents::Everything).unwrap();
    replace(&mut region, &resumed, "b").unwrap();
    let replaced = region.current(&sandbox);
    assert_eq!(replaced.last_move.as_ref().unwrap().restored_to, Some(region.now()));
    region.wait(EVERY);
    region.finish_save(&sandbox);
    assert_eq!(replace(&mut region, &replaced, "a"), Err(Rejection::WorkerSilent(name("b"))));
}

#[test]
fn a_booted_run_keeps_its_kind_when_its_worker_is_upgraded_under_it() {
    let mut region = Region::even(&["a"], 4);
    let sandbox = region.create_under(Policy::default());
    region.pause(&sandbox);
    region.resume(&sandbox, Contents::DiskOnly).unwrap();
    region.register(offer("a", 8, 8192, Accelerator::Kvm));
    let pause = region.pause(&sandbox);
    assert_eq!(region.catalog.snapshot(pause).unwrap().compat.accelerator, Accelerator::Tcg);
}

#[test]
fn a_sandbox_that_pauses_at_its_timeout_is_saved_each_minute_unless_it_says_otherwise() {
    const MINUTE: Duration = Duration::from_secs(60);
    let pauses = Setting::OnTimeout(OnTimeout::Pause(Contents::Everything));
    let saves = |every| Setting::Autosave { every, failover: false };
    let mut region = Region::even(&["a"], 8);
    let every = |region: &Region, it: &Sandbox| region.current(it).spec.policy.autosave;

    let older = region.create_under(Policy::default().with(&[pauses]));
    assert_eq!(every(&region, &older), None, "level 1 has no such default");
    region.commit(Command::RaiseLevel { level: 2 });
    region.wait(Duration::ZERO);
    region.finish_save(&older);
    assert_eq!(every(&region, &older), Some(MINUTE));

    let kept = region.create_under(Policy::default().with(&[pauses]));
    assert_eq!(kept.saves.due, Some(region.now() + MINUTE));
    region.set(&kept, Setting::OnTimeout(OnTimeout::Kill)).unwrap();
    assert_eq!((every(&region, &kept), region.current(&kept).saves), (None, Saves::default()));

    for chosen in [None, Some(EVERY)] {
        let own = region.create_under(Policy::default().with(&[saves(chosen)]));
        region.set(&own, pauses).unwrap();
        let child = region.child_of(&own);
        region.set(&own, Setting::OnTimeout(OnTimeout::Kill)).unwrap();
        assert_eq!([every(&region, &own), every(&region, &child)], [chosen; 2]);
    }
}

#[test]
fn from_level_2_a_borrower_that_has_a_save_runs_on_when_its_lender_gives_up() {
    for (level, runs_on) in [(1, false), (2, true)] {
        let mut region = Region::even(&["a", "b"], 4);
        region.commit(Command::RaiseLevel { level });
        let (parent, _) = region.create_saved(false);
        let children = region.fork(&parent, 2, Placement::OtherHost).unwrap();
        region.wait(EVERY);
        region.set(&children[0], Setting::Checkpoints(1)).unwrap();
        region.checkpoint(&children[0]).unwrap();
        let saved = region.finish_save(&children[0]);
        region.abandon(children[0].snapshot);
        let child = region.current(&children[0]);
        assert_eq!(
            (child.snapshot, child.epoch, child.checkpoints.len()),
            (saved, Epoch::FIRST, 0)
        );
        assert_eq!((child.state == State::Running, child.last_move.is_none()), (runs_on, runs_on));
        assert!(region.ending(&children[1]).is_some());
        crate::invariants::check(&region.catalog);
    }
}
