//! Drives the state machines by hand, one event at a time.

#![allow(clippy::unwrap_used)]

use std::fmt;
use std::time::Duration;

use forkyard_catalog::{
    Catalog, EndReason, Leases, Located, NewSandbox, Planner, Rejection, RunOrigin, Save, State,
};
use forkyard_catalog_testkit::samples::{base_commands, called, name, offer};
use forkyard_gateway_core::Visibility::{AnyClient, OwnerOnly};
use forkyard_gateway_core::*;
use forkyard_model::*;

const RETRY: Action<Error> = Action::Wait(Duration::from_millis(100));
const MOMENT: Duration = Duration::from_millis(1);

#[derive(Debug, PartialEq, Eq)]
enum Error {
    NoQuorum,
    Rejected(Rejection),
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{self:?}")
    }
}

impl CallError for Error {
    fn rejection(&self) -> Option<&Rejection> {
        if let Self::Rejected(rejection) = self { Some(rejection) } else { None }
    }

    fn is_unavailable(&self) -> bool {
        *self == Self::NoQuorum
    }
}

fn id() -> SandboxId {
    "s1".parse().unwrap()
}

/// The first run of a new sandbox, on worker `a`.
fn run() -> Located {
    let mut catalog = Catalog::default();
    let offer = offer("a", 1, 512, Accelerator::Tcg);
    let now = UnixMillis(0);
    let register =
        forkyard_catalog::Command::Register { offer, replaces: None, sent: Revision(0), now };
    for (command, revision) in [register].into_iter().chain(base_commands(name("a"))).zip(1..) {
        catalog.apply(Revision(revision), command).result.unwrap();
    }
    let leases = Leases::default();
    let planner = Planner {
        catalog: &catalog,
        leases: &leases,
        term_age: Duration::ZERO,
        now,
        promises: None,
    };
    let new = NewSandbox::new(id(), TeamName::default(), TokenDigest::of(b"token"));
    let spec = Default::default();
    let plan = planner.create(
        &new,
        &called("base"),
        &spec,
        Size::default(),
        None,
        START_WITHIN,
        Placement::Auto,
    );
    catalog.apply(Revision(9), plan.unwrap().unwrap()).result.unwrap();
    catalog.located(&id()).unwrap()
}

fn run_with(change: impl FnOnce(&mut Located)) -> Located {
    let mut run = run();
    change(&mut run);
    run
}

fn next_run() -> Located {
    run_with(|run| run.sandbox.epoch = Epoch(2))
}

fn paused() -> Located {
    run_with(|run| run.sandbox.state = State::Paused { since: UnixMillis(0) })
}

fn ended(reason: EndReason) -> Error {
    Error::Rejected(Rejection::Ended { id: id(), reason })
}

fn end(reason: &str) -> Action<Error> {
    Action::EndSandbox(EndReason::NotStarted(reason.into()))
}

fn gives_up(reason: &str) -> Action<Error> {
    Action::ReportFailure(reason.into())
}

fn not_started(reason: &str) -> Action<Error> {
    Action::Answer(Err(StartError::NotStarted { id: id(), reason: reason.into() }))
}

fn unreachable(cause: &str) -> Action<Error> {
    Action::Answer(Err(StartError::Unreachable {
        id: id(),
        worker: name("a"),
        cause: cause.into(),
    }))
}

const LOST: &str = "its worker, a, cannot be reached (down)";

fn places_again() -> Action<Error> {
    Action::PlaceAgain { placement: Placement::Spread, cause: LOST.into() }
}

/// A start that has asked its worker, and the time.
struct Driver {
    start: Start,
    now: Duration,
}

impl Driver {
    fn new(mut start: Start) -> Self {
        assert_eq!(start.begin::<Error>(), Action::AskWorker);
        Self { start, now: Duration::ZERO }
    }

    fn owner(visibility: Visibility) -> Self {
        Self::new(Start::own(Duration::ZERO, run(), Placement::Spread, visibility))
    }

    fn joiner() -> Self {
        Self::new(Start::join(Duration::ZERO, run()))
    }

    fn send(&mut self, event: Event<Error>) -> Action<Error> {
        self.start.handle(self.now, event)
    }

    fn worker(&mut self, answer: WorkerAnswer) -> Action<Error> {
        self.send(Event::Worker(answer))
    }

    fn no_answer(&mut self, refused: bool) -> Action<Error> {
        self.worker(WorkerAnswer::NoAnswer { cause: "down".into(), refused })
    }

