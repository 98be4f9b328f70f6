//! Control nodes that are added and removed while the region serves.

use std::fs;

use forkyard_catalog::FORMAT_LEVEL;
use forkyard_control::Error;
use forkyard_rpc::Leader;
use forkyard_rpc::operator::*;
use redb::{ReadableDatabase, ReadableTable, TableDefinition};

use crate::harness::*;

fn addition(nodes: &Nodes, node: usize) -> Add {
    Add { id: nodes.configs[node].id, address: nodes.configs[node].listen.to_string() }
}

pub async fn add(nodes: &Nodes, node: usize) -> Added {
    // A full report would hash the catalog at each attempt, while the node is trying to catch up.
    let channel = nodes.channel("gateway", node);
    eventually(async || ask(channel.clone(), Detail::Brief, HOUR).await.ok()).await;
    nodes.client.add_control(addition(nodes, node)).await.unwrap()
}

async fn remove(nodes: &Nodes, node: usize) -> Removed {
    nodes.client.remove_control(nodes.configs[node].id).await.unwrap()
}

/// Waits until `those` nodes have one catalog, and are the voters.
pub async fn agree(nodes: &Nodes, those: &[usize]) -> Digest {
    let voters: Vec<_> = those.iter().map(|node| (nodes.configs[*node].id, true)).collect();
    eventually(async || {
        let reports = futures::future::join_all(those.iter().map(|node| nodes.report(*node))).await;
        let digest = reports[0].digest?;
        for Report { digest: theirs, members, filling, .. } in reports {
            let members: Vec<_> = members.iter().map(|member| (member.id, member.votes)).collect();
            (theirs?.index == digest.index && members == voters && !filling).then_some(())?;
            assert_eq!(theirs, Some(digest));
        }
        Some(digest)
    })
    .await
}

#[tokio::test]
async fn every_node_is_replaced_while_sandboxes_are_made_and_an_idle_client_keeps_up() {
    let mut nodes = Nodes::start(3, 10);
    nodes.worker("w", 100_000).await;
    let idle =
        Leader::new(&[nodes.configs[0].listen.to_string()], &nodes.credentials("gateway")).unwrap();
    let mut made = nodes.create(25).await;
    let before = agree(&nodes, &[0, 1, 2]).await;
    let client = nodes.client.clone();
    let (stop, mut stopped) = tokio::sync::oneshot::channel();
    let load = tokio::spawn(async move {
        while stopped.try_recv().is_err() {
            made.push(client.create(create()).await.unwrap().sandbox);
            tokio::time::sleep(std::time::Duration::from_millis(20)).await;
        }
        made
    });

    let leader = nodes.leader().await;
    let dead = (leader + 1) % 3;
    let follower = (leader + 2) % 3;
    nodes.stop(dead);
    let absent = [nodes.configs[dead].id].into();
    let id = nodes.configs[follower].id;
    assert_eq!(remove(&nodes, follower).await, Err(MembershipError::NoQuorum { id, absent }));
    for old in [dead, follower, leader] {
        let new = nodes.joining_node();
        for _ in 0..2 {
            assert_eq!(add(&nodes, new).await, Ok(true));
            assert_eq!(remove(&nodes, old).await, Ok(()));
        }
        if old == dead {
            nodes.resume(dead);
        }
        assert!(matches!(nodes.failure(old).await, Error::Removed(_)));
    }
    stop.send(()).unwrap();
    let made = load.await.unwrap();
    assert_ne!(agree(&nodes, &[3, 4, 5]).await.bytes, before.bytes);
    nodes.wait_until_it_has(5, &made).await;

    // No node has the others in `peers`, and no client has any of them in its config.
    nodes.stop_all();
    [4, 5].into_iter().for_each(|node| nodes.resume(node));
    idle.create(create()).await.unwrap();
    assert_eq!(nodes.list().await.len(), made.len() + 1);
}

#[tokio::test]
async fn a_change_that_is_not_safe_is_refused_with_its_reason() {
    let mut nodes = Nodes::start(1, 1000);
    let mut other = Nodes::start(3, 1000);
    let client = nodes.client.clone();
    let refusal = async |id, address: &str| {
        client.add_control(Add { id, address: address.into() }).await.unwrap().unwrap_err()
    };
    let new = nodes.joining_node();
    assert_eq!(nodes.report(new).await.last_index, None);
    let Add { address, .. } = addition(&nodes, new);
    assert_eq!(remove(&nodes, 0).await, Err(MembershipError::LastVoter(1)));
    assert_eq!(remove(&nodes, new).await, Err(MembershipError::NoSuchNode(2)));
    assert!(matches!(refusal(2, "nowhere").await, MembershipError::Address(_)));
    assert!(matches!(
        refusal(3, &address).await,
        MembershipError::OtherNode { found: 2, id: 3, .. }
    ));
    let unused = format!("{}:1", nodes.configs[0].listen.ip());
    assert!(matches!(refusal(2, &unused).await, MembershipError::Unreachable { .. }));
    agree(&other, &[0, 1, 2]).await;
    let stranger = addition(&other, 1).address;
    assert!(refusal(2, &stranger).await.to_string().contains("from another CA"));
    // The other region's node gets this region's certificate, as if the two shared a CA.
    other.stop(1);
    other.configs[1].node_certificate = nodes.configs[0].node_certificate.clone();
    other.resume(1);
    let reached = async || {
        Some(refusal(2, &stranger).await)
            .filter(|why| !matches!(why, MembershipError::Unreachable { .. }))
    };
    assert!(matches!(eventually(reached).await, MembershipError::OtherRegion(_)));
    agree(&nodes, &[0]).await;

    assert_eq!(add(&nodes, new).await, Ok(true));
    let twin = nodes.joining_node_with_id(2);
    assert_eq!(add(&nodes, twin).await, Err(MembershipError::IdUsed(2)));
    let levels = Levels { before: FORMAT_LEVEL, after: FORMAT_LEVEL };
    assert_eq!(client.upgrade(()).await.unwrap(), Ok(levels));
    assert_eq!(remove(&nodes, new).await, Ok(()));
    assert!(matches!(nodes.failure(new).await, Error::Removed(2)));
    assert_eq!(add(&nodes, twin).await, Err(MembershipError::IdUsed(2)));
    agree(&nodes, &[0]).await;
}

