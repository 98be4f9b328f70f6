//! Wide forks, kept snapshots, rollback and families.

use std::sync::Arc;
use std::time::Instant;

use forkyard_catalog::{Rejection, SnapshotFilter};
use forkyard_model::limits::{FOREVER, MAX_FORK_WIDTH};
use forkyard_model::*;
use forkyard_rpc::control::*;
use futures::future::join_all;

use crate::harness::*;

#[tokio::test]
async fn a_thousand_children_with_their_own_environments_spill_over_workers_in_one_entry() {
    let nodes = Nodes::start(3, 1000);
    let mut workers = Vec::new();
    for index in 0..16 {
        workers.push(nodes.worker(&format!("w{index:02}"), 64).await);
    }
    let parent = nodes.client.create(create()).await.unwrap();
    let mut fork = fork(&parent.sandbox, MAX_FORK_WIDTH, Placement::Auto);
    for child in &mut fork.children {
        child.env.insert("ME".into(), forkyard_model::Sealed(child.id.to_string().into()));
        child.metadata.insert("me".into(), child.id.to_string());
    }
    let began = Instant::now();
    let children = nodes.client.fork(fork.clone()).await.unwrap();
    let answered = began.elapsed();
    let assignments = join_all(workers.iter().map(|w| nodes.assignment(w, parent.revision))).await;
    println!("answered in {answered:?}, and on every worker in {:?}", began.elapsed());

    let children: Vec<_> = children.into_iter().map(Result::unwrap).collect();
    assert!(children.iter().map(|c| &c.sandbox.id).eq(fork.children.iter().map(|c| &c.id)));
    assert!(children.iter().all(|c| c.sandbox.spec.metadata["me"] == c.sandbox.id.as_str()));
    assert!(assignments.iter().all(|assignment| assignment.revision == children[0].revision));
    let mut loads = [64; 16];
    loads[15] = 41;
    assert_eq!(assignments.iter().map(|a| a.runs.len()).collect::<Vec<_>>(), loads);
    let runs = assignments.iter().flat_map(|assignment| &assignment.runs);
    let own = runs.filter(|run| {
        run.sealed_env.get("ME").is_some_and(|me| me.0 == run.sandbox.as_str().as_bytes())
    });
    assert_eq!(own.count(), MAX_FORK_WIDTH);

    let root = parent.sandbox.id;
    let tree = nodes
        .client
        .family(GetFamily { team: Default::default(), root: Some(root.clone()) })
        .await
        .unwrap();
    assert_eq!(tree.family.sandboxes.len(), MAX_FORK_WIDTH + 1);
    assert!(tree.workers.keys().eq([&parent.sandbox.worker]));
    for _ in 0..2 {
        let killed = nodes.client.end_family(EndFamily { root: root.clone(), request: 1 }).await;
        assert_eq!(killed.unwrap().len(), MAX_FORK_WIDTH + 1);
    }
    assert_eq!(nodes.list().await, []);
}

#[tokio::test]
async fn snapshots_and_checkpoints_are_there_to_go_back_to_after_control_restarts() {
    let mut nodes = Nodes::start(1, 5);
    let caller = nodes.worker("w", 2).await;
    let client = nodes.client.clone();
    let spec = Spec { policy: Policy { checkpoints: 2, ..Policy::default() }, ..Spec::default() };
    let id = client.create(Create { spec: Arc::new(spec), ..create() }).await.unwrap().sandbox.id;
    let mut kept = Vec::new();
    for index in 0..3 {
        let snapshot = SnapshotId([index; 16]);
        let contents = Contents::Everything;
        let name = format!("step:{index}").parse().ok();
        let keep = Keep { id: id.clone(), snapshot, contents, name, ttl: FOREVER };
        client.keep(keep.clone()).await.unwrap();
        nodes.publish(&caller, snapshot).await;
        client.keep(keep).await.unwrap();
        kept.insert(0, snapshot);
    }
    let [earlier, last] = [(); 2].map(|()| SnapshotId(rand::random()));
    for snapshot in [earlier, last, last] {
        let take = TakeCheckpoint {
            id: id.clone(),
            snapshot,
            label: "make".into(),
            sealed_label: None,
            provisional: false,
        };
        client.take_checkpoint(take).await.unwrap();
    }
    nodes.stop(0);
    nodes.resume(0);

    let page = async |after| {
        let filter = SnapshotFilter {
            team: Default::default(),
            name: "step".parse().ok(),
            source: None,
            after,
        };
        client.list_snapshots(ListSnapshots { filter, limit: 2 }).await.unwrap()
    };
    let first = page(None).await;
    let second = page(first.next).await;
    let listed = first.snapshots.iter().chain(&second.snapshots).map(|sized| sized.snapshot.id);
    assert_eq!((listed.collect::<Vec<_>>(), second.next), (kept.clone(), None));

    let rollback = |request, to: &str| {
        let id = id.clone();
        let token = TokenDigest::of(b"unused while it runs");
        client.rollback(Rollback { id, token, request, to: to.parse().ok(), lifetime: HOUR })
    };
    for _ in 0..2 {
        let undone = rollback(1, "").await.unwrap().sandbox;
        assert_eq!((undone.snapshot, undone.epoch, undone.checkpoints.len()), (last, Epoch(2), 1));
    }
    assert_eq!(rollback(2, "step:0").await.unwrap().sandbox.snapshot, kept[2]);
    client
        .delete_snapshot(DeleteSnapshot {
            team: Default::default(),
            name: "step:1".parse().unwrap(),
        })
        .await
        .unwrap();
    assert_eq!(rejection(rollback(3, "step:1").await), Rejection::UnknownSnapshot("step:1".into()));
}
