//! The order in which waiting requests get room.

use std::collections::BTreeMap;
use std::time::Duration;

use forkyard_catalog::*;
use forkyard_model::*;

use crate::region::*;

const PATIENCE: Duration = Duration::from_secs(12);

/// A region with its leader's queue. Every request is a fork of `base`, of any width.
struct Leader {
    region: Region,
    queue: Queue,
    waiting: BTreeMap<Ticket, Request>,
    running: Vec<Sandbox>,
}

#[derive(Clone)]
struct Request {
    room: RoomRequest,
    children: Vec<NewSandbox>,
}

impl Leader {
    fn of(workers: &[&str], room: u64) -> Self {
        let region = Region::even(workers, room);
        Self { region, queue: Queue::default(), waiting: BTreeMap::new(), running: Vec::new() }
    }

    fn request(&mut self, team: &str, width: usize, placement: Placement) -> Request {
        self.region.act_as(team, Quotas::default());
        let children: Vec<_> = (0..width).map(|_| self.region.new_sandbox()).collect();
        let team = self.region.team.clone();
        let purpose =
            Purpose::Fork { team, source: Source::Named(called("base")), children: width };
        Request {
            room: RoomRequest { sandbox: children[0].id.clone(), placement, purpose },
            children,
        }
    }

    fn plan(&mut self, Request { room, children }: &Request) -> Result<Command, Rejection> {
        let snapshot = self.region.snapshot_id();
        let source = Source::Named(called("base"));
        let fork = |it: Planner| it.fork(&source, snapshot, children, MINUTE, room.placement);
        self.queue.plan(self.region.planner(), room, fork).map(Option::unwrap)
    }

    fn order(&mut self, request @ Request { room, children }: &Request) -> Result<(), Rejection> {
        let command = self.plan(request)?;
        self.region.commit(command);
        self.queue.charge(&self.region.catalog, room, self.region.age);
        let made = children.iter().map(|child| self.region.catalog.sandbox(&child.id).unwrap());
        self.running.extend(made.cloned());
        Ok(())
    }

    fn join(&mut self, request: Request) -> Result<Ticket, NotQueued> {
        let planner = self.region.planner();
        let ticket = self.queue.join(planner, request.room.clone(), Duration::ZERO, PATIENCE)?;
        self.waiting.insert(ticket, request);
        Ok(ticket)
    }

    /// Makes a request, and returns its ticket if it has to wait.
    fn ask_with(&mut self, team: &str, width: usize, placement: Placement) -> Option<Ticket> {
        self.region.wait(Duration::from_millis(1));
        let request = self.request(team, width, placement);
        assert!(self.order(&request).err()?.is_for_lack_of_room());
        Some(self.join(request).unwrap())
    }

    fn ask(&mut self, team: &str, width: usize) -> Option<Ticket> {
        self.ask_with(team, width, Placement::Auto)
    }

    fn kill(&mut self, count: usize) {
        self.running.drain(..count).for_each(|sandbox| self.region.kill(&sandbox));
    }

    fn call_next(&mut self) -> Option<Ticket> {
        self.queue.call_next(self.region.planner())
    }

    /// Serves every request whose turn comes, and returns their tickets in order.
    fn serve(&mut self) -> Vec<Ticket> {
        let serve_one = || {
            let ticket = self.call_next()?;
            let request = self.waiting.remove(&ticket).unwrap();
            self.order(&request).unwrap();
            self.queue.end_turn(&request.room.sandbox).unwrap();
            Some(ticket)
        };
        std::iter::from_fn(serve_one).collect()
    }

    /// Puts a sandbox of worker `a` in transit, and leaves that worker silent.
    fn fail_over(&mut self, template: &str) -> Sandbox {
        let policy = Policy { autosave: Some(MINUTE), failover: true, ..Policy::default() };
        let spec = Spec { policy, ..Spec::default() };
        let sandbox = self.region.create_from(template, spec, Placement::SameHost).unwrap();
        self.region.silence("a", true);
        self.region.end_run(&sandbox, EndReason::Failed("panic".into())).unwrap();
        assert!(self.region.current(&sandbox).transit.is_some());
        sandbox
    }

