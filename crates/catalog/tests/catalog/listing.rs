//! The filters and cursors of lists of sandboxes.

use std::time::Duration;

use forkyard_catalog::*;
use forkyard_model::{Placement, Spec, TemplateName, UnixMillis};

use crate::region::*;

/// Sandboxes 1 to 6, two to a millisecond. The odd ones are tagged.
fn six() -> Region {
    let mut region = Region::even(&["a"], 8);
    for index in 0..6 {
        region.age = Duration::from_millis(index / 2);
        let metadata = [("odd".into(), (index % 2 == 0).to_string()), ("k".into(), "v".into())];
        let spec = Spec { metadata: metadata.into(), ..Spec::default() };
        region.create_from("base", spec, Placement::Auto).unwrap();
    }
    region
}

fn listed(region: &Region, filter: Filter) -> String {
    let found = region.catalog.list(&filter, 10).rows;
    found.iter().map(|s| s.id.as_str().trim_start_matches(['s', '0'])).collect()
}

#[test]
fn a_cursor_goes_on_in_either_order_even_after_its_sandbox_ends() {
    let mut region = six();
    assert_eq!(listed(&region, Filter::default()), "654321");
    let cursor = Cursor { started_at: UnixMillis(1), id: "s000003".parse().unwrap() };
    let onward =
        |oldest_first| Filter { oldest_first, after: Some(cursor.clone()), ..Filter::default() };
    let reason = EndReason::TimedOut;
    let now = region.now();
    let end = Command::End { id: cursor.id.clone(), epoch: None, reason, now };
    for _ in 0..2 {
        assert_eq!(listed(&region, onward(true)), "456");
        assert_eq!(listed(&region, onward(false)), "21");
        region.commit(end.clone());
    }
}

#[test]
fn every_part_of_a_filter_must_match() {
    let region = six();
    let odd = Filter {
        metadata: [("odd".into(), "true".into()), ("k".into(), "v".into())].into(),
        template: Some(TemplateName::base()),
        ..Filter::default()
    };
    assert_eq!(listed(&region, odd.clone()), "531");
    assert_eq!(listed(&region, Filter { started_after: Some(UnixMillis(1)), ..odd.clone() }), "53");
    assert_eq!(listed(&region, Filter { template: "other".parse().ok(), ..odd }), "");
}

#[test]
fn a_sandbox_is_listed_as_paused_only_once_it_is_durable() {
    let mut region = six();
    let all: Vec<_> = region.catalog.sandboxes().cloned().collect();
    let state = |paused| Filter { paused, ..Filter::default() };
    region.order_pause(&all[1]).unwrap();
    assert_eq!(listed(&region, state(Some(true))), "");
    region.pause(&all[3]);
    let lists = [Some(true), Some(false), None].map(|paused| listed(&region, state(paused)));
    assert_eq!(lists, ["4", "65321", "654321"]);
}
