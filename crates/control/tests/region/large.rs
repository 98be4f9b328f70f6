//! Requests that make the catalog large, and what must still work then.

use std::path::PathBuf;
use std::sync::Arc;

use forkyard_catalog::{EndReason, Rejection, Sandbox};
use forkyard_model::limits::{FOREVER, MAX_METADATA_BYTES};
use forkyard_model::*;
use forkyard_rpc::ControlError;
use forkyard_rpc::control::*;
use futures::{StreamExt, stream};
use tempfile::TempDir;

use crate::harness::*;
use crate::members::{add, agree};
use crate::store::Region;

/// How many entries there are between two of Raft's snapshots.
const ENTRIES: u64 = 1500;

/// Makes a paused sandbox with about the most metadata and variables that are allowed.
async fn largest(region: &Region) -> Sandbox {
    let spec = Spec {
        metadata: [("k".into(), "v".repeat(MAX_METADATA_BYTES - 1))].into(),
        env: ["A", "B"].map(|name| (name.into(), Sealed(vec![7; 65_000]))).into(),
        ..Spec::default()
    };
    let client = &region.nodes.client;
    let sandbox = client.create(Create { spec: Arc::new(spec), ..create() }).await.unwrap().sandbox;
    let (snapshot, _) = region.pause(&sandbox).await;
    region.nodes.publish(&region.worker, snapshot).await;
    sandbox
}

async fn keep(region: &Region, sandbox: &Sandbox, count: usize) -> Vec<Result<(), ControlError>> {
    let keep = |_| {
        let id = sandbox.id.clone();
        let snapshot = SnapshotId(rand::random());
        let request =
            Keep { id, snapshot, contents: Contents::Everything, name: None, ttl: FOREVER };
        region.nodes.client.keep(request)
    };
    stream::iter(0..count).map(keep).buffer_unordered(100).collect().await
}

fn snapshot_of(nodes: &Nodes, node: usize) -> PathBuf {
    nodes.configs[node].dir.join("raft.snapshot")
}

/// Makes enough entries for the first node to take a new snapshot, and returns its size.
async fn compact(nodes: &Nodes) -> u64 {
    let size = || snapshot_of(nodes, 0).metadata().ok().map(|file| file.len());
    let before = size();
    let entry = |_| nodes.client.delete_team(DeleteTeam { name: "none".parse().unwrap() });
    let entries = stream::iter(0..ENTRIES).map(entry).buffer_unordered(100);
    entries.for_each(async |it| it.unwrap()).await;
    eventually(async || size().filter(|bytes| Some(*bytes) != before)).await
}

#[tokio::test]
async fn a_catalog_past_the_size_of_one_object_is_backed_up_restored_and_sent_to_a_new_node() {
    let store = TempDir::new().unwrap();
    let old = Region::start(store.path(), 1).await;
    let sandbox = largest(&old).await;
    assert!(keep(&old, &sandbox, 1400).await.iter().all(Result::is_ok));
    let backup = old.backup().await;
    drop(old);

    let mut new =
        Region::start_with(store.path(), 1, |config| config.compact_every = ENTRIES).await;
    // Once there has been a second snapshot, the log's start is gone, so no node can begin from it.
    compact(&new.nodes).await;
    assert_eq!(new.restore(backup.cluster, None).await.unwrap().snapshots, 1400);
    let bytes = compact(&new.nodes).await;
    assert!((64 << 10..16 << 20).contains(&bytes), "{bytes}");

    let joining_node = new.nodes.joining_node();
    eventually(async || add(&new.nodes, joining_node).await.unwrap().then_some(())).await;
    agree(&new.nodes, &[0, joining_node]).await;
    assert!(snapshot_of(&new.nodes, joining_node).exists());
}

#[tokio::test]
async fn requests_that_come_together_stop_at_their_teams_share_and_freeing_goes_on() {
    let store = TempDir::new().unwrap();
    let region = Region::start_with(store.path(), 1, |config| config.catalog_mib = 4).await;
    let client = &region.nodes.client;
    let running = region.nodes.create(1).await.remove(0);
    let sandbox = largest(&region).await;
    let mut outcomes = keep(&region, &sandbox, 100).await;
    for _ in 0..10 {
        outcomes.extend(keep(&region, &sandbox, 1).await);
    }
    let (kept, mut refused): (Vec<_>, Vec<_>) = outcomes.into_iter().partition(Result::is_ok);
    // With the sandbox itself, ten copies of its spec fit in half of the budget.
    assert_eq!(kept.len(), 9);
    let why = rejection(refused.remove(0));
    assert!(matches!(&why, Rejection::OverQuota(why) if why.contains("`catalog_mib`")), "{why}");

    let name: TeamName = "other".parse().unwrap();
    client.put_team(PutTeam { name: name.clone(), quotas: Quotas::default() }).await.unwrap();
    let mut theirs = create();
    theirs.new_sandbox.team = name;
    client.create(theirs).await.unwrap();
    region.pause(&running).await;
    client.end(End { id: sandbox.id, epoch: None, reason: EndReason::TimedOut }).await.unwrap();
}