    fn plan_move(&mut self, sandbox: &Sandbox) -> Result<Command, Rejection> {
        self.queue.plan_move(self.region.planner(), &sandbox.id, BASE).map(Option::unwrap)
    }

    /// Fills one worker of four places, and has a fork of three wait until it blocks.
    fn with_a_blocking_fork() -> (Self, Ticket) {
        let mut leader = Self::of(&["a"], 4);
        leader.ask("small", 4);
        let wide = leader.ask("wide", 3).unwrap();
        for _ in 0..3 {
            leader.kill(1);
            assert_eq!(leader.serve(), []);
            assert_eq!(leader.ask("small", 1), None, "a request that has room does not wait yet");
        }
        (leader, wide)
    }
}

#[test]
fn teams_take_turns_by_memory_and_a_teams_own_requests_by_age() {
    let mut leader = Leader::of(&["a"], 8);
    leader.ask("one", 8);
    let [a1, a2] = [2, 2].map(|width| leader.ask("one", width).unwrap());
    let [b1, b2, b3, b4] = [1; 4].map(|width| leader.ask("two", width).unwrap());
    assert_eq!(leader.serve(), []);
    assert_eq!(leader.queue.wanted(), Resources { vcpus: 8, memory_mib: 8 * 512 });
    leader.kill(8);
    assert_eq!(leader.serve(), [a1, b1, b2, a2, b3, b4]);
    assert!(leader.queue.is_empty());
}

#[test]
fn a_new_request_cannot_take_the_room_that_another_has_waited_for() {
    let mut leader = Leader::of(&["a"], 1);
    leader.ask("one", 1);
    let first = leader.ask("one", 1).unwrap();
    leader.kill(1);
    assert!(leader.ask("two", 1).is_some());
    assert_eq!(leader.serve(), [first]);
}

#[test]
fn a_request_that_waits_for_one_worker_delays_none_that_goes_to_another() {
    let mut leader = Leader::of(&["a", "b"], 3);
    leader.ask_with("one", 3, Placement::SameHost);
    assert!(leader.ask_with("one", 1, Placement::SameHost).is_some());
    assert_eq!([1; 3].map(|width| leader.ask("two", width)), [None; 3]);
}

#[test]
fn room_gathers_for_a_wide_fork_once_it_has_been_passed_by_its_own_size() {
    let (mut leader, wide) = Leader::with_a_blocking_fork();
    leader.kill(2);
    let small = leader.ask("small", 1).unwrap();
    assert_eq!(leader.serve(), []);
    leader.kill(2);
    assert_eq!(leader.serve(), [wide, small]);
}

#[test]
fn a_block_that_comes_to_nothing_ends_and_its_team_cannot_renew_it_at_once() {
    let (mut leader, wide) = Leader::with_a_blocking_fork();
    leader.kill(1);
    let small = leader.ask("small", 1).unwrap();
    leader.region.wait(PATIENCE / 2);
    assert_eq!(leader.serve(), [small]);
    leader.queue.leave(wide).unwrap();
    leader.ask("wide", 3).unwrap();
    for _ in 0..10 {
        leader.kill(1);
        assert_eq!(leader.ask("small", 1), None);
    }
}

#[test]
fn a_request_that_is_called_and_never_comes_delays_the_next_only_briefly() {
    let mut leader = Leader::of(&["a"], 1);
    leader.ask("one", 1);
    let [stalled, next] = [1; 2].map(|width| leader.ask("one", width).unwrap());
    leader.kill(1);
    assert_eq!([leader.call_next(), leader.call_next()], [Some(stalled), None]);
    leader.region.wait(Duration::from_millis(250));
    assert_eq!(leader.serve(), [next]);
    assert_eq!(leader.queue.expire_turns(leader.region.age + PATIENCE).len(), 1);
    assert!(leader.queue.is_empty());
}

