//! A client of the control nodes that finds the leader and follows it.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use forkyard_catalog::Rejection;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};
use tonic::transport::Channel;
use tonic::{Response, Status};

use crate::control::control_client::ControlClient;
use crate::control::*;
use crate::{InvalidAddress, MAX_MESSAGE_BYTES, chain, tcp_channel};

/// How long a call keeps trying after its first failure. It outlasts an election.
const PATIENCE: Duration = Duration::from_secs(10);

/// How long one node has to answer. A leader without a quorum says so within two seconds.
const ATTEMPT: Duration = Duration::from_millis(2500);

/// The rest after every node has been tried.
const BETWEEN_ROUNDS: Duration = Duration::from_millis(50);

#[derive(Debug, thiserror::Error)]
pub enum ControlError {
    /// The request may or may not have had its effect.
    #[error(
        "no control node leads a quorum (last tried {address}: {cause}); check that most of \
         them are running and can reach each other"
    )]
    Unavailable { address: String, cause: String },
    #[error(transparent)]
    Rejected(Rejection),
    #[error("{0}")]
    OtherCluster(Refusal),
}

#[derive(Clone)]
pub struct Leader {
    nodes: Arc<[(String, ControlClient<Channel>)]>,
    /// The node that calls try first.
    current: Arc<AtomicUsize>,
    /// The node that answered last.
    answered: watch::Sender<usize>,
}

macro_rules! calls {
    ($($name:ident($request:ty) -> $reply:ty;)*) => {$(
        pub async fn $name(&self, request: $request) -> Result<$reply, ControlError> {
            self.call(ATTEMPT, request, |_, mut node, request| async move { node.$name(request).await })
                .await
        }
    )*};
}

/// Calls that the leader holds for up to `POLL_WAIT`, and then answers with `None`.
macro_rules! long_calls {
    ($($name:ident($request:ty) -> $reply:ty;)*) => {$(
        pub async fn $name(&self, request: $request) -> Result<Option<$reply>, ControlError> {
            let send = |index, mut node: ControlClient<_>, request| async move {
                tokio::select! {
                    biased;
                    reply = node.$name(request) => reply,
                    // A stalled leader would hold the call long after its successor could answer.
                    leader = self.answer_from_other_than(index) => {
                        Ok(Response::new(Err(Refusal::NotLeader { leader })))
                    }
                }
            };
            self.call(POLL_WAIT + ATTEMPT, request, send).await
        }
    )*};
}

impl Leader {
    pub fn new(addresses: &[String]) -> Result<Self, InvalidAddress> {
        if addresses.is_empty() {
            return Err(InvalidAddress(String::new()));
        }
        let node = |address: &String| {
            let client = ControlClient::new(tcp_channel(address)?);
            Ok((address.trim().to_owned(), client.max_decoding_message_size(MAX_MESSAGE_BYTES)))
        };
        let nodes = addresses.iter().map(node).collect::<Result<_, _>>()?;
        Ok(Self { nodes, current: Arc::default(), answered: watch::Sender::new(0) })
    }

    calls! {
        create(Create) -> Located;
        fork(Fork) -> Children;
        replace(Replace) -> Located;
        pause(Pause) -> ();
        resume(Resume) -> Located;
        keep(Keep) -> ();
        list_snapshots(ListSnapshots) -> SnapshotPage;
        delete_snapshot(DeleteSnapshot) -> ();
        take_checkpoint(TakeCheckpoint) -> Located;
        rollback(Rollback) -> Located;
        set_policy(SetPolicy) -> Located;
        family(GetFamily) -> FamilyAndWorkers;
        end_family(EndFamily) -> SandboxIds;
        set_timeout(SetTimeout) -> Located;
        end(End) -> ();
        get(Get) -> Located;
        locate(Get) -> Located;
        list(List) -> Page;
        region(()) -> Region;
        incarnation(WorkerName) -> Option<Incarnation>;
        enlist(Enlist) -> ClusterId;
        renew(Renew) -> Lease;
        tidy(Tidy) -> LayerIds;
        claim(Claim) -> ();
        add_template(AddTemplate) -> ();
        publish(Publish) -> ();
        abandon(Abandon) -> ();
        overview(()) -> Overview;
        drain(Drain) -> ();
        residents(WorkerName) -> Residents;
        remove_worker(WorkerName) -> ();
        inventory(()) -> Inventory;
        backup(BackupId) -> BackupInfo;
        delete_backup(BackupId) -> ();
        restore(Restore) -> Restored;
        retire(ClusterId) -> ();
    }

    long_calls! {
        poll(Poll) -> News;
        settled(Get) -> Located;
        await_snapshot(AwaitSnapshot) -> Weighed;
    }

    pub async fn register(&self, register: Register) -> Result<ClusterId, ControlError> {
        loop {
            let replaces = self.incarnation(register.offer.name.clone()).await?;
            match self.enlist(Enlist { register: register.clone(), replaces }).await {
                Err(ControlError::Rejected(Rejection::Overtaken(_))) => {}
                outcome => return outcome,
            }
        }
    }

    /// The address of the next node to answer any call, unless that is node `index`.
    async fn answer_from_other_than(&self, index: usize) -> Option<String> {
        let mut answered = self.answered.subscribe();
        loop {
            answered.changed().await.ok()?;
            let other = *answered.borrow_and_update();
            if other != index {
                return Some(self.nodes[other].0.clone());
            }
        }
    }

    async fn call<Q: Clone, T, F>(
        &self,
        attempt: Duration,
        request: Q,
        send: impl Fn(usize, ControlClient<Channel>, Q) -> F,
    ) -> Result<T, ControlError>
    where
        F: Future<Output = Result<Response<Answer<T>>, Status>>,
    {
        let mut first_failure = None;
        let mut index = self.current.load(Ordering::Relaxed);
        let mut tried = vec![false; self.nodes.len()];
        loop {
            let (address, node) = &self.nodes[index];
            let answer = timeout(attempt, send(index, node.clone(), request.clone())).await;
            let (cause, hint) = match answer.map(|reply| reply.map(Response::into_inner)) {
                Ok(Ok(Ok(reply))) => {
                    self.current.store(index, Ordering::Relaxed);
                    self.answered.send_replace(index);
                    return Ok(reply);
                }
                Ok(Ok(Err(refusal))) => match refusal {
                    Refusal::Rejected(rejection) => return Err(ControlError::Rejected(rejection)),
                    Refusal::OtherCluster { .. } => {
                        return Err(ControlError::OtherCluster(refusal));
                    }
                    Refusal::NotLeader { ref leader } => (refusal.to_string(), leader.clone()),
                },
                Ok(Err(status)) => (chain(&status), None),
                Err(_) => ("no answer".to_owned(), None),
            };
            if first_failure.get_or_insert_with(Instant::now).elapsed() >= PATIENCE {
                return Err(ControlError::Unavailable { address: address.clone(), cause });
            }
            // A hint may name a leader that has just died, so no node is tried twice in a round.
            tried[index] = true;
            if !tried.contains(&false) {
                tried.fill(false);
                sleep(BETWEEN_ROUNDS).await;
            }
            let count = self.nodes.len();
            let mut untried = (1..=count).map(|step| (index + step) % count).filter(|i| !tried[*i]);
            let hinted = untried.clone().find(|i| Some(&self.nodes[*i].0) == hint.as_ref());
            let next = hinted.or_else(|| untried.next()).unwrap_or(index);
            // Other calls start from the next node, unless one of them has found the leader.
            _ = self.current.compare_exchange(index, next, Ordering::Relaxed, Ordering::Relaxed);
            index = next;
        }
    }
}
