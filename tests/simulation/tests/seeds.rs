//! Runs the simulation over a range of seeds.

#![allow(clippy::unwrap_used)]

use std::collections::BTreeMap;
use std::ops::Range;
use std::panic::catch_unwind;

use forkyard_simulation::{Bug, EVENTS, World};

const SEEDS: Range<u64> = 0..300;

fn seeds() -> Range<u64> {
    let Ok(range) = std::env::var("SIMULATION_SEEDS") else { return SEEDS };
    let (first, end) = range.split_once("..").expect("SIMULATION_SEEDS is FIRST..END");
    first.trim().parse().unwrap()..end.trim().parse().unwrap()
}

#[test]
fn every_seed_keeps_the_promises_and_heals() {
    let (seeds, mut seen) = (seeds(), BTreeMap::<_, u64>::new());
    for seed in seeds.clone() {
        let is_replay = seeds.end - seeds.start == 1;
        let Ok(counts) = catch_unwind(|| World::new(seed, None, is_replay).run()) else {
            panic!("seed {seed} failed; replay it with SIMULATION_SEEDS={seed}..{}", seed + 1);
        };
        counts.into_iter().for_each(|(event, count)| *seen.entry(event).or_default() += count);
    }
    println!("{seen:#?}");
    if seeds == SEEDS {
        for event in EVENTS {
            assert!(seen.get(event).is_some_and(|count| *count >= 10), "too few of: {event}");
        }
    }
}

#[test]
fn a_seed_gives_the_same_run_each_time() {
    assert_eq!(World::new(1, None, false).run(), World::new(1, None, false).run());
}

#[test]
fn bugs_that_are_put_in_are_found() {
    for (bug, symptom) in [
        (Bug::NoFence, "serves an old epoch"),
        (Bug::FenceIgnoresRevision, "serves an old epoch"),
        (Bug::HoldsIgnored, "is missing"),
        (Bug::RunsForgotten, "is started twice"),
        (Bug::TimeoutTakenForLoss, "without its worker's word or loss"),
        (Bug::NoLaterDiscard, "is left behind"),
    ] {
        let mut failures = SEEDS.filter_map(|seed| {
            let panic = catch_unwind(|| World::new(seed, Some(bug), false).run()).err()?;
            panic.downcast::<String>().ok()
        });
        assert!(failures.any(|message| message.contains(symptom)), "{bug:?} went unseen");
    }
}
