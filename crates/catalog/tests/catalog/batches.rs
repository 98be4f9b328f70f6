//! No call examines more than `MAX_BATCH_ROWS` rows, and the batches add up to the whole answer.

use std::sync::Arc;

use forkyard_catalog::*;
use forkyard_model::*;

use crate::region::*;

/// Enough rows for two full batches and part of a third.
const ROWS: u64 = 2 * BATCH + 10;
const BATCH: u64 = MAX_BATCH_ROWS as u64;

fn add_rows(region: &mut Region, rows: impl Iterator<Item = Row>) {
    region.catalog = region.catalog.rows().chain(rows).collect();
}

/// Sandboxes that started at the times 1 to `ROWS`. Every 500th has the metadata `rare=yes`.
fn many_sandboxes() -> Region {
    let mut region = Region::even(&["a"], 1);
    let model = region.create_under(Policy::default());
    region.kill(&model);
    let rare = Arc::new(Spec { metadata: pairs(&[("rare", "yes")]), ..Spec::default() });
    let sandbox = |time: u64| Sandbox {
        // The first id is the least that there can be.
        id: (time - 1).to_string().parse().unwrap(),
        started_at: UnixMillis(time),
        spec: if time.is_multiple_of(500) { rare.clone() } else { model.spec.clone() },
        ..model.clone()
    };
    add_rows(&mut region, (1..=ROWS).map(|time| Row::Sandbox(sandbox(time).into())));
    region
}

/// The start times of the sandboxes that were found, and of those at which a batch stopped.
fn scan(region: &Region, mut filter: Filter, limit: usize) -> (Vec<u64>, Vec<u64>) {
    let mut found = Vec::new();
    let mut stops = Vec::new();
    loop {
        let batch = region.catalog.list(&filter, limit - found.len());
        found.extend(batch.rows.iter().map(|sandbox| sandbox.started_at.0));
        let Some(cursor) = batch.resume_after else { return (found, stops) };
        stops.push(cursor.started_at.0);
        filter.after = Some(cursor);
    }
}

#[test]
fn a_filter_that_few_sandboxes_match_is_tested_one_batch_at_a_time() {
    let region = many_sandboxes();
    let rare = Filter { metadata: pairs(&[("rare", "yes")]), ..Filter::default() };
    let stops = vec![ROWS + 1 - BATCH, ROWS + 1 - 2 * BATCH];
    assert_eq!(scan(&region, rare.clone(), 10), (vec![2000, 1500, 1000, 500], stops.clone()));
    let unmatched = Filter { template: "other".parse().ok(), ..Filter::default() };
    assert_eq!(scan(&region, unmatched, 10), (vec![], stops));

    let rare = Filter { oldest_first: true, ..rare };
    assert_eq!(scan(&region, rare.clone(), 3), (vec![500, 1000, 1500], vec![BATCH]));
    assert_eq!(scan(&region, rare, 2), (vec![500, 1000], vec![]));
}

#[test]
fn a_start_time_or_a_state_selects_a_range_without_a_scan() {
    let region = many_sandboxes();
    let since = |time, oldest_first| Filter {
        started_after: Some(UnixMillis(time)),
        oldest_first,
        ..Filter::default()
    };
    assert_eq!(scan(&region, since(ROWS - 1, false), 10), (vec![ROWS, ROWS - 1], vec![]));
    assert_eq!(scan(&region, since(ROWS - 1, true), 10), (vec![ROWS - 1, ROWS], vec![]));
    assert_eq!(scan(&region, since(1, true), 1), (vec![1], vec![]));
    let paused = Filter { paused: Some(true), ..Filter::default() };
    assert_eq!(scan(&region, paused, 10), (vec![], vec![]));

    let after = Some(Cursor { started_at: UnixMillis(5), id: "4".parse().unwrap() });
    let from_cursor = |filter| scan(&region, Filter { after: after.clone(), ..filter }, 2).0;
    assert_eq!(from_cursor(since(9, true)), [9, 10]);
    assert_eq!(from_cursor(since(5, true)), [6, 7]);
    assert_eq!(from_cursor(since(4, false)), [4]);
    assert!(from_cursor(since(9, false)).is_empty());
}