#[tokio::test]
async fn a_node_whose_folder_was_emptied_helps_elect_no_node_that_lacks_a_write() {
    let mut nodes = Nodes::start(3, 1000);
    nodes.worker("w", 10).await;
    agree(&nodes, &[0, 1, 2]).await;
    let leader = nodes.leader().await;
    let behind = (leader + 1) % 3;
    let emptied = (leader + 2) % 3;
    nodes.stop(behind);
    let made = nodes.create(1).await;
    let why = nodes.client.upgrade(()).await.unwrap().unwrap_err().to_string();
    assert!(why.contains(&format!("control node {} does not answer", behind + 1)), "{why}");
    nodes.stop_all();
    fs::remove_dir_all(&nodes.configs[emptied].dir).unwrap();

    // No other node answers the emptied one, so for all that it can tell the region is new.
    nodes.resume(emptied);
    assert!(nodes.report(emptied).await.filling);
    nodes.stop(emptied);
    copy_first_entries(&nodes, leader, emptied);

    nodes.resume(behind);
    let term = nodes.report(behind).await.term;
    nodes.resume(emptied);
    let restarted = nodes.report(emptied).await;
    assert!(restarted.filling && restarted.last_index == Some(2));
    // This is time enough for an election.
    tokio::time::sleep(std::time::Duration::from_secs(3)).await;
    assert_eq!(nodes.report(behind).await.term, term);

    nodes.resume(leader);
    agree(&nodes, &[0, 1, 2]).await;
    nodes.wait_until_it_has(emptied, &made).await;
}

/// Leaves a stopped node as a crash after its first append would.
fn copy_first_entries(nodes: &Nodes, from: usize, to: usize) {
    let open =
        |node: usize| redb::Database::open(nodes.configs[node].dir.join("raft.redb")).unwrap();
    let from = open(from);
    let to = open(to);
    let log = TableDefinition::<u64, &[u8]>::new("log");
    let entries = from.begin_read().unwrap().open_table(log).unwrap();
    let write = to.begin_write().unwrap();
    for (index, entry) in entries.iter().unwrap().flatten().take(3) {
        write.open_table(log).unwrap().insert(index.value(), entry.value()).unwrap();
    }
    write.commit().unwrap();
}

#[tokio::test]
async fn a_node_whose_folder_was_emptied_gives_no_quorum_to_a_leader_that_may_be_deposed() {
    let mut nodes = Nodes::start(3, 1000);
    let leader = nodes.leader().await;
    let absent = (leader + 1) % 3;
    let emptied = (leader + 2) % 3;
    // For all that the others can tell, these two have elected a leader of their own.
    nodes.stop(absent);
    nodes.stop(emptied);
    fs::remove_dir_all(&nodes.configs[emptied].dir).unwrap();
    // The node has no `peers`, like one that was added later.
    nodes.configs[emptied].peers = vec![];
    nodes.configs[emptied].join = true;
    nodes.resume(emptied);
    // This is time enough for several heartbeats.
    tokio::time::sleep(std::time::Duration::from_secs(2)).await;
    assert_eq!(nodes.report(emptied).await.last_index, None);
    nodes.resume(absent);
    agree(&nodes, &[0, 1, 2]).await;
}

#[tokio::test]
async fn a_lone_founder_whose_region_has_grown_founds_no_other_when_it_is_emptied() {
    let mut nodes = Nodes::start(1, 1000);
    let cluster = nodes.client.region(()).await.unwrap().cluster;
    for _ in 0..2 {
        let new = nodes.joining_node();
        assert_eq!(add(&nodes, new).await, Ok(true));
    }
    nodes.stop(0);
    fs::remove_dir_all(&nodes.configs[0].dir).unwrap();
    nodes.resume(0);
    agree(&nodes, &[0, 1, 2]).await;
    assert_eq!(nodes.report(0).await.cluster, Some(cluster));
}
