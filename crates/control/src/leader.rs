//! The loops that run while this node leads. They name a new region, check leases, act on
//! deadlines, rotate keys, move sandboxes, store their stories, back the catalog up and collect the
//! store.
//!
//! This module alone begins and ends a [`Leadership`]. When a loop finds the quorum lost, all the
//! loops are dropped, and the next leadership starts them afresh from the catalog.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use forkyard_catalog::{Command, FORMAT_LEVEL};
use forkyard_model::{ClusterId, SnapshotId};
use forkyard_rpc::control::{Answer, Refusal};
use openraft::async_runtime::WatchReceiver;
use openraft::metrics::RaftServerMetrics;
use tokio::time::{Instant, sleep, timeout};

use crate::backups::back_up_when_due;
use crate::collection::collect;
use crate::context::RequestContext;
use crate::members::until_all_founders_vote;
use crate::node::{Leadership, Node, now};
use crate::queue::call_waiting_requests;
use crate::raft_types::Types;
use crate::stats;
use crate::story_archive::archive;

const CHECK_EVERY: Duration = Duration::from_millis(500);

const CHECK_MOVES_EVERY: Duration = Duration::from_millis(250);

/// A leader that was itself stalled for this long has missed renewals and changes of deadlines,
/// through no fault of workers or clients. So it begins a new leadership.
const STALL: Duration = Duration::from_secs(3);

/// How long an elected node that found no quorum waits before it tries again.
const RETRY: Duration = Duration::from_millis(50);

/// Clients cannot extend a deadline while there is no leader, so a new leader gives them this long
/// to do so.
const CATCH_UP: Duration = Duration::from_secs(5);

/// Deadlines are on the wall clock, which can jump while a timer runs.
const LONGEST_SLEEP: Duration = Duration::from_secs(1);

pub async fn lead_when_elected(node: &Arc<Node>) -> Infallible {
    stats::describe_store_metrics();
    stats::describe_queue_metrics();
    let mut server = node.raft.server_metrics();
    loop {
        let (elected, term) = election_state(&server.borrow_and_update());
        // Raft's metrics also change with the members, and at each message from a leader.
        let changed = async {
            while election_state(&server.borrow_and_update()) == (elected, term) {
                server.changed().await.ok()?;
            }
            Some(())
        };
        tokio::select! {
            biased;
            Some(()) = changed => {}
            () = lead(node, term), if elected => {}
            // Raft has stopped, and the node is about to.
            else => std::future::pending().await,
        }
        if node.leadership.send_if_modified(|leadership| leadership.take().is_some()) {
            stats::set_queue(0, Default::default());
            tracing::warn!(term, "no longer leading a quorum");
        }
    }
}

/// Whether the node has been elected, and its term.
fn election_state(server: &RaftServerMetrics<Types>) -> (bool, u64) {
    (server.state.is_leader(), server.vote.leader_id.term)
}

/// Runs the leader's loops until the quorum is lost. Workers cannot renew their leases without a
/// quorum, so if it comes back in the same term, they get the full grace of a new leadership.
async fn lead(node: &Arc<Node>, term: u64) {
    while initialize_region(node).await.is_err() {
        sleep(RETRY).await;
    }
    let leadership = Arc::new(Leadership::begin(&node.replica.catalog()));
    node.leadership.send_replace(Some(leadership.clone()));
    tracing::info!(term, "leading");
    tokio::select! {
        _ = check_leases(node, &leadership) => {}
        _ = expire(node) => {}
        _ = crate::sealing::rotate(node) => {}
        never = collect(node) => match never {},
        never = back_up_when_due(node) => match never {},
        never = call_waiting_requests(node, &leadership) => match never {},
        never = archive(node) => match never {},
        _ = move_sandboxes(node, &leadership) => {}
    }
}

async fn initialize_region(node: &Node) -> Answer<()> {
    node.confirm().await?;
    if node.replica.catalog().cluster().is_none() {
        until_all_founders_vote(node).await;
        // The level is raised first, so that no worker or gateway ever sees a new region at a lower
        // one.
        node.commit(RequestContext::INTERNAL, Command::RaiseLevel { level: FORMAT_LEVEL }).await?;
        node.commit(
            RequestContext::INTERNAL,
            Command::Found { cluster: ClusterId(rand::random()) },
        )
        .await?;
    }
    Ok(())
}

async fn check_leases(node: &Node, leadership: &Leadership) -> Answer<Infallible> {
    let mut last_checked = Instant::now();
    loop {
        sleep(CHECK_EVERY).await;
        node.confirm().await?;
        if std::mem::replace(&mut last_checked, Instant::now()).elapsed() > STALL {
            return Err(node.not_leader());
        }
        let verdicts = leadership
            .plan(&node.replica.catalog(), |p| p.leases.verdicts(p.catalog, p.term_age, p.now));
        for verdict in verdicts {
            match &verdict {
                Command::Verdict { worker, silent, .. } => {
                    tracing::warn!(%worker, silent, "committing a verdict on a lease");
                }
                Command::WriteOff { worker, .. } => tracing::warn!(%worker, "failing over"),
                _ => {}
            }
            commit_unless_overtaken(node, verdict).await?;
        }
    }
}

async fn move_sandboxes(node: &Node, leadership: &Leadership) -> Answer<Infallible> {
    let mut changes = node.replica.watch_snapshots();
    loop {
        let sandboxes_to_move =
            leadership.plan(&node.replica.catalog(), |plan| plan.sandboxes_to_move());
        for id in &sandboxes_to_move {
            let planned =
                leadership.plan(&node.replica.catalog(), |p| leadership.queue.plan_move(p, id));
            if let Some((command, _proposing)) = planned {
                if let Command::Land { worker, .. } = &command {
                    tracing::info!(sandbox = %id, %worker, "moving");
                }
                commit_unless_overtaken(node, command).await?;
            }
        }
        // A moving guest is stopped from its pause until its next run, so the loop wakes at each
        // change and does not wait for a timer.
        if sandboxes_to_move.is_empty() {
            sleep(CHECK_MOVES_EVERY).await;
        } else {
            _ = tokio::join!(timeout(CHECK_EVERY, changes.changed()), sleep(RETRY));
        }
    }
}

/// A command that has been overtaken is planned again in the next round, if it is still called for.
async fn commit_unless_overtaken(node: &Node, command: Command) -> Answer<()> {
    match node.commit(RequestContext::INTERNAL, command).await {
        Err(Refusal::Rejected(_)) => Ok(()),
        outcome => outcome,
    }
}

async fn expire(node: &Node) -> Answer<Infallible> {
    let mut next_deadline = node.replica.watch_next_deadline();
    if next_deadline.borrow().is_some() {
        sleep(CATCH_UP).await;
    }
    let mut last_checked = Instant::now();
    loop {
        if std::mem::replace(&mut last_checked, Instant::now()).elapsed() > STALL {
            return Err(node.not_leader());
        }
        let now = now();
        let next = *next_deadline.borrow_and_update();
        let left = next.map_or(LONGEST_SLEEP, |at| at.since(now));
        if left.is_zero() {
            node.commit(
                RequestContext::INTERNAL,
                Command::Expire { now, seed: SnapshotId(rand::random()) },
            )
            .await?;
        } else {
            _ = timeout(left.min(LONGEST_SLEEP), next_deadline.changed()).await;
        }
    }
}