    fn control(&mut self, answer: Result<Located, Error>) -> Action<Error> {
        self.send(Event::Located(answer.map(Box::new)))
    }

    fn marked(&mut self, answer: Result<bool, Error>) -> Action<Error> {
        self.send(Event::Marked(answer))
    }

    fn done(&mut self) -> Action<Error> {
        self.send(Event::Done)
    }
}

#[test]
fn a_run_that_is_ready_costs_one_call() {
    for mut driver in [Driver::owner(OwnerOnly), Driver::owner(AnyClient), Driver::joiner()] {
        assert_eq!(driver.worker(WorkerAnswer::Ready), Action::Answer(Ok(())));
    }
}

#[test]
fn a_secret_run_is_placed_again_three_times_and_then_ended() {
    let mut driver = Driver::owner(OwnerOnly);
    for _ in 0..3 {
        assert_eq!(driver.no_answer(false), places_again());
        assert_eq!(driver.start.deadline(), None);
        assert_eq!(driver.control(Ok(next_run())), Action::AskWorker);
        assert_eq!(driver.start.run().sandbox.epoch, Epoch(2));
    }
    let reason = format!("{LOST}, nor could those before it; check the workers");
    assert_eq!(driver.no_answer(false), gives_up(&reason));
    assert_eq!(driver.done(), end(&reason));
    assert_eq!(driver.send(Event::Ended(Ok(()))), not_started(&reason));
}

#[test]
fn a_secret_sandbox_is_discarded_later_if_there_is_no_quorum() {
    let mut driver = Driver::owner(OwnerOnly);
    assert_eq!(driver.no_answer(true), places_again());
    let reason = format!("{LOST}, and no other can take it: NoQuorum");
    assert_eq!(driver.control(Err(Error::NoQuorum)), gives_up(&reason));
    assert_eq!(driver.done(), end(&reason));
    let discard = Discard::new(vec![id()], reason.clone());
    assert_eq!(driver.send(Event::Ended(Err(Error::NoQuorum))), Action::DiscardLater(discard));
    assert_eq!(driver.done(), not_started(&reason));
}

#[test]
fn the_catalog_explains_a_run_that_its_worker_does_not_have() {
    let after_gone = |mut driver: Driver, answer| {
        assert_eq!(driver.worker(WorkerAnswer::Gone), Action::ReadSandbox);
        driver.control(answer)
    };
    let secret = |answer| after_gone(Driver::owner(OwnerOnly), answer);
    let known = |answer| after_gone(Driver::owner(AnyClient), answer);
    let joined = |answer| after_gone(Driver::joiner(), answer);
    let control = |error| Action::Answer(Err(StartError::Control(error)));

    assert_eq!(secret(Ok(run())), gives_up("a dropped it; check that worker's log"));
    assert_eq!(secret(Err(Error::NoQuorum)), gives_up("NoQuorum"));
    assert_eq!(known(Ok(run_with(|run| run.worker_silent = true))), RETRY);
    assert_eq!(known(Err(Error::NoQuorum)), control(Error::NoQuorum));
    let timed_out = || ended(EndReason::TimedOut);
    assert_eq!(known(Err(timed_out())), gives_up("its timeout passed first; give it a longer one"));
    assert_eq!(joined(Err(timed_out())), control(timed_out()));
    let superseded = "it was paused or given a newer run first; connect to it again";
    assert_eq!(known(Ok(next_run())), gives_up(superseded));
    let mut taken_back = paused();
    taken_back.sandbox.last_failure = Some((taken_back.sandbox.snapshot, "no VMM".into()));
    assert_eq!(known(Ok(taken_back)), gives_up("no VMM"));
    assert_eq!(joined(Ok(next_run())), Action::AskWorker);
    assert_eq!(joined(Ok(paused())), Action::Answer(Ok(())));
}

#[test]
fn a_known_run_whose_pause_is_called_off_is_not_ended() {
    let reason = "it was paused or given a newer run first; connect to it again";
    let mut driver = Driver::owner(AnyClient);
    assert_eq!(driver.no_answer(false), Action::ReadSandbox);
    assert_eq!(driver.control(Ok(paused())), gives_up(reason));
    assert_eq!(driver.done(), Action::ReadSandbox);
    assert_eq!(driver.control(Ok(run())), Action::CacheLocation(run().into()));
    assert_eq!(driver.done(), not_started(reason));
}

