//! A client of the control nodes that finds the leader and follows it.

mod nodes;
mod renewal;
mod sealing;

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use forkyard_catalog::Rejection;
use forkyard_model::Actor;
use forkyard_tls::Credentials;
use futures::future::join_all;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::task::AbortOnDropHandle;
use tonic::transport::Channel;
use tonic::{Code, Response, Status};

use crate::actor;
use crate::control::control_client::ControlClient;
use crate::control::*;
use crate::operator::operator_client::OperatorClient;
use crate::operator::{
    Add, Added, Detail, Gateway, Members, NodeId, Removed, Report, Upgraded, ask,
};
use crate::{InvalidAddress, MAX_MESSAGE_BYTES, WorkerChannels, chain};
use nodes::{Node, Nodes};

/// How long a call keeps trying after its first failure. It outlasts an election.
const RETRY_FOR: Duration = Duration::from_secs(10);

/// How long one node has to answer. A leader without a quorum says so within two seconds.
const ATTEMPT_TIMEOUT: Duration = Duration::from_millis(2500);

const QUICK: Wait = Wait::Answer(ATTEMPT_TIMEOUT);
/// The wait for a call that takes several commits, or that waits for the object store or for room.
const SLOW: Wait = Wait::Answer(Duration::from_secs(120));
const LONG_POLL: Wait = Wait::Poll;

/// How long to wait after no node would say who the members are.
const ASK_AGAIN_AFTER: Duration = Duration::from_secs(1);

/// How long to wait after every node has been tried.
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
    nodes: Arc<Nodes>,
    workers: Arc<WorkerChannels>,
    actor: Option<Actor>,
    /// Keeps `nodes` up to date for as long as there is a clone.
    _discovery: Arc<AbortOnDropHandle<Infallible>>,
}

fn control(channel: Channel) -> ControlClient<Channel> {
    ControlClient::new(channel).max_decoding_message_size(MAX_MESSAGE_BYTES)
}

macro_rules! calls {
    ($client:expr; $($wait:ident $name:ident($request:ty) -> $reply:ty $(, $callers:ident $(: $check:ident)?)?;)*) => {$(
        pub async fn $name(&self, request: $request) -> Result<$reply, ControlError> {
            let send = |node, request| async move {
                $client(node).$name(actor::attach(self.actor.as_ref(), request)).await
            };
            call(&self.nodes, $wait, request, send).await
        }
    )*};
}

macro_rules! of_control {
    ($($list:tt)*) => { calls! { control; $($list)* } };
}

impl Leader {
    /// One address that leads to the region is enough, since the leader names the other members.
    pub fn new(addresses: &[String], credentials: &Credentials) -> Result<Self, InvalidAddress> {
        let nodes = Arc::new(Nodes::new(addresses, credentials)?);
        let kept = nodes.clone();
        let discovery = tokio::spawn(async move {
            tokio::select! {
                never = kept.probe_for_leader() => never,
                never = follow_members(&kept) => never,
            }
        });
        let workers = WorkerChannels::new(credentials).into();
        Ok(Self {
            nodes,
            workers,
            actor: None,
            _discovery: Arc::new(AbortOnDropHandle::new(discovery)),
        })
    }

    /// The connections to the workers that control names.
    pub fn workers(&self) -> &WorkerChannels {
        &self.workers
    }

    /// A client whose calls control confines to the actor's team, and writes in the audit log.
    pub fn acting_for(&self, actor: Option<Actor>) -> Self {
        Self { actor, ..self.clone() }
    }

    crate::control_calls!(of_control);

