//! Nodes that stop, lag or lose their files.

use std::fs;
use std::time::Duration;

use forkyard_catalog::{LEASE, Rejection};
use forkyard_model::{Placement, Revision};
use forkyard_rpc::control::*;
use redb::{ReadableDatabase, ReadableTable, TableDefinition};

use crate::harness::*;

/// The first and last index in a stopped node's log.
fn log_range(nodes: &Nodes, node: usize) -> Option<(u64, u64)> {
    let database = redb::Database::open(nodes.configs[node].dir.join("raft.redb")).ok()?;
    let log = database.begin_read().ok()?.open_table(TableDefinition::<u64, &[u8]>::new("log"));
    let log = log.ok()?;
    Some((log.first().ok()??.0.value(), log.last().ok()??.0.value()))
}

#[tokio::test]
async fn forks_repeats_and_polls_go_on_after_the_leader_is_lost() {
    let mut nodes = Nodes::start(3, 1000);
    let caller = nodes.worker("w", 4).await;
    let create = create();
    let parent = nodes.client.create(create.clone()).await.unwrap().sandbox;
    let first = fork(&parent, 2, Placement::Auto);
    let children = nodes.client.fork(first.clone()).await.unwrap();
    let client = nodes.as_worker(&caller.worker);
    let poll = Poll { caller, after: children[0].as_ref().unwrap().revision, tag: None };
    let poll = tokio::spawn(async move { client.poll(poll).await });

    nodes.stop(nodes.leader().await);
    assert_eq!(nodes.client.create(create).await.unwrap().sandbox, parent);
    assert_eq!(nodes.client.fork(first).await.unwrap(), children);
    assert!(nodes.client.fork(fork(&parent, 1, Placement::Auto)).await.unwrap()[0].is_ok());
    assert_eq!(poll.await.unwrap().unwrap().unwrap().update.assignment.runs.len(), 4);
}

#[tokio::test]
async fn a_region_that_is_stopped_and_started_keeps_its_catalogs() {
    let mut nodes = Nodes::start(3, 10);
    let caller = nodes.worker("w", 50).await;
    let sandboxes = nodes.create(23).await;
    nodes.client.fork(fork(&sandboxes[0], 2, Placement::Auto)).await.unwrap();
    let before = (nodes.list().await, nodes.assignment(&caller, Revision(0)).await);
    assert_eq!(before.0.len(), 25);

    nodes.stop_all();
    nodes.resume_all();
    assert_eq!(nodes.client.region(()).await.unwrap().cluster, caller.cluster);
    assert_eq!((nodes.list().await, nodes.assignment(&caller, Revision(0)).await), before);
    nodes.create(1).await;
}

#[tokio::test]
async fn a_node_behind_the_compacted_log_is_caught_up_by_snapshot() {
    let mut nodes = Nodes::start(3, 10);
    nodes.worker("w", 100).await;
    let mut sandboxes = nodes.create(1).await;
    let laggard = (nodes.leader().await + 1) % 3;
    nodes.wait_until_it_has(laggard, &sandboxes).await;
    nodes.stop(laggard);
    sandboxes.extend(nodes.create(45).await);

    nodes.stop_all();
    let (_, reached) = log_range(&nodes, laggard).unwrap();
    // A node compacts in the background, and its log can be read only while it is stopped.
    let others = [(laggard + 1) % 3, (laggard + 2) % 3];
    eventually(async || {
        if others.iter().all(|node| log_range(&nodes, *node).unwrap().0 > reached + 1) {
            return Some(());
        }
        others.iter().for_each(|node| nodes.resume(*node));
        nodes.leader().await;
        tokio::time::sleep(Duration::from_millis(300)).await;
        nodes.stop_all();
        None
    })
    .await;
    nodes.resume_all();
    nodes.wait_until_it_has(laggard, &sandboxes).await;

    // The snapshot that the node was sent is all that it needs to rebuild its catalog.
    nodes.stop_all();
    fs::remove_dir_all(nodes.configs[laggard].dir.join("catalog.sled")).unwrap();
    nodes.resume(laggard);
    nodes.wait_until_it_has(laggard, &sandboxes[..2]).await;
}

