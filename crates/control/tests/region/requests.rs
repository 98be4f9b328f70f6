//! What the service does while all is well.

use std::time::{Duration, SystemTime};

use forkyard_catalog::{EndReason, Rejection, SnapshotLocation};
use forkyard_model::{Epoch, Placement, Revision, UnixMillis};
use forkyard_rpc::Assignments;
use forkyard_rpc::control::*;
use futures::future::join_all;

use crate::harness::*;

#[tokio::test]
async fn a_fork_across_workers_is_one_entry_and_wakes_both() {
    let nodes = Nodes::start(3, 1000);
    let home = nodes.worker("home", 4).await;
    let away = nodes.worker("away", 4).await;
    let create = Create { placement: Placement::SameHost, ..create() };
    let parent = nodes.client.create(create).await.unwrap();

    let fork = fork(&parent.sandbox, 2, Placement::OtherHost);
    let (at_home, at_away, children) = tokio::join!(
        nodes.assignment(&home, parent.revision),
        nodes.assignment(&away, parent.revision),
        nodes.client.fork(fork.clone())
    );
    let child = children.unwrap().remove(1).unwrap();
    assert_eq!((&child.sandbox.id, &child.origin), (&fork.children[1].id, &home.worker));
    assert_eq!((at_home.revision, at_away.revision), (child.revision, child.revision));
    assert!(at_home.captures[0].publish);
    assert_eq!(
        at_away
            .runs
            .iter()
            .map(|run| run.snapshot_location == SnapshotLocation::Store)
            .collect::<Vec<_>>(),
        [false; 2]
    );

    let lender = nodes.as_worker(&home.worker);
    let publish = Publish { caller: home, snapshot: fork.snapshot, layers: vec![] };
    let (at_away, published) =
        tokio::join!(nodes.assignment(&away, child.revision), lender.publish(publish));
    published.unwrap();
    assert_eq!(
        at_away
            .runs
            .iter()
            .map(|run| run.snapshot_location == SnapshotLocation::Store)
            .collect::<Vec<_>>(),
        [true; 2]
    );
}

#[tokio::test]
async fn a_repeat_gets_the_same_answer_even_with_no_room_left() {
    let nodes = Nodes::start(1, 1000);
    nodes.worker("a", 1).await;
    nodes.worker("b", 2).await;
    let client = &nodes.client;
    let create = create();
    let created = client.create(create.clone()).await.unwrap().sandbox;
    let replace =
        Replace { id: created.id.clone(), epoch: created.epoch, placement: Placement::Auto };
    let moved = client.replace(replace.clone()).await.unwrap().sandbox;
    assert_eq!((moved.worker.as_str(), moved.epoch), ("b", Epoch(2)));
    let fork = fork(&moved, 2, Placement::Auto);
    let children = client.fork(fork.clone()).await.unwrap();

    assert_eq!(client.create(create).await.unwrap().sandbox, moved);
    assert_eq!(client.replace(replace).await.unwrap().sandbox, moved);
    assert_eq!(client.fork(fork.clone()).await.unwrap(), children);

    let id = fork.children[0].id.clone();
    let kill = |request| End { id: id.clone(), epoch: None, reason: EndReason::Killed { request } };
    client.end(kill(1)).await.unwrap();
    client.end(kill(1)).await.unwrap();
    assert!(matches!(rejection(client.end(kill(2)).await), Rejection::Ended { .. }));
    let again = client.fork(fork).await.unwrap();
    assert!(matches!(again[..], [Err(Rejection::Ended { .. }), Ok(_)]));
}

#[tokio::test]
async fn creates_that_race_fill_every_worker_and_no_more() {
    let nodes = Nodes::start(1, 1000);
    for name in ["a", "b", "c"] {
        nodes.worker(name, 4).await;
    }
    let outcomes = join_all((0..20).map(|_| nodes.client.create(create()))).await;
    let refused: Vec<_> = outcomes.into_iter().filter(Result::is_err).map(rejection).collect();
    assert_eq!((nodes.list().await.len(), refused.len()), (12, 8));
    assert!(refused.iter().all(|why| matches!(why, Rejection::NoCapacity(_))), "{refused:?}");
}

#[tokio::test]
async fn a_sandbox_ends_at_its_deadline() {
    let nodes = Nodes::start(3, 1000);
    let caller = nodes.worker("w", 4).await;
    let sandboxes = nodes.create(2).await;
    let shorten = |index: usize, only_later| {
        let id = sandboxes[index].id.clone();
        let lifetime = Duration::from_secs(2);
        nodes.client.set_timeout(SetTimeout { id, lifetime, only_later, max_run: None })
    };
    assert_eq!(shorten(0, true).await.unwrap().sandbox, sandboxes[0]);
    let doomed = shorten(1, false).await.unwrap();

    let left = nodes.assignment(&caller, doomed.revision).await;
    assert!(UnixMillis::from(SystemTime::now()) >= doomed.sandbox.deadline);
    assert_eq!(left.runs.iter().map(|run| &run.sandbox).collect::<Vec<_>>(), [&sandboxes[0].id]);
    let id = doomed.sandbox.id;
    let why = rejection(nodes.client.get(Get { id: id.clone() }).await);
    assert_eq!(why, Rejection::Ended { id, reason: EndReason::TimedOut });
}

#[tokio::test]
async fn a_worker_is_silent_from_when_its_lease_lapses_until_it_renews() {
    let nodes = Nodes::start(1, 1000);
    let caller = nodes.worker_without_renewals("w", 4).await;
    let parent = nodes.create(1).await.remove(0);
    let silent = async || nodes.list().await[0].worker_silent;
    eventually(async || silent().await.then_some(())).await;
    let refused = rejection(nodes.client.fork(fork(&parent, 1, Placement::Auto)).await);
    assert_eq!(refused, Rejection::WorkerSilent(caller.worker.clone()));

    nodes
        .as_worker(&caller.worker)
        .renew(Renew { caller, cached: None, refusing: None, memory: None })
        .await
        .unwrap();
    eventually(async || (!silent().await).then_some(())).await;
}

#[tokio::test]
async fn a_worker_is_sent_only_what_has_changed_since_news_that_the_leader_remembers() {
    let nodes = Nodes::start(1, 1000);
    let caller = nodes.worker("w", 8).await;
    let worker = nodes.as_worker(&caller.worker);
    let mut followed = Assignments::new(worker.clone(), caller.clone());
    nodes.create(3).await;
    assert_eq!(followed.next().await.unwrap().runs.len(), 3);
    nodes.create(1).await;
    assert_eq!(*followed.next().await.unwrap(), nodes.assignment(&caller, Revision(0)).await);

    let first = worker.poll(Poll::first(caller.clone())).await.unwrap().unwrap();
    nodes.create(1).await;
    let poll = Poll { caller, after: first.update.assignment.revision, tag: Some(first.tag) };
    // The second poll is a retry, as after an answer that was lost.
    for runs_sent in [1, 5] {
        let news = worker.poll(poll.clone()).await.unwrap().unwrap();
        assert_eq!(news.update.assignment.runs.len(), runs_sent);
    }
}