fn snapshot_id(time: u64) -> SnapshotId {
    SnapshotId((u128::from(time) << 64).to_be_bytes())
}

/// A sandbox with snapshots that were kept at the times 1 to `ROWS`. Each is named `stem:TIME`, and
/// has one byte of its own.
fn many_snapshots(stem: &str) -> (Region, Sandbox) {
    let mut region = Region::even(&["a"], 1);
    let sandbox = region.create_under(Policy::default());
    let first = region.keep(&sandbox, "");
    let model = region.catalog.snapshot(first).unwrap().clone();
    region.delete(first).unwrap();
    let snapshot = |time: u64| {
        let id = snapshot_id(time);
        let name = Some(called(format!("{stem}:{time}")));
        let kept = model.kept.clone().map(|it| Kept { name, created_at: UnixMillis(time), ..it });
        let layers = vec![LayerUse { id: LayerId { snapshot: id, part: 0 }, stored_bytes: 1 }];
        Snapshot { id, kept, layers, ..model.clone() }
    };
    add_rows(&mut region, (1..=ROWS).map(|time| Row::Snapshot(snapshot(time).into())));
    (region, sandbox)
}

/// The creation times of the snapshots that were found, and of those at which a batch stopped.
fn scan_snapshots(region: &Region, mut filter: SnapshotFilter) -> (Vec<u64>, Vec<u64>) {
    let mut found = Vec::new();
    let mut stops = Vec::new();
    loop {
        let batch = region.catalog.list_snapshots(&filter, usize::MAX);
        found.extend(batch.rows.iter().map(|it| it.kept.as_ref().unwrap().created_at.0));
        let Some(cursor) = batch.resume_after else { return (found, stops) };
        stops.push(cursor.0.0);
        filter.after = Some(cursor);
    }
}

#[test]
fn snapshots_are_listed_one_batch_at_a_time() {
    let (region, sandbox) = many_snapshots("nightly");
    let all: Vec<_> = (1..=ROWS).rev().collect();
    let stops = vec![ROWS + 1 - BATCH, ROWS + 1 - 2 * BATCH];
    let named = |name| SnapshotFilter { name: Some(called(name)), ..SnapshotFilter::default() };
    let of = |id: &SandboxId| SnapshotFilter { source: Some(id.clone()), ..Default::default() };

    assert_eq!(scan_snapshots(&region, of(&sandbox.id)), (all.clone(), stops.clone()));
    assert_eq!(scan_snapshots(&region, named("nightly")), (all, stops.clone()));
    assert_eq!(scan_snapshots(&region, named("nightly:7")), (vec![7], stops));
    assert_eq!(scan_snapshots(&region, named("night")), (vec![], vec![]));
    assert_eq!(scan_snapshots(&region, of(&"other".parse().unwrap())), (vec![], vec![]));
}

#[test]
fn a_snapshot_that_matches_by_id_is_listed_once_among_those_that_match_by_name() {
    let stem = snapshot_id(5).to_string();
    let (region, _) = many_snapshots(&stem);
    let filter = SnapshotFilter { name: Some(called(stem)), ..SnapshotFilter::default() };
    let stops = vec![ROWS + 1 - BATCH, ROWS + 1 - 2 * BATCH];
    assert_eq!(scan_snapshots(&region, filter), ((1..=ROWS).rev().collect(), stops));
}

#[test]
fn the_bytes_stored_for_a_sandbox_are_added_up_one_batch_at_a_time() {
    let (mut region, sandbox) = many_snapshots("nightly");
    assert_eq!(region.stored_bytes(&sandbox), (ROWS, 3 + 1));

    // The layers of a build's cached step are a template's, and do not count.
    let step = |time: u64| Cached {
        team: TeamName::default(),
        key: CacheKey::of(&[&time.to_be_bytes()]),
        item: Item::Step(snapshot_id(time)),
        used_at: UnixMillis(0),
    };
    add_rows(&mut region, (2..=ROWS).map(step).map(Row::Cached));
    assert_eq!(region.stored_bytes(&sandbox), (1, 3 + 3));
}