#[tokio::test]
async fn a_follower_whose_folder_was_emptied_is_refilled() {
    let mut nodes = Nodes::start(3, 10);
    nodes.worker("w", 100).await;
    let sandboxes = nodes.create(15).await;
    let follower = (nodes.leader().await + 1) % 3;
    nodes.wait_until_it_has(follower, &sandboxes).await;
    nodes.stop(follower);
    fs::remove_dir_all(&nodes.configs[follower].dir).unwrap();
    nodes.resume(follower);
    nodes.wait_until_it_has(follower, &sandboxes).await;
}

#[tokio::test]
async fn a_sled_folder_that_is_missing_damaged_or_old_is_rebuilt() {
    let mut nodes = Nodes::start(1, 10);
    nodes.worker("w", 100).await;
    let sled = nodes.configs[0].dir.join("catalog.sled");
    let old = nodes.configs[0].dir.join("old");
    let overwrite = |file: &str, from: fn(usize) -> usize| {
        let mut bytes = fs::read(sled.join(file)).unwrap();
        let from = from(bytes.iter().rposition(|byte| *byte != 0).unwrap());
        bytes[from..].iter_mut().take(200).for_each(|byte| *byte ^= 0x5a);
        fs::write(sled.join(file), bytes).unwrap();
    };
    let damages: [&dyn Fn(); 5] = [
        &|| fs::rename(&sled, &old).unwrap(),
        &|| overwrite("db", |_| 0),
        &|| overwrite("db", |used| used / 2),
        &|| overwrite("conf", |_| 0),
        &|| fs::remove_dir_all(&sled).and_then(|()| fs::rename(&old, &sled)).unwrap(),
    ];
    for (round, damage) in (1..).zip(damages) {
        nodes.create(13).await;
        let before = nodes.list().await;
        assert_eq!(before.len(), round * 13);
        nodes.stop(0);
        damage();
        nodes.resume(0);
        assert_eq!(nodes.list().await, before);
    }
}

#[tokio::test]
async fn without_a_quorum_a_leader_only_locates_and_no_worker_is_blamed() {
    let mut nodes = Nodes::start(3, 1000);
    let caller = nodes.worker_without_renewals("w", 10).await;
    let known = nodes.client.create(create()).await.unwrap();
    let leader = nodes.leader().await;
    let followers = [(leader + 1) % 3, (leader + 2) % 3];
    followers.into_iter().for_each(|node| nodes.stop(node));

    let direct = || nodes.direct(leader);
    let mut as_worker = control_client::ControlClient::new(nodes.channel("worker:w", leader));
    let unknown = Get { id: "unknown".parse().unwrap() };
    let no_template = Create { template: "absent".parse().unwrap(), ..create() };
    let poll = Poll { caller, after: known.revision, tag: None };
    let refusals = tokio::join!(
        async { direct().create(create()).await.unwrap().into_inner().err() },
        async { direct().create(no_template).await.unwrap().into_inner().err() },
        async { direct().get(unknown.clone()).await.unwrap().into_inner().err() },
        async { direct().locate(unknown.clone()).await.unwrap().into_inner().err() },
        async { as_worker.poll(poll).await.unwrap().into_inner().err() },
    );
    for refusal in <[_; 5]>::from(refusals) {
        assert_eq!(refusal, Some(Refusal::NotLeader { leader: None }));
    }
    nodes.wait_until_it_has(leader, std::slice::from_ref(&known.sandbox)).await;

    tokio::time::sleep(LEASE).await;
    followers.into_iter().for_each(|node| nodes.resume(node));
    assert!(!nodes.client.create(create()).await.unwrap().worker_silent);
}

#[tokio::test]
async fn a_create_with_a_key_is_found_again_after_its_reply_and_its_leader_are_lost() {
    let mut nodes = Nodes::start(3, 1000);
    let caller = nodes.worker("w", 4).await;
    let keyed = Create { made_by: Some(7), ..create() };
    let leader = nodes.leader().await;
    let idle = nodes.assignment(&caller, Revision(0)).await.revision;
    let mut direct = nodes.direct(leader);
    let request = keyed.clone();
    let unheard = tokio::spawn(async move { drop(direct.create(request).await) });
    let ordered = nodes.assignment(&caller, idle).await;
    unheard.abort();
    nodes.stop(leader);

    let again = nodes.client.create(keyed.clone()).await.unwrap();
    assert_eq!((&again.sandbox.id, again.revision), (&ordered.runs[0].sandbox, ordered.revision));
    let other = nodes.client.create(Create { made_by: Some(8), ..keyed }).await;
    assert_eq!(rejection(other), Rejection::KeyReused);
    assert_eq!(nodes.list().await, [again]);
}
