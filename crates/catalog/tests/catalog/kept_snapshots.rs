//! The snapshots that users keep, and their names.

use std::time::Duration;

use forkyard_catalog::*;
use forkyard_model::Placement::Auto;
use forkyard_model::limits::*;
use forkyard_model::*;

use crate::region::*;

fn running() -> (Region, Sandbox) {
    let mut region = Region::even(&["a"], 8);
    let sandbox = region.create(Auto).unwrap();
    (region, sandbox)
}

fn listed(region: &Region, filter: SnapshotFilter) -> Vec<SnapshotId> {
    region.catalog.list_snapshots(&filter, 100).rows.iter().map(|snapshot| snapshot.id).collect()
}

fn named(region: &Region, name: impl ToString) -> Vec<SnapshotId> {
    listed(region, SnapshotFilter { name: Some(called(name)), ..SnapshotFilter::default() })
}

#[test]
fn a_name_moves_only_to_a_newer_snapshot_that_is_durable() {
    let (mut region, sandbox) = running();
    let first = region.keep(&sandbox, "best");
    let [failed, slow, fast] = [(); 3].map(|()| {
        region.age += Duration::from_millis(1);
        region.order_keep(&sandbox, "best", FOREVER).unwrap()
    });
    region.abandon(failed);
    assert_eq!(named(&region, "best"), [first]);
    assert!(
        region.catalog.outcome_of(&sandbox.id, failed).unwrap_err().to_string().contains("full")
    );
    region.publish(fast).unwrap();
    region.publish(slow).unwrap();
    assert_eq!(named(&region, "best"), [fast]);
    assert_eq!(listed(&region, SnapshotFilter::default()), [fast, slow, first]);
}

#[test]
fn a_snapshot_outlives_its_source_even_one_killed_before_the_upload() {
    let mut region = Region::even(&["a"], 8);
    let policy = Policy { checkpoints: 3, ..Policy::default() };
    let spec = Spec {
        metadata: pairs(&[("k", "v")]),
        env: sealed(&[("A", "1"), ("B", "1")]),
        policy,
        ..Spec::default()
    };
    let source = region.create_from("base", spec, Auto).unwrap();
    let snapshot = region.order_keep(&source, "saved", FOREVER).unwrap();
    region.kill(&source);
    assert!(region.create_from("saved", Spec::default(), Auto).is_err());
    region.publish(snapshot).unwrap();

    let own = Spec { env: sealed(&[("B", "2")]), ..Spec::default() };
    let created = region.create_from("saved", own, Auto).unwrap();
    assert_eq!(*created.spec, Spec { env: sealed(&[("A", "1"), ("B", "2")]), ..Spec::default() });
    let child = [region.new_sandbox()];
    let forked = region.fork_from(Source::Named(called(snapshot)), &child, Auto).unwrap().remove(0);
    assert_eq!(forked.spec, source.spec);

    region.delete("saved").unwrap();
    assert_eq!(region.delete(snapshot), Err(Rejection::UnknownSnapshot(snapshot.to_string())));
    for user in [created, forked] {
        assert_eq!((user.snapshot, user.parent.as_ref()), (snapshot, Some(&source.id)));
        assert!(region.catalog.snapshot(snapshot).is_some());
        region.kill(&user);
    }
    assert!(region.catalog.snapshot(snapshot).is_none());
}

#[test]
fn each_snapshot_of_a_paused_sandbox_is_its_own_and_reads_the_manifest_of_the_pause() {
    let (mut region, sandbox) = running();
    let pause = region.pause(&sandbox);
    let [nameless, x, _] = ["", "x", "y"].map(|name| region.keep(&sandbox, name));
    assert_eq!(region.assignment("a").captures, []);
    region.delete("y").unwrap();
    region.kill(&sandbox);
    assert_eq!(listed(&region, SnapshotFilter::default()), [x, nameless]);
    region.delete(nameless).unwrap();

    let made = region.create_from("x", Spec::default(), Auto).unwrap();
    assert_eq!(
        (made.snapshot, region.assignment(made.worker.as_str()).runs[0].snapshot),
        (x, pause)
    );
}