    calls! {
        OperatorClient::new;
        SLOW add_control(Add) -> Added;
        SLOW remove_control(NodeId) -> Removed;
        SLOW upgrade(()) -> Upgraded;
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

    /// Announces a gateway to every control node that answers.
    pub async fn announce(&self, gateway: &Gateway) {
        let tell = async |node: &Arc<Node>| {
            let mut client = OperatorClient::new(node.channel.clone());
            _ = timeout(ATTEMPT_TIMEOUT, client.announce(gateway.clone())).await;
        };
        join_all(self.nodes.known().iter().map(tell)).await;
    }

    /// Returns each node's address with its report, or with why there is none. This needs no
    /// quorum.
    pub async fn reports(&self, detail: Detail) -> Vec<(String, Result<Report, String>)> {
        let report = async |node: &Arc<Node>| {
            (node.address.clone(), ask(node.channel.clone(), detail, ATTEMPT_TIMEOUT).await)
        };
        let mut reports = join_all(self.nodes.known().iter().map(report)).await;
        let members = reports.iter().flat_map(|(_, report)| report).flat_map(|it| &it.members);
        let named: BTreeSet<_> = members.filter_map(|member| member.address.as_ref()).collect();
        let unasked = named.into_iter().filter(|named| reports.iter().all(|(at, _)| at != *named));
        let unasked: Vec<_> = unasked.filter_map(|address| self.nodes.learn(address)).collect();
        reports.extend(join_all(unasked.iter().map(report)).await);
        reports
    }
}

/// Keeps the list of nodes up to date. Otherwise an idle client would not notice when all the nodes
/// that it knows are replaced.
async fn follow_members(nodes: &Nodes) -> Infallible {
    let mut members = Members::new();
    loop {
        let send = |node, known| async move { OperatorClient::new(node).members(known).await };
        match call(nodes, Wait::Poll, members.clone(), send).await {
            Ok(None) => {}
            Ok(Some(newer)) => {
                nodes.set_members(&newer);
                members = newer;
            }
            Err(_) => sleep(ASK_AGAIN_AFTER).await,
        }
    }
}

#[derive(Clone, Copy)]
enum Wait {
    Answer(Duration),
    /// In a long poll, silence is no sign of trouble, so other calls are left to find a new leader.
    Poll,
}

async fn call<Q: Clone, T, F>(
    nodes: &Nodes,
    wait: Wait,
    request: Q,
    send: impl Fn(Channel, Q) -> F,
) -> Result<T, ControlError>
where
    F: Future<Output = Result<Response<Answer<T>>, Status>>,
{
    let mut first_failure = None;
    let mut tried = Vec::new();
    let mut node = nodes.current();
    loop {
        let successor = async {
            match wait {
                Wait::Answer(within) => timeout(within, nodes.successor_of(&node)).await,
                Wait::Poll => {
                    timeout(POLL_WAIT + ATTEMPT_TIMEOUT, nodes.answer_from_other_than(&node)).await
                }
            }
        };
        let (cause, hint) = tokio::select! {
            biased;
            answer = send(node.channel.clone(), request.clone()) => {
                match answer.map(Response::into_inner) {
                    Ok(Ok(reply)) => {
                        nodes.answered(&node);
                        return Ok(reply);
                    }
                    Ok(Err(Refusal::Rejected(why))) => return Err(ControlError::Rejected(why)),
                    Ok(Err(refusal)) => match &refusal {
                        Refusal::NotLeader { leader } => {
                            (refusal.to_string(), leader.as_ref().and_then(|at| nodes.learn(at)))
                        }
                        _ => return Err(ControlError::OtherCluster(refusal)),
                    },
                    Err(status) if status.code() == Code::PermissionDenied => {
                        return Err(ControlError::Rejected(Rejection::Invalid(chain(&status))));
                    }
                    Err(status) => (chain(&status), None),
                }
            }
            successor = successor => {
                // The successor may have been tried before it was elected.
                tried.retain(|it| !successor.as_ref().is_ok_and(|next| Arc::ptr_eq(next, it)));
                ("no answer".to_owned(), successor.ok())
            }
        };
        if first_failure.get_or_insert_with(Instant::now).elapsed() >= RETRY_FOR {
            return Err(ControlError::Unavailable { address: node.address.clone(), cause });
        }
        // A hint may name a leader that has just died, so no node is tried twice in a round.
        tried.push(node.clone());
        let mut known = nodes.known();
        let after = known.iter().position(|it| Arc::ptr_eq(it, &node)).map_or(0, |at| at + 1);
        known.rotate_left(after);
        let mut choices = hint.iter().chain(&known);
        let untried = choices.clone().find(|it| tried.iter().all(|tried| !Arc::ptr_eq(tried, it)));
        let next = untried.or(choices.next()).unwrap_or(&node).clone();
        if untried.is_none() {
            tried.clear();
            sleep(BETWEEN_ROUNDS).await;
        }
        nodes.skip_failed(&node, &next);
        node = next;
    }
}