#[test]
fn a_request_waits_for_a_worker_under_pressure_but_not_for_room_that_cannot_come() {
    let mut leader = Leader::of(&["a", "b"], 2);
    let too_wide = leader.request("one", 5, Placement::Auto);
    assert_eq!(leader.join(too_wide), Err(NotQueued::NeverFits));
    let Region { leases, catalog, age, .. } = &mut leader.region;
    leases.grant(catalog, &name("a"), FIRST, None, Some("short of memory".into()), *age).unwrap();
    let request = leader.request("one", 3, Placement::Auto);
    assert!(leader.order(&request).unwrap_err().is_for_lack_of_room());
    let ticket = leader.join(request).unwrap();
    assert_eq!(leader.serve(), []);
    leader.region.renew("a", &[]);
    assert_eq!(leader.serve(), [], "a worker that registers again still refuses");
    let Region { leases, catalog, age, .. } = &mut leader.region;
    leases.grant(catalog, &name("a"), FIRST, None, None, *age).unwrap();
    assert_eq!(leader.serve(), [ticket]);
}

#[test]
fn a_request_waits_in_a_region_whose_workers_are_silent_draining_or_gone() {
    let mut leader = Leader::of(&["a", "b"], 2);
    let now = UnixMillis(0);
    leader.region.silence("a", true);
    leader.region.commit(Command::Drain { worker: name("b"), draining: true, now });
    let first = leader.ask("one", 1).unwrap();
    leader.region.age += MINUTE;
    for worker in ["a", "b"] {
        let removal = leader.region.planner().remove_worker(&name(worker));
        leader.region.commit(removal.unwrap().unwrap());
    }
    let second = leader.ask("one", 5).unwrap();
    assert_eq!(leader.queue.wanted().vcpus, 6);
    leader.region.register(offer("c", 6, 6 * 512, Accelerator::Tcg));
    leader.region.renew("c", &[]);
    assert_eq!(leader.serve(), [first, second]);
}

#[test]
fn a_resume_is_called_without_room_once_its_sandbox_has_ended() {
    let mut leader = Leader::of(&["a"], 1);
    let paused = leader.region.create(Placement::Auto).unwrap();
    leader.region.pause(&paused);
    leader.ask("one", 1);
    let purpose = Purpose::Resume { contents: Contents::Everything, size: Size::default() };
    let room = RoomRequest { sandbox: paused.id.clone(), placement: Placement::Auto, purpose };
    let resume = Request { room, children: Vec::new() };
    let ticket = leader.join(resume.clone()).unwrap();
    assert_eq!(leader.call_next(), None);
    leader.region.kill(&paused);
    assert_eq!(leader.call_next(), Some(ticket));
    assert_eq!(leader.join(resume), Err(NotQueued::NeedsNoRoom));
}

#[test]
fn a_team_has_half_of_the_places_that_the_others_leave() {
    let mut leader = Leader::of(&["a"], 1);
    let places = ["one", "two", "three"].map(|team| {
        let request = leader.request(team, 1, Placement::Auto);
        let places = std::iter::from_fn(|| leader.join(request.clone()).ok()).count();
        assert_eq!(leader.join(request), Err(NotQueued::QueueFull));
        places
    });
    assert_eq!(places, [1024, 512, 256]);
}

#[test]
fn plans_that_are_made_together_do_not_take_the_same_memory() {
    let mut leader = Leader::of(&["a", "b"], 8);
    for (worker, runs) in [("a", 3), ("b", 2)] {
        let room_bytes = runs * expected_bytes(Resources::default().plus(SHAPE));
        let totals = WorkerMemory { budget_bytes: 1 << 30, ..WorkerMemory::default() };
        let report = MemoryReport { totals, room_bytes, ..MemoryReport::default() };
        leader.region.renew(worker, &[]);
        leader.region.leases.record_memory(&name(worker), Some(report), UnixMillis(0));
    }
    let [first, second, third, last] =
        [2, 2, 2, 1].map(|it| leader.request("one", it, Placement::Auto));
    let commands = [&first, &second].map(|request| leader.plan(request).unwrap());
    assert!(leader.plan(&third).unwrap_err().is_for_lack_of_room());
    commands.into_iter().for_each(|command| leader.region.commit(command));
    assert_eq!(["a", "b"].map(|it| leader.region.catalog.reserved_on(&name(it)).vcpus), [2, 2]);
    assert_eq!(leader.order(&last), Ok(()), "runs that have been applied count once");
}