#[test]
fn a_known_run_is_placed_again_only_when_its_worker_is_lost() {
    assert_eq!(Driver::owner(AnyClient).no_answer(true), places_again());

    let mut driver = Driver::owner(AnyClient);
    assert_eq!(driver.no_answer(false), Action::ReadSandbox);
    assert_eq!(driver.control(Ok(run())), RETRY);
    assert_eq!(driver.done(), Action::AskWorker);
    assert_eq!(driver.no_answer(true), Action::ReadSandbox, "a later refusal may be a restart");
    assert_eq!(driver.control(Ok(run_with(|run| run.worker_silent = true))), places_again());
}

#[test]
fn a_known_run_is_left_alone_if_its_state_is_only_on_the_lost_worker() {
    let run = run_with(|run| run.durable = false);
    let mut driver = Driver::new(Start::own(Duration::ZERO, run, Placement::Auto, AnyClient));
    assert_eq!(driver.no_answer(true), Action::MarkUnconfirmed);
    assert_eq!(driver.marked(Ok(true)), unreachable("down"));
}

#[test]
fn a_known_run_that_no_other_worker_can_take_is_not_ended() {
    let full = Error::Rejected(Rejection::NoCapacity("add a worker".into()));
    for error in [full, Error::NoQuorum] {
        let mut driver = Driver::owner(AnyClient);
        let cause = format!("down, and no other can take it: {error}");
        assert_eq!(driver.no_answer(true), places_again());
        assert_eq!(driver.control(Err(error)), Action::MarkUnconfirmed);
        assert_eq!(driver.marked(Ok(true)), unreachable(&cause));
    }
}

#[test]
fn a_worker_that_only_this_gateway_cannot_reach_is_waited_for_and_then_left_alone() {
    let mut driver = Driver::owner(AnyClient);
    for seconds in [5, 35] {
        driver.now = Duration::from_secs(seconds);
        driver.no_answer(false);
        assert_eq!(driver.control(Ok(run())), RETRY);
        driver.done();
    }
    driver.now += MOMENT;
    driver.no_answer(false);
    assert_eq!(driver.control(Ok(run())), Action::MarkUnconfirmed);
    assert_eq!(driver.marked(Ok(true)), unreachable("down"));
}

#[test]
fn a_known_run_that_fails_is_left_for_its_worker_to_end() {
    let mut driver = Driver::owner(AnyClient);
    assert_eq!(driver.worker(WorkerAnswer::Failed("no VMM".into())), gives_up("no VMM"));
    assert_eq!(driver.done(), Action::MarkUnconfirmed);
    assert_eq!(driver.marked(Ok(true)), Action::ReadSandbox);
    assert_eq!(driver.control(Ok(paused())), Action::CacheLocation(paused().into()));
    assert_eq!(driver.done(), not_started("no VMM"));
}

#[test]
fn at_level_1_a_run_that_no_other_worker_can_take_is_taken_back() {
    let full = Error::Rejected(Rejection::NoCapacity("add a worker".into()));
    let reason = format!("{LOST}, and no other can take it: {full}");
    let mut driver = Driver::owner(AnyClient);
    driver.no_answer(true);
    assert_eq!(driver.control(Err(full)), Action::MarkUnconfirmed);
    assert_eq!(driver.marked(Ok(false)), gives_up(&reason));
    assert_eq!(driver.done(), Action::ReadSandbox);
    assert_eq!(driver.control(Ok(run())), Action::EndRun(EndReason::NotStarted(reason.clone())));
    assert_eq!(driver.send(Event::Ended(Ok(()))), Action::ReadSandbox);
    assert_eq!(driver.control(Ok(paused())), Action::CacheLocation(paused().into()));
    assert_eq!(driver.done(), not_started(&reason));
}

#[test]
fn at_level_1_a_run_that_is_given_up_is_taken_back_unless_it_has_changed() {
    let ends = Action::EndRun(EndReason::NotStarted("no VMM".into()));
    let pausing = run_with(|run| {
        run.sandbox.state = State::Pausing { snapshot: SnapshotId([1; 16]), since: UnixMillis(0) };
    });
    let read = || Action::ReadSandbox;
    for (current, action) in [(run(), ends), (pausing, read()), (next_run(), read())] {
        let mut driver = Driver::owner(AnyClient);
        driver.worker(WorkerAnswer::Failed("no VMM".into()));
        driver.done();
        assert_eq!(driver.marked(Ok(false)), read());
        assert_eq!(driver.control(Ok(current)), action);
    }
}

