//! What each role may call, and that a worker cannot act for another.

use forkyard_catalog::{EndReason, Rejection};
use forkyard_model::{Epoch, Placement};
use forkyard_rpc::control::*;
use forkyard_rpc::operator::Detail;
use forkyard_rpc::operator::operator_client::OperatorClient;
use forkyard_rpc::raft::{Envelope, raft_client::RaftClient};
use tonic::Code;

use crate::harness::*;

#[tokio::test]
async fn a_call_is_refused_to_the_roles_that_do_not_need_it() {
    let nodes = Nodes::start(1, 1000);
    let caller = nodes.worker("w", 4).await;
    let gateway = &nodes.client;
    let worker = nodes.as_worker(&caller.worker);
    let id = nodes.create(1).await.remove(0).id;
    for (why, words) in [
        (rejection(worker.create(create()).await), "only a gateway node may call Control/Create"),
        (rejection(worker.get(Get { id }).await), "the caller is worker:w"),
        (rejection(worker.overview(()).await), "only a gateway"),
        (rejection(worker.remove_control(1).await), "only a gateway"),
        (rejection(gateway.poll(Poll::first(caller)).await), "only a worker"),
    ] {
        assert!(why.to_string().contains(words), "{why}");
    }
    for node in ["gateway", "worker:w"] {
        let vote = RaftClient::new(nodes.channel(node, 0)).vote(Envelope(vec![])).await;
        assert_eq!(vote.unwrap_err().code(), Code::PermissionDenied);
    }
    let mut operator = OperatorClient::new(nodes.channel("worker:w", 0));
    assert_eq!(operator.report(Detail::Full).await.unwrap_err().code(), Code::PermissionDenied);
    assert!(operator.report(Detail::Brief).await.unwrap().into_inner().workers.is_empty());
}

#[tokio::test]
async fn a_certificate_is_renewed_for_a_gateway_and_for_a_worker_while_it_is_in_the_region() {
    let nodes = Nodes::start(1, 1000);
    let name = nodes.worker("w", 4).await.worker;
    let names = |renewal: Vec<u8>, node: &str| {
        let uri = format!("forkyard:{node}");
        renewal.windows(uri.len()).any(|it| it == uri.as_bytes())
    };
    assert!(names(nodes.client.renewal().await.unwrap(), "gateway:gateway"));
    assert!(names(nodes.as_worker(&name).renewal().await.unwrap(), "worker:w"));
    let stranger = nodes.as_worker(&"retired".parse().unwrap());
    assert!(stranger.renewal().await.unwrap_err().contains("retired is not in this region"));
}

#[tokio::test]
async fn a_worker_speaks_only_as_itself_and_of_what_is_its_own() {
    let nodes = Nodes::start(1, 1000);
    let victim = nodes.worker("victim", 4).await;
    let sandbox = nodes.create(1).await.remove(0);
    let own = nodes.worker("other", 4).await;
    let other = nodes.as_worker(&own.worker);
    let cluster = own.cluster;
    let order = fork(&sandbox, 1, Placement::OtherHost);
    let snapshot = order.snapshot;
    nodes.client.fork(order).await.unwrap();

    let caller = || victim.clone();
    let register = Register { offer: offer("victim", 4), cluster };
    let release_holds = ReleaseHolds {
        caller: caller(),
        applied: Default::default(),
        in_use: [].into(),
        only_layers: vec![],
        cached: vec![],
    };
    for why in [
        rejection(other.incarnation(victim.worker.clone()).await),
        rejection(other.enlist(Enlist { register, replaces: Some(victim.incarnation) }).await),
        rejection(
            other
                .renew(Renew { caller: caller(), cached: None, refusing: None, memory: None })
                .await,
        ),
        rejection(other.poll(Poll::first(caller())).await),
        rejection(other.release_holds(release_holds).await),
        rejection(other.hold_snapshot(HoldSnapshot { caller: caller(), snapshot }).await),
        rejection(other.publish(Publish { caller: caller(), snapshot, layers: vec![] }).await),
    ] {
        assert!(why.to_string().contains("not that of worker victim"), "{why}");
    }
    let caller = Caller { incarnation: victim.incarnation, ..own };
    let abandon = Abandon { caller, snapshot, reason: String::new() };
    assert_eq!(rejection(other.abandon(abandon).await), Rejection::OrderClosed(snapshot));

    let id = &sandbox.id;
    let epoch = Some(sandbox.epoch);
    let owner = nodes.as_worker(&victim.worker);
    let failed = |epoch| End { id: id.clone(), epoch, reason: EndReason::Failed("no".into()) };
    for (worker, epoch) in
        [(&other, epoch), (&other, None), (&owner, None), (&owner, Some(Epoch(9)))]
    {
        assert_eq!(rejection(worker.end(failed(epoch)).await), Rejection::StaleEpoch(id.clone()));
    }
    let kill = End { reason: EndReason::Killed { request: 1 }, ..failed(epoch) };
    assert!(matches!(rejection(owner.end(kill).await), Rejection::Invalid(_)));
    assert_eq!(nodes.list().await.len(), 2);
    owner.end(failed(epoch)).await.unwrap();
    let gone = rejection(nodes.client.get(Get { id: id.clone() }).await);
    assert!(matches!(gone, Rejection::Ended { .. }));
}