#[test]
fn a_block_delays_no_request_that_has_room_on_another_worker() {
    let mut leader = Leader::of(&["a", "b"], 4);
    leader.ask_with("small", 4, Placement::SameHost);
    leader.ask_with("small", 3, Placement::OtherHost);
    let wide = leader.ask_with("wide", 4, Placement::SameHost).unwrap();
    leader.kill(4);
    assert_eq!(leader.ask_with("small", 3, Placement::SameHost), None);
    leader.running.rotate_left(3);
    leader.kill(1);
    assert_eq!(leader.ask_with("small", 1, Placement::SameHost), None);
    leader.kill(2);

    assert_eq!(leader.ask("small", 1), None, "a is emptier, but blocked");
    assert_eq!(leader.running.last().unwrap().worker, name("b"));
    let small = leader.ask("small", 1).unwrap();
    leader.kill(1);
    assert_eq!(leader.serve(), [small]);
    assert_eq!(leader.running.last().unwrap().worker, name("b"));
    leader.kill(3);
    assert_eq!(leader.serve(), [wide]);
}

#[test]
fn a_plan_that_is_not_committed_costs_its_team_no_turn() {
    let mut leader = Leader::of(&["a"], 4);
    leader.ask("one", 4);
    let [first, second] = ["one", "two"].map(|team| leader.ask(team, 2).unwrap());
    leader.kill(4);
    let refused = leader.request("one", 1, Placement::Auto);
    leader.plan(&refused).unwrap();
    leader.queue.forget_plan(&refused.room.sandbox);
    assert_eq!(leader.serve(), [first, second]);
}

#[test]
fn a_sandbox_in_transit_comes_before_every_request_and_takes_only_its_own_room() {
    let mut leader = Leader::of(&["a", "b"], 3);
    leader.ask_with("one", 3, Placement::OtherHost);
    let moving = leader.fail_over("base");
    let waiting = leader.ask("one", 1).unwrap();
    leader.kill(1);
    assert_eq!(leader.serve(), []);
    let landing = leader.plan_move(&moving).unwrap();
    assert_eq!(leader.serve(), []);
    leader.kill(1);
    assert_eq!(leader.serve(), [waiting]);
    assert!(leader.ask("two", 1).is_some());
    leader.region.commit(landing);
    assert_eq!(leader.region.current(&moving).worker, name("b"));
}

#[test]
fn a_sandbox_in_transit_that_no_worker_could_take_delays_nothing() {
    let mut leader = Leader::of(&["a"], 1);
    let moving = leader.fail_over("base");
    leader.region.register(offer("b", 1, 512, Accelerator::Kvm));
    let template = leader.region.snapshot_id();
    leader.region.build("b", template);
    assert!(leader.plan_move(&moving).is_err());
    assert_eq!(leader.ask("one", 1), None);
}

#[test]
fn room_gathers_on_one_worker_for_a_large_sandbox_in_transit() {
    let mut leader = Leader::of(&["a", "b", "c"], 2);
    leader.ask_with("one", 4, Placement::OtherHost);
    let (worker, snapshot) = (name("a"), leader.region.snapshot_id());
    leader.region.commit(Command::HoldSnapshot { worker: name("a"), incarnation: FIRST, snapshot });
    leader.region.commit(Command::AddTemplate {
        name: "large".parse().unwrap(),
        worker,
        incarnation: FIRST,
        snapshot,
        shape: Shape { memory_mib: 1024, ..SHAPE },
        layers: Vec::new(),
        edition: None,
    });
    let moving = leader.fail_over("large");
    let [first, _] = [1; 2].map(|width| leader.ask("one", width).unwrap());
    leader.kill(1);
    assert_eq!(leader.serve(), []);
    leader.running.swap(0, 1);
    leader.kill(1);
    assert_eq!(leader.serve(), [first], "the other worker is not kept");
    leader.kill(1);
    assert_eq!(leader.serve(), []);
    assert!(leader.plan_move(&moving).is_ok());
}