#[test]
fn at_level_1_a_run_whose_state_is_only_on_its_worker_is_still_left_alone() {
    let run = run_with(|run| run.durable = false);
    let mut driver = Driver::new(Start::own(Duration::ZERO, run, Placement::Auto, AnyClient));
    driver.no_answer(true);
    assert_eq!(driver.marked(Ok(false)), unreachable("down"));
}

#[test]
fn a_run_is_marked_later_if_there_is_no_quorum() {
    let mut driver = Driver::owner(AnyClient);
    driver.no_answer(true);
    assert_eq!(driver.control(Err(Error::NoQuorum)), Action::MarkUnconfirmed);
    assert_eq!(driver.marked(Err(Error::NoQuorum)), Action::MarkLater);
    assert_eq!(driver.done(), unreachable("down, and no other can take it: NoQuorum"));
}

#[test]
fn a_request_that_sees_a_marked_run_ready_confirms_it_before_answering() {
    let join = |unconfirmed| {
        let mut run = run();
        run.sandbox.run_origin = Some(RunOrigin {
            ordered: run.revision,
            contents: Contents::Everything,
            fallback: Save { snapshot: run.sandbox.snapshot, at: UnixMillis(0) },
            since: UnixMillis(0),
            moved: false,
            doubted: false,
            unconfirmed,
        });
        Driver::new(Start::join(Duration::ZERO, run))
    };
    assert_eq!(join(false).worker(WorkerAnswer::Ready), Action::Answer(Ok(())));
    assert_eq!(join(true).no_answer(true), RETRY);
    let mut driver = join(true);
    assert_eq!(driver.worker(WorkerAnswer::Ready), Action::ConfirmRun);
    assert_eq!(driver.done(), Action::Answer(Ok(())));
}

#[test]
fn the_cache_learns_of_a_sandbox_that_ended_while_its_start_failed() {
    let mut driver = Driver::owner(AnyClient);
    driver.worker(WorkerAnswer::Failed("no VMM".into()));
    driver.done();
    assert_eq!(driver.marked(Ok(true)), Action::ReadSandbox);
    assert_eq!(
        driver.control(Err(ended(EndReason::TimedOut))),
        Action::CacheEnd(EndReason::TimedOut)
    );
    assert_eq!(driver.done(), not_started("no VMM"));
}

#[test]
fn at_the_deadline_an_owner_cleans_up_and_a_joiner_only_answers() {
    let reason = "it was not ready after 300 seconds; check its worker's log and the object store";
    let mut owner = Driver::owner(OwnerOnly);
    assert_eq!(owner.start.deadline(), Some(START_WITHIN));
    assert_eq!(owner.send(Event::DeadlinePassed), gives_up(reason));
    assert_eq!(owner.done(), end(reason));
    assert_eq!(owner.start.deadline(), None);
    assert_eq!(Driver::joiner().send(Event::DeadlinePassed), not_started(reason));
}

#[test]
fn a_joiner_gives_the_owner_of_each_run_two_seconds_to_act() {
    let mut driver = Driver::joiner();
    let mut round = |millis, current| {
        driver.now = Duration::from_millis(millis);
        assert_eq!(driver.no_answer(true), RETRY);
        assert_eq!(driver.done(), Action::ReadSandbox);
        driver.control(Ok(current))
    };
    assert_eq!(round(0, run()), Action::AskWorker);
    assert_eq!(round(3000, next_run()), Action::AskWorker);
    assert_eq!(round(4000, next_run()), Action::AskWorker);
    assert_eq!(round(6000, next_run()), Action::AskWorker);
    assert_eq!(round(6001, next_run()), unreachable("down"));
}

#[test]
fn a_joiner_of_a_paused_sandbox_asks_nobody() {
    assert_eq!(Start::join(Duration::ZERO, paused()).begin::<Error>(), Action::Answer(Ok(())));
}

#[test]
fn a_discard_retries_without_a_quorum_and_stops_if_nothing_was_made() {
    let ids = ["s1", "s2", "s3", "s4"].map(|id| id.parse::<SandboxId>().unwrap());
    let mut discard = Discard::new(ids.to_vec(), "lost".into());
    let unknown = Error::Rejected(Rejection::UnknownSandbox(ids[2].clone()));
    let answers = [Err(Error::NoQuorum), Ok(()), Err(ended(EndReason::TimedOut)), Err(unknown)];
    for (index, answer) in [0, 0, 1, 2].into_iter().zip(answers) {
        let reason = EndReason::NotStarted("lost".into());
        assert_eq!(discard.next_end(), Some((ids[index].clone(), reason)));
        discard.handle(answer);
    }
    assert_eq!(discard.next_end(), None);
}
