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

    fn order(&mut self, Request { room, children }: &Request) -> Result<(), Rejection> {
        let snapshot = self.region.snapshot_id();
        let planner = self.region.planner();
        let source = Source::Named(called("base"));
        let command = planner.fork(&source, snapshot, children, MINUTE, room.placement)?.unwrap();
        self.queue.admit(planner, room, &command)?;
        self.region.commit(command);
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
    assert_eq!(leader.serve(), [ticket]);

    leader.region.commit(Command::Drain { worker: name("a"), draining: true, now: UnixMillis(0) });
    let on_a = leader.request("one", 1, Placement::SameHost);
    assert_eq!(leader.join(on_a), Err(NotQueued::NeverFits));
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
    let mut leader = Leader::of(&["a"], 8);
    let room_bytes = 3 * expected_bytes(Resources::default().plus(SHAPE));
    let totals = WorkerMemory { budget_bytes: 1 << 30, ..WorkerMemory::default() };
    let report = MemoryReport { totals, room_bytes, ..MemoryReport::default() };
    leader.region.renew("a", &[]);
    leader.region.leases.record_memory(&name("a"), Some(report), UnixMillis(0));
    let [first, second, third] = [2, 2, 1].map(|width| {
        let Request { room, children } = leader.request("one", width, Placement::Auto);
        let source = Source::Named(called("base"));
        let plan = leader.region.planner().fork(&source, BASE, &children, MINUTE, room.placement);
        (room, plan.unwrap().unwrap())
    });
    let mut proposed = ProposedRuns::default();
    proposed.add(leader.region.planner(), &first.0, &first.1).unwrap();
    let overtaken = proposed.add(leader.region.planner(), &second.0, &second.1);
    assert_eq!(overtaken, Err(Rejection::Overtaken(name("a"))));
    leader.region.commit(first.1);
    assert_eq!(proposed.add(leader.region.planner(), &third.0, &third.1), Ok(()));
}
