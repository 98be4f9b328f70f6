//! The leader's verdicts on workers' leases.

use std::time::Duration;

use forkyard_catalog::*;
use forkyard_model::{Incarnation, Placement, UnixMillis};

use crate::region::*;

const MOMENT: Duration = Duration::from_millis(1);

fn verdicts(region: &Region) -> Vec<Command> {
    region.leases.verdicts(&region.catalog, region.age, UnixMillis(0))
}

fn verdict(worker: &str, silent: bool) -> Command {
    Command::Verdict { worker: name(worker), incarnation: FIRST, silent, now: UnixMillis(0) }
}

#[test]
fn a_worker_is_silent_after_a_full_lease_and_until_it_renews() {
    let mut region = Region::even(&["a", "b"], 4);
    region.age = LEASE;
    region.renew("b", &[]);
    assert_eq!(verdicts(&region), []);
    region.age += MOMENT;
    assert_eq!(verdicts(&region), [verdict("a", true)]);
    region.commit(verdict("a", true));

    // A new leader's grace is not evidence that the worker is back.
    (region.leases, region.age) = Default::default();
    assert_eq!(verdicts(&region), []);
    region.renew("a", &[]);
    assert_eq!(verdicts(&region), [verdict("a", false)]);
}

#[test]
fn a_late_worker_gets_no_work_well_before_a_verdict() {
    let mut region = Region::even(&["a", "b"], 4);
    region.age = LEASE / 2;
    assert!(
        region.create(Placement::Auto).unwrap_err().to_string().contains("no worker is answering")
    );
    region.renew("b", &[]);
    assert_eq!(region.create(Placement::Auto).unwrap().worker, name("b"));
}

#[test]
fn no_verdict_is_given_when_most_workers_fall_silent_together() {
    let mut region = Region::even(&["a", "b", "c", "d"], 4);
    region.age = LEASE + MOMENT;
    region.renew("a", &[]);
    assert_eq!(verdicts(&region), []);
    region.renew("b", &[]);
    assert_eq!(verdicts(&region), [verdict("c", true), verdict("d", true)]);
}

#[test]
fn a_worker_is_not_found_silent_while_it_registers_again() {
    let mut region = Region::even(&["a"], 4);
    region.age = LEASE * 2;
    region.leases.renew(name("a"), Incarnation([1; 16]), None, region.age);
    assert_eq!(verdicts(&region), []);
}
