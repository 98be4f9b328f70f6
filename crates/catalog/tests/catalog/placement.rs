//! Which workers new runs go to.

use std::collections::BTreeSet;

use forkyard_catalog::*;
use forkyard_model::Placement::*;
use forkyard_model::*;

use crate::region::*;

/// The workers' names, run together.
fn hosts(sandboxes: Result<Vec<Sandbox>, Rejection>) -> String {
    sandboxes.unwrap().iter().map(|sandbox| sandbox.worker.as_str()).collect()
}

fn creates(region: &mut Region, count: usize, placement: Placement) -> String {
    hosts((0..count).map(|_| region.create(placement)).collect())
}

#[track_caller]
fn lacks<T: std::fmt::Debug>(outcome: Result<T, Rejection>, words: &str) {
    assert!(
        matches!(&outcome, Err(Rejection::NoCapacity(why)) if why.contains(words)),
        "{outcome:?}"
    );
}

#[test]
fn whichever_is_scarcer_of_memory_and_cpu_decides() {
    for small in [("a", 64, 1024), ("a", 2, 65_536)] {
        let mut region = Region::of(&[small, ("b", 4, 2048)]);
        assert_eq!(creates(&mut region, 6, Auto), "abbabb");
        lacks(region.create(Auto), "room for 0 more sandboxes of 512 MiB and 1 vCPU");
    }
}

#[test]
fn a_snapshot_goes_only_to_its_kind_of_worker() {
    let mut region = Region::even(&["a"], 2);
    region.register(offer("k", 8, 8192, Accelerator::Kvm));
    assert_eq!(creates(&mut region, 2, Auto), "aa");
    region.age += LEASE;
    region.renew("k", &[]);
    lacks(region.create(Auto), "needs a worker with qemu 10.0 on tcg");

    let own_build = region.snapshot_id();
    region.build("k", own_build);
    assert_eq!(region.create(Auto).unwrap().snapshot, own_build);
}

#[test]
fn a_warm_cache_outweighs_a_little_load_but_not_much() {
    let mut region = Region::even(&["a", "b"], 10);
    region.renew("b", &[LAYER]);
    assert_eq!(creates(&mut region, 4, Auto), "bbba");
    assert_eq!(creates(&mut region, 2, Spread), "aa");
}

#[test]
fn a_create_is_placed_relative_to_the_templates_builder() {
    let mut region = Region::even(&["b", "a"], 4);
    assert_eq!(creates(&mut region, 2, SameHost), "bb");
    assert_eq!(creates(&mut region, 4, OtherHost), "aaaa");
}

#[test]
fn each_placement_of_a_fork() {
    for (placement, width, expected) in
        [(Auto, 6, "bbbaaa"), (SameHost, 3, "bbb"), (OtherHost, 5, "aaaac"), (Spread, 6, "acbacb")]
    {
        let mut region = Region::even(&["b", "a", "c"], 4);
        let parent = region.create(SameHost).unwrap();
        assert_eq!(hosts(region.fork(&parent, width, placement)), expected, "{placement:?}");
    }
}

#[test]
fn a_fork_is_all_or_nothing() {
    let mut region = Region::even(&["a"], 4);
    let parent = region.create(Auto).unwrap();
    lacks(region.fork(&parent, 4, SameHost), "room for 3 more");
    lacks(region.fork(&parent, 1, OtherHost), "leave the placement out");
    assert_eq!(region.catalog.sandboxes().len(), 1);
}

#[test]
fn a_late_run_moves_to_another_worker_once_its_snapshot_is_durable() {
    let mut region = Region::even(&["a", "b", "c"], 4);
    let parent = region.create(SameHost).unwrap();
    let child = region.fork(&parent, 1, OtherHost).unwrap().remove(0);
    let plan = |region: &Region| region.planner().replace(&child.id, child.epoch, OtherHost);
    assert_eq!(plan(&region), Err(Rejection::NotDurable(child.snapshot)));

    region.publish(child.snapshot).unwrap();
    region.commit(plan(&region).unwrap().unwrap());
    let moved = region.catalog.sandbox(&child.id).unwrap();
    assert_eq!((child.worker.as_str(), moved.worker.as_str(), moved.epoch), ("b", "c", Epoch(2)));
    assert_eq!(plan(&region), Ok(None));
}

#[test]
fn a_large_region_fills_evenly_and_to_its_last_place() {
    let names: Vec<_> = (0..200).map(|number| format!("w{number}")).collect();
    let mut region = Region::even(&names.iter().map(String::as_str).collect::<Vec<_>>(), 10);
    creates(&mut region, 1000, Auto);
    let runs = names.iter().map(|worker| region.assignment(worker).runs.len());
    assert!(runs.clone().all(|count| (3..=7).contains(&count)), "{:?}", runs.collect::<Vec<_>>());

    let parent = region.create(Auto).unwrap();
    let children = region.fork(&parent, 200, Spread).unwrap();
    assert_eq!(children.iter().map(|child| &child.worker).collect::<BTreeSet<_>>().len(), 200);
    lacks(region.fork(&parent, 800, Auto), "room for 799 more");
    region.fork(&parent, 798, Auto).unwrap();
    region.create(Auto).unwrap();
    lacks(region.create(Auto), "room for 0 more");
}

#[test]
fn a_renewal_that_reports_no_cache_leaves_the_last_report() {
    let mut region = Region::even(&["a", "b"], 10);
    region.renew("b", &[LAYER]);
    region.leases.renew(name("b"), FIRST, None, region.age);
    assert_eq!(creates(&mut region, 2, Auto), "bb");
}
