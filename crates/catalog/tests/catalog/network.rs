//! Changes to a sandbox's network policy.

use std::sync::Arc;

use forkyard_catalog::*;
use forkyard_model::Placement::Auto;
use forkyard_model::*;

use crate::region::*;

fn only(destination: &str) -> Arc<Network> {
    Arc::new(Network { allow: vec![destination.parse().unwrap()], ..Network::default() })
}

fn set(sandbox: &Sandbox, request: u64, network: Arc<Network>) -> Command {
    Command::SetNetwork { id: sandbox.id.clone(), request, network }
}

#[test]
fn a_new_policy_reaches_the_worker_and_a_late_repeat_does_not_undo_it() {
    let mut region = Region::even(&["a"], 1);
    let sandbox = region.create(Auto).unwrap();
    let before = region.assignment("a");
    region.commit(set(&sandbox, 1, only("a.test")));
    region.commit(set(&sandbox, 2, only("b.test")));
    assert_eq!(region.apply(set(&sandbox, 1, only("a.test"))).changes, []);
    let after = region.assignment("a");
    assert_eq!(after.runs[0].egress.network, only("b.test"));
    assert!(after.revision > before.revision);
    assert!(after.runs[0].egress.revision > before.runs[0].egress.revision);

    let deny = vec!["a.test".parse().unwrap(); limits::MAX_DESTINATIONS + 1];
    let too_long = set(&sandbox, 3, Network { deny, ..Network::default() }.into());
    is_invalid(region.apply(too_long).result, "denyOut has 257");
}

#[test]
fn a_child_has_its_parents_policy_unless_it_is_given_its_own() {
    let mut region = Region::even(&["a"], 3);
    let spec = Spec { network: only("a.test"), ..Spec::default() };
    let parent = region.create_from("base", spec, Auto).unwrap();
    let off = Arc::new(Network { internet: false, ..Network::default() });
    let children =
        [region.new_sandbox(), NewSandbox { network: Some(off.clone()), ..region.new_sandbox() }];
    region.fork_from(Source::Sandbox(parent.id), &children, Auto).unwrap();
    let ordered = region.assignment("a").runs.into_iter().map(|run| run.egress.network);
    assert_eq!(ordered.collect::<Vec<_>>(), [only("a.test"), only("a.test"), off]);
}
