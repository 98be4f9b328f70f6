//! Pause and resume, with the test in the workers' place.

use std::sync::Arc;
use std::time::Duration;

use forkyard_catalog::{EndReason, Rejection, Sandbox, State};
use forkyard_model::limits::FOREVER;
use forkyard_model::*;
use forkyard_rpc::control::*;

use crate::harness::*;

async fn order_pause(nodes: &Nodes, sandbox: &Sandbox) -> AwaitSnapshot {
    let id = sandbox.id.clone();
    let snapshot = SnapshotId(rand::random());
    let pause = Pause { id: id.clone(), snapshot, contents: Contents::Everything };
    for _ in 0..2 {
        nodes.client.pause(pause.clone()).await.unwrap();
    }
    AwaitSnapshot { source: id, snapshot }
}

fn resume(sandbox: &Sandbox, request: u64) -> Resume {
    let id = sandbox.id.clone();
    let token = sandbox.token;
    let contents = Contents::Everything;
    let placement = Placement::Auto;
    Resume {
        id,
        token,
        request,
        lifetime: FOREVER,
        contents,
        size: Default::default(),
        placement,
        max_run: None,
    }
}

#[tokio::test]
async fn those_who_wait_for_a_pause_hear_of_it_from_the_next_leader() {
    let mut nodes = Nodes::start(3, 1000);
    let home = nodes.worker("home", 1).await;
    let sandbox = nodes.create(1).await.remove(0);
    let order = order_pause(&nodes, &sandbox).await;
    let client = nodes.client.clone();
    let snapshot = order.snapshot;
    let get = Get { id: sandbox.id.clone() };
    let waiting =
        tokio::spawn(
            async move { tokio::join!(client.await_snapshot(order), client.settled(get)) },
        );
    let refused = rejection(nodes.client.resume(resume(&sandbox, 1)).await);
    assert_eq!(refused, Rejection::Pausing(sandbox.id.clone()));

    nodes.stop(nodes.leader().await);
    nodes.publish(&home, snapshot).await;
    let (durable, settled) = waiting.await.unwrap();
    assert_eq!(durable.unwrap().unwrap().exclusive_bytes, 100);
    assert!(settled.unwrap().unwrap().sandbox.is_paused());

    // The sandbox's room is given to another, so it resumes elsewhere.
    nodes.create(1).await;
    nodes.worker("away", 1).await;
    let run = nodes.client.resume(resume(&sandbox, 2)).await.unwrap().sandbox;
    assert_eq!((run.worker.as_str(), run.epoch, run.snapshot), ("away", Epoch(2), snapshot));
    assert_eq!((run.token, run.last_request, run.deadline), (sandbox.token, 2, UnixMillis::NEVER));
    for request in [2, 3] {
        assert_eq!(nodes.client.resume(resume(&sandbox, request)).await.unwrap().sandbox, run);
    }
}

#[tokio::test]
async fn a_failed_upload_is_reported_to_whoever_waits() {
    let nodes = Nodes::start(1, 1000);
    let caller = nodes.worker("w", 1).await;
    let sandbox = nodes.create(1).await.remove(0);
    let order = order_pause(&nodes, &sandbox).await;
    let worker = nodes.as_worker(&caller.worker);
    let abandon = Abandon { caller, snapshot: order.snapshot, reason: "the store is full".into() };
    let (outcome, settled, abandoned) = tokio::join!(
        nodes.client.await_snapshot(order),
        nodes.client.settled(Get { id: sandbox.id }),
        worker.abandon(abandon)
    );
    abandoned.unwrap();
    assert_eq!(rejection(outcome), Rejection::NotCaptured("the store is full".into()));
    assert_eq!(settled.unwrap().unwrap().sandbox.state, State::Running);
}

#[tokio::test]
async fn a_restart_keeps_a_resumed_sandbox_only_if_no_leader_can_have_sent_its_run() {
    let mut nodes = Nodes::start(1, 1000);
    for (polled, new_leader) in [(false, false), (true, false), (true, true)] {
        let caller = nodes.worker("w", 1).await;
        let sandbox = nodes.create(1).await.remove(0);
        let snapshot = order_pause(&nodes, &sandbox).await.snapshot;
        nodes.publish(&caller, snapshot).await;
        nodes.assignment(&caller, Revision(0)).await;
        nodes.client.resume(resume(&sandbox, 1)).await.unwrap();
        if polled {
            nodes.assignment(&caller, Revision(0)).await;
        }
        if new_leader {
            nodes.stop(0);
            nodes.resume(0);
        }
        nodes.worker_without_renewals("w", 1).await;
        let after = nodes.client.get(Get { id: sandbox.id.clone() }).await;
        if polled {
            let reason = EndReason::WorkerRestarted(caller.worker);
            assert_eq!(rejection(after), Rejection::Ended { id: sandbox.id, reason });
        } else {
            let after = after.unwrap().sandbox;
            assert!(after.is_paused() && after.snapshot == snapshot);
        }
    }
}

#[tokio::test]
async fn no_request_takes_a_sandbox_past_the_cap_on_running_until_it_has_been_paused() {
    let nodes = Nodes::start(1, 1000);
    let caller = nodes.worker("w", 1).await;
    let sandbox = nodes.create(1).await.remove(0);
    let id = sandbox.id.clone();
    let hour = Duration::from_secs(3600);
    let longer = SetTimeout { id, lifetime: hour * 2, only_later: false, max_run: Some(hour) };
    let connect = |request| Resume { max_run: Some(hour), ..resume(&sandbox, request) };
    let set = nodes.client.set_timeout(longer.clone()).await.unwrap().sandbox;
    let connected = nodes.client.resume(connect(1)).await.unwrap().sandbox;
    assert_eq!([set.deadline, connected.deadline], [sandbox.started_at + hour; 2]);

    nodes.publish(&caller, order_pause(&nodes, &sandbox).await.snapshot).await;
    let State::Paused { since } = nodes.list().await[0].sandbox.state else { panic!("it runs") };
    nodes.client.resume(connect(2)).await.unwrap();
    assert!(nodes.client.set_timeout(longer).await.unwrap().sandbox.deadline >= since + hour);
}

#[tokio::test]
async fn the_leader_pauses_on_timeout_and_ends_what_is_past_its_retention() {
    let nodes = Nodes::start(1, 1000);
    let caller = nodes.worker("w", 1).await;
    let brief = Duration::from_millis(100);
    let policy = Policy { on_timeout: OnTimeout::Pause(Contents::Everything), ..Policy::default() };
    let spec = Arc::new(Spec { policy, ..Spec::default() });
    let id =
        nodes.client.create(Create { spec, lifetime: brief, ..create() }).await.unwrap().sandbox.id;
    let order =
        eventually(async || nodes.assignment(&caller, Revision(0)).await.captures.pop()).await;
    nodes.publish(&caller, order.snapshot).await;
    assert!(nodes.list().await[0].sandbox.is_paused());

    let settings = vec![Setting::Retention(Some(brief))];
    // The answer is the ending itself if the retention has passed by now.
    _ = nodes.client.set_policy(SetPolicy { id: id.clone(), settings }).await;
    let why = eventually(async || nodes.client.get(Get { id: id.clone() }).await.err()).await;
    assert_eq!(
        why.to_string(),
        Rejection::Ended { id, reason: EndReason::RetentionPassed }.to_string()
    );
}
