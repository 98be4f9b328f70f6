//! Placement by the memory that workers report, and moves off a worker that stays short.

use std::time::Duration;

use forkyard_catalog::*;
use forkyard_model::Placement::*;
use forkyard_model::*;

use crate::region::*;

const MIB: u64 = 1 << 20;

/// What a new sandbox of 512 MiB and one vCPU is expected to take.
const EXPECTED_MIB: u64 = 64;

impl Region {
    /// Has a worker with a budget of 4 GiB report on the runs that it has now. Each sandbox that it
    /// names uses 400 MiB.
    fn report_memory(&mut self, worker: &str, room_mib: u64, free_mib: u64, to_move: &[&Sandbox]) {
        let report = MemoryReport {
            totals: WorkerMemory { budget_bytes: 4096 * MIB, ..WorkerMemory::default() },
            room_bytes: room_mib * MIB,
            free_bytes: free_mib * MIB,
            counted: self.catalog.reserved_on(&name(worker)),
            to_move: to_move.iter().map(|it| (it.id.clone(), 400 * MIB)).collect(),
            has_shortage: false,
        };
        self.renew(worker, &[]);
        self.leases.record_memory(&name(worker), Some(report), self.now());
    }

    /// Carries out every move that the leader plans, and returns the sandboxes that landed.
    fn finish_moves(&mut self) -> Vec<Sandbox> {
        let mut landed = Vec::new();
        loop {
            let snapshot = self.snapshot_id();
            let planner = self.planner();
            let mut ids = planner.sandboxes_to_move().into_iter();
            let Some(command) = ids.find_map(|id| planner.next_move(&id, snapshot).ok()?) else {
                return landed;
            };
            self.commit(command.clone());
            match command {
                Command::Land { id, .. } => landed.push(self.catalog.sandbox(&id).unwrap().clone()),
                _ => self.publish(snapshot).unwrap(),
            }
        }
    }
}

#[test]
fn starts_that_a_report_does_not_count_take_from_its_room() {
    let mut region = Region::even(&["a"], 1000);
    let parent = region.create(Auto).unwrap();
    region.report_memory("a", 101 * EXPECTED_MIB, 0, &[]);
    region.fork(&parent, 100, Auto).unwrap();
    let Err(Rejection::NoCapacity(why)) = region.fork(&parent, 2, Auto) else { panic!() };
    assert!(why.contains("room for 1 more") && why.contains("in use"), "{why}");

    region.report_memory("a", 2 * EXPECTED_MIB, 0, &[]);
    region.fork(&parent, 2, Auto).unwrap();
    assert!(matches!(region.create(Auto), Err(Rejection::NoCapacity(_))));
}

#[test]
fn use_decides_between_workers_once_it_is_scarce() {
    let mut region = Region::even(&["a", "b"], 1000);
    region.report_memory("a", 3000, 0, &[]);
    region.report_memory("b", 4000, 0, &[]);
    assert_eq!(region.create(Auto).unwrap().worker, name("a"));
    region.create(OtherHost).unwrap();
    region.create(OtherHost).unwrap();
    region.report_memory("a", 1000, 0, &[]);
    assert_eq!(region.create(Auto).unwrap().worker, name("b"));
}

#[test]
fn a_rollback_needs_no_room_of_its_own() {
    let mut region = Region::even(&["a"], 1000);
    let sandbox = region.create(Auto).unwrap();
    region.keep(&sandbox, "earlier");
    region.report_memory("a", 0, 0, &[]);
    assert_eq!(region.rollback(&sandbox, Some(called("earlier"))).unwrap().epoch, Epoch(2));
}

