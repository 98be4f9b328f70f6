//! Follows a committed run until it is ready, or else ends its sandbox.
//!
//! The request that made a sandbox owns its start: it alone knows that no client has used the run,
//! so it alone may place it again. If the gateway dies meanwhile, the sandbox's timeout ends it.

use std::num::NonZeroUsize;
use std::sync::Arc;
use std::time::Duration;

use forkyard_catalog::{EndReason, Rejection};
use forkyard_model::{Placement, SandboxId};
use forkyard_rpc::control::{End, Get, Located, Replace};
use forkyard_rpc::worker::worker_client::WorkerClient;
use forkyard_rpc::worker::{AwaitRun, RunOutcome, Timings};
use forkyard_rpc::{ControlError, Leader, chain, tcp_channel};
use lru::LruCache;
use parking_lot::Mutex;
use tokio::time::timeout;
use tonic::transport::Channel;

use super::{OperationError, Outcome};
use crate::routes::Routes;

const START_WITHIN: Duration = Duration::from_secs(300);
const MAX_REPLACEMENTS: usize = 3;
/// How long to wait for a quorum in order to end a sandbox that nobody was given.
const DISCARD_WITHIN: Duration = Duration::from_secs(600);
const MAX_CHANNELS: NonZeroUsize = NonZeroUsize::new(4096).unwrap();

pub struct Started {
    pub located: Located,
    pub timings: Timings,
}

pub struct Supervisor {
    control: Leader,
    routes: Arc<Routes>,
    /// By the worker's address.
    channels: Mutex<LruCache<String, Channel>>,
}

impl Supervisor {
    pub fn new(control: Leader, routes: Arc<Routes>) -> Self {
        Self { control, routes, channels: Mutex::new(LruCache::new(MAX_CHANNELS)) }
    }

    pub async fn see_started(&self, located: Located, placement: Placement) -> Outcome<Started> {
        let id = located.sandbox.id.clone();
        let reason = match timeout(START_WITHIN, self.follow(located, placement)).await {
            Ok(Ok(started)) => {
                let route = self.routes.learn(&started.located);
                tracing::info!(sandbox = %id, worker = %route.worker, "ready");
                return Ok(started);
            }
            Ok(Err(reason)) => reason,
            Err(_) => format!(
                "it was not ready after {} seconds; check its worker's log and the object store",
                START_WITHIN.as_secs()
            ),
        };
        tracing::warn!(sandbox = %id, reason, "did not start");
        self.discard(&id, &reason).await;
        Err(OperationError::NotStarted { id, reason })
    }

    async fn follow(&self, mut located: Located, placement: Placement) -> Result<Started, String> {
        let mut replacements = 0;
        loop {
            let (id, worker) = (located.sandbox.id.clone(), &located.sandbox.worker);
            let cause = match self.await_run(&located).await {
                Ok(RunOutcome::Ready(timings)) => return Ok(Started { located, timings }),
                Ok(RunOutcome::Failed(reason)) => return Err(reason),
                Ok(RunOutcome::Gone) => {
                    return Err(match self.control.get(Get { id }).await {
                        Err(ControlError::Rejected(Rejection::Ended { reason, .. })) => why(reason),
                        Err(error) => format!("{worker} dropped it, and {error}"),
                        Ok(_) => format!("{worker} dropped it; check that worker's log"),
                    });
                }
                Err(cause) => format!("its worker, {worker}, cannot be reached ({cause})"),
            };
            if replacements == MAX_REPLACEMENTS {
                return Err(format!("{cause}, nor could those before it; check the workers"));
            }
            replacements += 1;
            tracing::warn!(sandbox = %id, cause, "placing the run again");
            let replace = Replace { id, epoch: located.sandbox.epoch, placement };
            located = self.control.replace(replace).await.map_err(|error| match error {
                ControlError::Rejected(Rejection::Ended { reason, .. }) => why(reason),
                error => format!("{cause}, and no other can take it: {error}"),
            })?;
        }
    }

    async fn await_run(&self, located: &Located) -> Result<RunOutcome, String> {
        let address = &located.addresses.rpc;
        let channel =
            self.channels.lock().try_get_or_insert_ref(address, || tcp_channel(address)).cloned();
        let mut worker = WorkerClient::new(channel.map_err(|error| error.to_string())?);
        let (sandbox, epoch) = (located.sandbox.id.clone(), located.sandbox.epoch);
        let outcome = worker.await_run(AwaitRun { sandbox, epoch, revision: located.revision });
        outcome.await.map(tonic::Response::into_inner).map_err(|status| chain(&status))
    }

    /// Ends a sandbox that no client was given: now if there is a quorum, or else when it is back.
    pub async fn discard(&self, id: &SandboxId, reason: &str) {
        if let Err(ControlError::Unavailable { .. }) = fail(&self.control, id, reason).await {
            self.discard_later(vec![id.clone()], reason);
        }
    }

    /// `ids` were made by one commit, or by none.
    pub fn discard_later(&self, ids: Vec<SandboxId>, reason: &str) {
        let (control, reason) = (self.control.clone(), reason.to_owned());
        tokio::spawn(timeout(DISCARD_WITHIN, async move {
            for id in &ids {
                loop {
                    match fail(&control, id, &reason).await {
                        // The call has paced itself, by trying every node for some seconds.
                        Err(ControlError::Unavailable { .. }) => {}
                        Err(ControlError::Rejected(Rejection::UnknownSandbox(_))) => return,
                        _ => break,
                    }
                }
            }
        }));
    }
}

async fn fail(control: &Leader, id: &SandboxId, reason: &str) -> Result<(), ControlError> {
    let reason = EndReason::Failed(reason.to_owned());
    control.end(End { id: id.clone(), epoch: None, reason }).await
}

pub fn not_started(id: SandboxId, reason: EndReason) -> OperationError {
    OperationError::NotStarted { id, reason: why(reason) }
}

fn why(reason: EndReason) -> String {
    match reason {
        EndReason::Failed(reason) => reason,
        EndReason::TimedOut => "its timeout passed first; give it a longer one".to_owned(),
        reason => reason.to_string(),
    }
}