#[test]
fn the_disk_alone_cannot_be_kept_of_a_sandbox_that_was_paused_with_its_memory() {
    let (mut region, sandbox) = running();
    region.pause(&sandbox);
    let id = sandbox.id.clone();
    let snapshot = region.snapshot_id();
    let now = region.now();
    let contents = Contents::DiskOnly;
    let expires_at = UnixMillis::NEVER;
    let disk = Command::Keep { id, snapshot, contents, name: None, now, expires_at };
    is_invalid(region.apply(disk).result, "paused with its memory");
}

#[test]
fn what_cannot_be_kept_as_asked_is_refused() {
    let (mut region, sandbox) = running();
    is_invalid(region.order_keep(&sandbox, "base", FOREVER), "name of a template");
    is_invalid(region.order_keep(&sandbox, &BASE.to_string(), FOREVER), "snapshot's id");
    is_invalid(region.delete("base"), "region's own template");
    assert_eq!(region.delete(BASE), Err(Rejection::UnknownSnapshot(BASE.to_string())));
}

#[test]
fn a_ttl_runs_from_when_the_snapshot_is_durable() {
    let (mut region, sandbox) = running();
    let snapshot = region.order_keep(&sandbox, "brief", MINUTE).unwrap();
    region.wait(MINUTE * 2);
    region.publish(snapshot).unwrap();
    assert_eq!(region.catalog.next_deadline(), Some(region.now() + MINUTE));
    region.wait(MINUTE / 2);
    assert_eq!(named(&region, "brief"), [snapshot]);
    region.wait(MINUTE / 2);
    assert!(region.catalog.snapshot(snapshot).is_none());
}

#[test]
fn snapshots_are_found_by_source_name_tag_or_id_in_pages() {
    let (mut region, one) = running();
    let two = region.create(Auto).unwrap();
    let made = [(&one, "app"), (&two, "app:v1"), (&one, "app-2"), (&one, "app:v10"), (&two, "")];
    let [bare, v1, other, v10, nameless] = made.map(|(source, name)| region.keep(source, name));
    assert_eq!(named(&region, "app"), [v10, v1, bare]);
    assert_eq!((named(&region, "app:v1"), named(&region, nameless)), (vec![v1], vec![nameless]));
    let of_one = SnapshotFilter { source: Some(one.id), ..SnapshotFilter::default() };
    assert_eq!(listed(&region, of_one.clone()), [v10, other, bare]);
    let both = SnapshotFilter { name: Some(called("app")), ..of_one.clone() };
    assert_eq!(listed(&region, both), [v10, bare]);

    region.delete(other).unwrap();
    let after = Some((UnixMillis(3), other));
    assert_eq!(listed(&region, SnapshotFilter { after, ..SnapshotFilter::default() }), [v1, bare]);
    assert_eq!(listed(&region, SnapshotFilter { after, ..of_one }), [bare]);
}

#[test]
fn a_layer_counts_for_a_snapshot_once_no_other_reads_it() {
    let (mut region, sandbox) = running();
    let first = region.keep(&sandbox, "first");
    let user = region.create_from("first", Spec::default(), Auto).unwrap();
    let second = region.order_keep(&user, "", FOREVER).unwrap();
    let weight = |region: &Region, id| {
        region.catalog.with_size(region.catalog.snapshot(id).unwrap()).exclusive_bytes
    };
    assert_eq!([first, second].map(|id| weight(&region, id)), [100, 0]);
    region.publish(second).unwrap();
    assert_eq!([first, second].map(|id| weight(&region, id)), [0, 100]);
    region.kill(&user);
    region.delete(first).unwrap();
    assert_eq!(weight(&region, second), 200);
}