#[test]
fn a_guest_that_is_larger_than_every_budget_is_refused_for_good() {
    let mut region = Region::even(&["a"], 1000);
    let totals = WorkerMemory { budget_bytes: 511 * MIB, ..WorkerMemory::default() };
    let report = MemoryReport { totals, room_bytes: 500 * MIB, ..MemoryReport::default() };
    region.renew("a", &[]);
    region.leases.record_memory(&name("a"), Some(report), region.now());
    assert!(matches!(region.create(Auto), Err(Rejection::NoCapacity(_))), "below level 2");

    region.register(Offer { level: 2, ..offer("a", 1000, 512_000, Accelerator::Tcg) });
    region.commit(Command::RaiseLevel { level: 2 });
    let Err(Rejection::NoSuitableWorker(why)) = region.create(Auto) else { panic!() };
    assert!(why.contains("large enough for a sandbox of 512 MiB"), "{why}");
    assert!(matches!(region.create(OtherHost), Err(Rejection::NoSuitableWorker(_))));

    region.register(Offer { level: 2, ..offer("b", 1000, 512_000, Accelerator::Tcg) });
    region.silence("b", true);
    assert!(matches!(region.create(Auto), Err(Rejection::NoCapacity(_))), "b may come back");
}

#[test]
fn a_short_worker_loses_the_first_two_that_it_names_to_a_worker_with_free_memory() {
    let mut region = Region::even(&["a", "b", "c"], 1000);
    let [first, second, third] = [(); 3].map(|()| region.create(SameHost).unwrap());
    region.report_memory("a", 0, 0, &[&third, &first, &second]);
    region.report_memory("b", 4000, 599, &[]);
    assert_eq!(region.finish_moves(), [], "b would have to spill, and c has not reported");
    assert_eq!(region.current(&third).saves, Saves::default());

    region.report_memory("c", 2000, 2000, &[]);
    let landed = region.finish_moves();
    let places: Vec<_> = landed.iter().map(|it| (&it.id, it.worker.as_str())).collect();
    assert_eq!(places, [(&third.id, "c"), (&first.id, "c")]);
    assert_eq!(landed[0].last_move.as_ref().unwrap().restored_to, None);

    region.report_memory("a", 0, 0, &[&second]);
    assert_eq!(region.finish_moves().len(), 1);
}

#[test]
fn a_sandbox_that_has_moved_fills_its_new_worker_and_stays_there() {
    let mut region = Region::even(&["a", "b"], 1000);
    let policy = Policy::default();
    let [first, second] = [(); 2].map(|()| region.create_under(policy));
    region.report_memory("a", 0, 0, &[&first, &second]);
    region.report_memory("b", 4000, 1000, &[]);
    assert_eq!(region.finish_moves().len(), 1);

    region.report_memory("a", 4000, 4000, &[]);
    region.report_memory("b", 0, 0, &[&first]);
    assert_eq!(region.finish_moves(), []);
    region.age += Duration::from_secs(600);
    region.report_memory("a", 4000, 4000, &[]);
    assert_eq!(region.finish_moves()[0].worker, name("a"));
}

#[test]
fn checkpoints_are_given_up_only_in_a_shortage_and_a_builder_never_moves_for_memory() {
    let mut region = Region::even(&["a", "b"], 1000);
    let undoable = region.create_under(Policy { checkpoints: 1, ..Policy::default() });
    let spec = Spec { metadata: pairs(&[(BUILDER_KEY, "1")]), ..Spec::default() };
    let builder = region.create_from("base", spec, SameHost).unwrap();
    region.report_memory("a", 0, 0, &[&builder, &undoable]);
    region.report_memory("b", 4000, 4000, &[]);
    region.checkpoint(&undoable).unwrap();
    assert_eq!(region.finish_moves(), []);

    let report = region.leases.memory(region.catalog.worker(&name("a")).unwrap()).unwrap();
    let report = MemoryReport { has_shortage: true, ..report.clone() };
    region.leases.record_memory(&name("a"), Some(report), region.now());
    let landed: Vec<_> = region.finish_moves().into_iter().map(|it| it.id).collect();
    assert_eq!(landed, [undoable.id]);
}
