//! Family trees, and how long ended sandboxes stay in them.

use forkyard_catalog::*;
use forkyard_model::Placement::Auto;
use forkyard_model::limits::*;
use forkyard_model::*;

use crate::region::*;

fn members(region: &Region, root: Option<&Sandbox>) -> Vec<SandboxId> {
    let family = region.catalog.family(&TeamName::default(), root.map(|root| &root.id)).unwrap();
    family.sandboxes.into_iter().map(|relative| relative.id).collect()
}

fn ids<const N: usize>(sandboxes: [&Sandbox; N]) -> [SandboxId; N] {
    sandboxes.map(|sandbox| sandbox.id.clone())
}

fn end_family(region: &mut Region, root: &Sandbox, request: u64) -> Vec<SandboxId> {
    region.commit(Command::EndFamily { root: root.id.clone(), request });
    region.catalog.killed_by(request).cloned().collect()
}

#[test]
fn an_ended_sandbox_is_in_a_tree_while_a_descendant_lives_or_is_kept() {
    let mut region = Region::even(&["a"], 8);
    let [root, stranger] = [(); 2].map(|()| region.create(Auto).unwrap());
    let middle = region.child_of(&root);
    let leaf = region.child_of(&middle);
    let kept = region.keep(&leaf, "leaf");
    for sandbox in [&root, &middle, &leaf] {
        region.kill(sandbox);
        let mut members = members(&region, None);
        members[..2].sort();
        assert_eq!(members, ids([&root, &stranger, &middle, &leaf]));
    }
    let Family { sandboxes, snapshots, truncated } =
        region.catalog.family(&TeamName::default(), Some(&middle.id)).unwrap();
    assert!(!truncated && sandboxes.iter().all(|relative| relative.life.is_err()));
    assert_eq!(
        (snapshots.len(), snapshots[0].snapshot.id, snapshots[0].exclusive_bytes),
        (1, kept, 100)
    );

    region.delete(kept).unwrap();
    assert_eq!(members(&region, None), ids([&stranger]));
    assert!(matches!(
        region.catalog.family(&TeamName::default(), Some(&root.id)),
        Err(Rejection::Ended { .. })
    ));
}

#[test]
fn ending_a_family_reaches_through_the_ended_and_paused_and_a_repeat_ends_no_more() {
    let mut region = Region::even(&["a"], 8);
    let root = region.create(Auto).unwrap();
    let [branch, sibling] = [(); 2].map(|()| region.child_of(&root));
    let paused = region.child_of(&branch);
    region.keep(&paused, "saved");
    region.pause(&paused);
    let created = region.create_from("saved", Spec::default(), Auto).unwrap();
    region.kill(&branch);
    assert_eq!(end_family(&mut region, &branch, 7000), ids([&paused, &created]));

    let later = region.create_from("saved", Spec::default(), Auto).unwrap();
    assert_eq!(end_family(&mut region, &branch, 7000), ids([&paused, &created]));
    assert_eq!(end_family(&mut region, &root, 7001), ids([&root, &sibling, &later]));
    assert_eq!(end_family(&mut region, &root, 7002), []);
    let root = region.new_sandbox().id;
    let unknown = region.apply(Command::EndFamily { root: root.clone(), request: 7003 });
    assert_eq!(unknown.result, Err(Rejection::UnknownSandbox(root)));
}

#[test]
fn a_family_100_000_deep_is_listed_in_part_and_ended_whole() {
    const DEPTH: usize = 100_000;
    let mut region = Region::even(&["a"], DEPTH as u64);
    let root = region.create(Auto).unwrap();
    (1..DEPTH).fold(root.clone(), |parent, _| region.child_of(&parent));
    let family = region.catalog.family(&TeamName::default(), Some(&root.id)).unwrap();
    assert_eq!((family.sandboxes.len(), family.truncated), (MAX_FAMILY, true));

    assert_eq!(end_family(&mut region, &root, u64::MAX).len(), DEPTH);
    assert_eq!((region.catalog.sandboxes().len(), region.catalog.snapshots().len()), (0, 1));
    region.create(Auto).unwrap();
    assert_eq!(region.catalog.killed_by(u64::MAX).count(), 10_000);
}

#[test]
fn a_line_that_keeps_replacing_itself_takes_bounded_memory_and_stays_in_its_family() {
    let mut region = Region::even(&["a"], 3);
    let root = region.create(Auto).unwrap();
    let mut last = region.child_of(&root);
    for _ in 0..10_100 {
        let next = region.child_of(&last);
        region.kill(&std::mem::replace(&mut last, next));
    }
    assert_eq!(region.catalog.rows().filter(|row| matches!(row, Row::Ended(_))).count(), 10_001);
    crate::invariants::check(&region.catalog);
    assert_eq!(members(&region, Some(&root)).last(), Some(&last.id));
    region.kill(&last);
    assert_eq!(members(&region, None), ids([&root]));
}
