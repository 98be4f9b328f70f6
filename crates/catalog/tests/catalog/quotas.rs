//! What a team's quotas refuse, and what they never refuse.

use std::sync::Arc;

use forkyard_catalog::*;
use forkyard_model::Contents::Everything;
use forkyard_model::Placement::Auto;
use forkyard_model::limits::FOREVER;
use forkyard_model::*;

use crate::region::*;

#[track_caller]
fn is_over<T: std::fmt::Debug>(outcome: Result<T, Rejection>, words: &str) {
    assert!(
        matches!(&outcome, Err(Rejection::OverQuota(why)) if why.contains(words)),
        "{outcome:?}"
    );
}

fn under(quotas: Quotas) -> (Region, Sandbox) {
    let mut region = Region::even(&["a"], 8);
    region.create(Auto).unwrap();
    region.act_as("blue", quotas);
    let sandbox = region.create(Auto).unwrap();
    (region, sandbox)
}

#[test]
fn of_two_plans_for_the_last_place_one_is_applied() {
    let (mut region, first) = under(Quotas { sandboxes: Some(2), ..Quotas::default() });
    is_over(region.fork(&first, 2, Auto), "quota of 2 sandboxes, uses 1, and needs 2");
    let [won, lost] = [region.new_sandbox(), region.new_sandbox()].map(|new_sandbox| {
        let base = called("base");
        let spec = Arc::default();
        let size = Size::default();
        region
            .planner()
            .create(&new_sandbox, &base, &spec, size, None, MINUTE, Auto)
            .unwrap()
            .unwrap()
    });
    region.commit(won);
    is_over(region.apply(lost).result, "sandboxes");
    region.pause(&first);
    is_over(region.create(Auto), "sandboxes");
    region.kill(&first);
    region.create(Auto).unwrap();
}

#[test]
fn a_paused_sandbox_gives_back_its_processors_and_memory_and_needs_them_to_run_again() {
    let vcpus = Quotas { vcpus: Some(1), ..Quotas::default() };
    let memory = Quotas { memory_mib: Some(1023), ..Quotas::default() };
    for (quotas, words) in [(vcpus, "vCPUs"), (memory, "memory")] {
        let (mut region, first) = under(quotas);
        is_over(region.create(Auto), words);
        region.keep(&first, "saved");
        region.rollback(&first, Some(called("saved"))).unwrap();
        region.pause(&first);
        let late =
            region.planner().resume(&first.id, 999, Everything, Size::default(), MINUTE, Auto);
        let second = region.create(Auto).unwrap();
        is_over(region.apply(late.unwrap().unwrap()).result, words);
        is_over(region.rollback(&first, Some(called("saved"))), words);
        region.kill(&second);
        region.resume(&first, Everything).unwrap();
    }
}

#[test]
fn a_full_store_quota_refuses_what_is_new_but_never_a_pause() {
    let (mut region, sandbox) = under(Quotas { stored_bytes: Some(150), ..Quotas::default() });
    let first = region.order_keep(&sandbox, "first", FOREVER).unwrap();
    is_over(region.order_keep(&sandbox, "", FOREVER), "having stored");
    region.publish(first).unwrap();
    assert_eq!(region.catalog.usage(&region.team).stored_bytes, 100);
    region.keep(&sandbox, "second");
    is_over(region.order_keep(&sandbox, "", FOREVER), "150 stored bytes, and uses 200");
    is_over(region.fork(&sandbox, 1, Auto), "stored bytes");
    region.pause(&sandbox);
    region.resume(&sandbox, Everything).unwrap();
    region.delete("first").and_then(|()| region.delete("second")).unwrap();
    region.create(Auto).unwrap();

    region.act_as("blue", Quotas { snapshots: Some(1), ..Quotas::default() });
    region.keep(&sandbox, "");
    is_over(region.order_keep(&sandbox, "", FOREVER), "1 snapshots");
}
