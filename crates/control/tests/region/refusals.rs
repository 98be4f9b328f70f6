//! Wrong settings, callers and requests.

use std::sync::Arc;
use std::time::Duration;

use forkyard_catalog::{Filter, Rejection};
use forkyard_control::{Config, Peer, run};
use forkyard_model::limits::MAX_LIFETIME;
use forkyard_model::{Placement, Revision, Spec};
use forkyard_rpc::control::*;
use forkyard_rpc::raft::{Envelope, raft_client::RaftClient};
use forkyard_rpc::{ControlError, chain};
use serde::Serialize;

use crate::harness::*;

async fn refuses(config: Config, words: &str) {
    let error = chain(&run(config, Default::default()).await.unwrap_err());
    assert!(error.contains(words), "{error}");
}

#[tokio::test]
async fn wrong_settings_name_the_cause() {
    let mut nodes = Nodes::start(1, 1000);
    nodes.leader().await;
    let good = nodes.configs[0].clone();
    let peer = |id: u64| Peer { id, address: format!("{}:{id}", good.listen.ip()) };
    let with = |peers: &[Peer]| Config { peers: peers.to_vec(), ..good.clone() };

    let elsewhere = |config| Config { dir: good.dir.with_file_name("elsewhere"), ..config };
    refuses(elsewhere(good.clone()), "stop whatever uses that port").await;
    let listen = (good.listen.ip(), 0).into();
    refuses(Config { listen, ..good.clone() }, "another control node is using").await;
    nodes.stop(0);
    refuses(with(&[peer(2)]), "node 1 is not in `peers`").await;
    refuses(with(&[peer(1), peer(1)]), "list each node once").await;
    refuses(elsewhere(with(&[peer(1), peer(2)])), "list 1, 3 or 5").await;
    refuses(with(&[Peer { id: 1, address: "localhost".into() }]), "expected host:port").await;
    refuses(with(&[peer(1), peer(2), peer(3)]), "was formed by nodes {1}").await;
    refuses(Config { id: 2, ..with(&[peer(2)]) }, "belongs to control node 1, not 2").await;
    refuses(Config { compact_every: 0, ..good.clone() }, "`compact_every` is 0").await;
    let node_certificate = good.node_certificate.with_file_name("gateway.pem");
    refuses(Config { node_certificate, ..good.clone() }, "not of a control node").await;
    std::fs::write(good.dir.join("raft.redb"), [7; 8192]).unwrap();
    refuses(good, "cannot open raft.redb").await;
}

#[tokio::test]
async fn a_worker_of_another_cluster_or_an_old_incarnation_is_refused() {
    let nodes = Nodes::start(1, 1000);
    let old = nodes.worker_without_renewals("w", 4).await;
    let client = nodes.as_worker(&old.worker);
    let cluster = ClusterId([9; 16]);
    let caller = Caller { cluster, ..old.clone() };
    for refusal in [
        client.register(Register { offer: offer("w", 4), cluster }).await.err(),
        client
            .renew(Renew { caller: caller.clone(), cached: None, refusing: None, memory: None })
            .await
            .err(),
        client.poll(Poll::first(caller)).await.err(),
    ] {
        assert!(matches!(refusal, Some(ControlError::OtherCluster(_))), "{refusal:?}");
    }

    let waiting = client.poll(Poll { caller: old.clone(), after: Revision(u64::MAX), tag: None });
    let (waiting, _) = tokio::join!(waiting, nodes.worker_without_renewals("w", 4));
    let superseded = Rejection::Superseded(old.worker.clone());
    assert_eq!(rejection(waiting), superseded);
    assert_eq!(
        rejection(
            client.renew(Renew { caller: old, cached: None, refusing: None, memory: None }).await
        ),
        superseded
    );
}

#[tokio::test]
async fn requests_past_a_limit_leave_nothing_behind() {
    let nodes = Nodes::start(1, 1000);
    nodes.worker("w", 4).await;
    let client = &nodes.client;
    let parent = nodes.create(1).await.remove(0);
    let spec = Arc::new(Spec {
        env: [("A=B".into(), forkyard_model::Sealed(vec![]))].into(),
        ..Spec::default()
    });
    let too_long = Fork { lifetime: MAX_LIFETIME * 2, ..fork(&parent, 1, Placement::Auto) };
    for why in [
        rejection(client.create(Create { spec, ..create() }).await),
        rejection(client.create(Create { lifetime: Duration::ZERO, ..create() }).await),
        rejection(client.fork(too_long).await),
        rejection(client.list(List { filter: Filter::default(), limit: 0 }).await),
    ] {
        assert!(matches!(why, Rejection::Invalid(_)), "{why:?}");
    }
    for width in [0, 1001] {
        let why = rejection(client.fork(fork(&parent, width, Placement::Auto)).await);
        assert_eq!(why, Rejection::ForkWidth(width));
    }
    assert_eq!(nodes.list().await.len(), 1);
}

#[tokio::test]
async fn a_misaddressed_append_is_refused_and_an_unknown_entry_stops_the_node() {
    #[derive(Serialize)]
    struct Addressed {
        to: u64,
        cluster: ClusterId,
        body: Append,
    }
    #[derive(Serialize)]
    struct Append {
        vote: (u64, u64, bool),
        entries: [serde_bytes::ByteBuf; 1],
    }
    let mut nodes = Nodes::start(1, 1000);
    let ours = nodes.client.region(()).await.unwrap().cluster;
    let channel = nodes.channel("control", 0);
    let append = async |to, cluster| {
        let body = Append { vote: (9, 2, true), entries: [vec![2, 0x80].into()] };
        let mut bytes = vec![1];
        rmp_serde::encode::write_named(&mut bytes, &Addressed { to, cluster, body }).unwrap();
        RaftClient::new(channel.clone()).append(Envelope(bytes)).await.unwrap_err()
    };
    assert!(append(2, ours).await.message().contains("node 1, not 2"));
    assert!(append(1, ClusterId([9; 16])).await.message().contains("correct `peers`"));
    nodes.leader().await;

    append(1, ours).await;
    let error = chain(&nodes.failure(0).await);
    assert!(error.contains("format version 2") && error.contains("upgrade"), "{error}");
}
