//! The region's `base` gives way to one with a newer kernel or agent.

use forkyard_catalog::{Command, Edition};
use forkyard_model::{LayerId, LayerUse, Placement, SnapshotId, TemplateName};

use crate::region::{BASE, FIRST, Region, SHAPE, name};

fn offer(region: &mut Region, edition: &str, replaces: SnapshotId) -> SnapshotId {
    let snapshot = region.snapshot_id();
    region.commit(Command::HoldSnapshot { worker: name("a"), incarnation: FIRST, snapshot });
    region.commit(Command::AddTemplate {
        name: TemplateName::base(),
        worker: name("a"),
        incarnation: FIRST,
        snapshot,
        shape: SHAPE,
        layers: vec![LayerUse { id: LayerId { snapshot, part: 0 }, stored_bytes: 1 }],
        edition: Some(Edition { name: edition.into(), replaces: Some(replaces) }),
    });
    snapshot
}

#[test]
fn the_first_edition_to_replace_a_build_wins_and_the_old_one_stays_while_it_is_used() {
    let mut region = Region::even(&["a", "b"], 4);
    let old = region.create(Placement::Auto).unwrap();
    let second = offer(&mut region, "second", BASE);
    let late = offer(&mut region, "late", BASE);
    let [order] = &region.assignment("b").templates[..] else { panic!() };
    assert_eq!((order.snapshot, order.edition.as_deref()), (second, Some("second")));
    assert!(region.catalog.snapshot(late).is_none());
    let new = region.create(Placement::Auto).unwrap();
    assert_eq!([region.current(&old).snapshot, new.snapshot], [BASE, second]);

    region.kill(&old);
    let third = offer(&mut region, "third", second);
    let template = region.catalog.template(&TemplateName::base()).unwrap();
    assert_eq!([&template.snapshots, &template.replaced], [&[third], &[second]]);
    assert!(region.catalog.snapshot(BASE).is_none());
}
