//! Gets an admitted request to its sandbox's current run.
//!
//! The cached location may be stale, since any gateway can pause, resume or roll back a sandbox.
//! The request is sent again only if the guest has not seen it, or if it only reads.

use std::time::Duration;

use axum::extract::Request;
use axum::response::Response;
use forkyard_agent_protocol::link::AGENT_PORT;
use forkyard_catalog::Rejection;
use forkyard_rpc::ControlError;
use forkyard_rpc::control::Located;
use http::HeaderValue;
use hyper::upgrade::OnUpgrade;
use tokio::time::sleep;

use super::admission::{ACCESS_TOKEN_HEADER, TRAFFIC_TOKEN_HEADER};
use super::checkpoint::CommandCheckpoint;
use super::replay::ReplayableBody;
use super::upstream::{self, AttemptError, OutboundRequest};
use super::{Proxy, checkpoint, refusal, relay};
use crate::api_error::ApiError;
use crate::caller::API_KEY_HEADER;
use crate::keyring::Revocation;
use crate::locations::SandboxLocation;
use crate::operations::OperationError;
use crate::tokens::TokenOwner;

const MAX_ATTEMPTS: usize = 6;
/// How long to wait for a run that another request is starting.
const START_WITHIN: Duration = Duration::from_secs(300);
/// The time that a worker is given to hear what control has just said, or the other way round.
const CATCH_UP_DELAY: Duration = Duration::from_millis(50);

impl Proxy {
    pub(super) async fn deliver(
        &self,
        location: SandboxLocation,
        port: u16,
        request: Request,
    ) -> Result<Response, ApiError> {
        let mut taken = None;
        let answer = self.send(location, port, request, &mut taken).await;
        if let Some(CommandCheckpoint { checkpoint, may_have_run, .. }) = taken {
            self.operations.resolve_checkpoint(checkpoint, may_have_run).await;
        }
        answer
    }

    async fn send(
        &self,
        mut location: SandboxLocation,
        port: u16,
        mut request: Request,
        taken: &mut Option<CommandCheckpoint>,
    ) -> Result<Response, ApiError> {
        let upgrade = request.extensions_mut().remove::<OnUpgrade>();
        let revocation = request.extensions_mut().remove::<Option<Revocation>>().flatten();
        let mut outbound = self.prepare(&location, port, request, upgrade.is_some()).await?;
        for _ in 0..MAX_ATTEMPTS {
            location = self.running(location).await?;
            let used = self.operations.mark_in_use(location.located()).await;
            if !self.checkpoint(&mut location, &mut outbound, taken).await? {
                continue;
            }
            let mut attempt = self.workers.attempt(&location, &outbound).await;
            if let Some(taken) = taken {
                taken.may_have_run |= match &mut attempt {
                    Ok(response) => !checkpoint::is_refusal(response).await,
                    Err(failure) => {
                        matches!(failure, AttemptError::NoAnswer | AttemptError::Broken(_))
                    }
                };
            }
            let failure = match attempt {
                Ok(response) => {
                    let locations = self.locations.clone();
                    return Ok(relay::answer(
                        response, upgrade, revocation, locations, location, port, used,
                    ));
                }
                Err(failure) => failure,
            };
            location = self.reroute(&location, &mut outbound, failure).await?;
        }
        Err(refusal::attempt_failed(&location, port, &AttemptError::NoRun))
    }

    /// Builds the request to send, without the region's keys and tokens, which no guest may see. A
    /// guest's server may use the same header names for its own keys, so those headers are judged
    /// by their values.
    async fn prepare(
        &self,
        location: &SandboxLocation,
        port: u16,
        request: Request,
        upgrading: bool,
    ) -> Result<OutboundRequest, ApiError> {
        let (head, body) = request.into_parts();
        let path = head.uri.path_and_query().filter(|path| path.path().starts_with('/'));
        let path = path.cloned().ok_or_else(|| {
            ApiError::bad_request("a request into a sandbox needs a path that starts with '/'")
        })?;
        let mut headers = head.headers;
        let tokens = self.operations.tokens();
        upstream::strip(&mut headers, upgrading);
        headers.remove(TRAFFIC_TOKEN_HEADER);
        if port == AGENT_PORT {
            headers.remove(ACCESS_TOKEN_HEADER);
        }
        let grants = [tokens.access(&location.id), tokens.traffic(&location.id)];
        let token = grants[0].token(TokenOwner::Unnamed);
        let is_secret = |value: &HeaderValue| {
            let whole = value.as_bytes();
            let after_scheme = whole.splitn(2, |byte| *byte == b' ').last().unwrap_or(whole);
            [whole, after_scheme.trim_ascii()].into_iter().any(|value| {
                self.keys.find(value).is_some()
                    || grants.iter().any(|grant| grant.owner_of(value).is_some())
            })
        };
        for name in [API_KEY_HEADER, ACCESS_TOKEN_HEADER, "authorization"] {
            if headers.get_all(name).iter().any(is_secret) {
                headers.remove(name);
            }
        }
        let body = ReplayableBody::of(body).await?;
        Ok(OutboundRequest { method: head.method, path, headers, body, port, token })
    }

    async fn running(&self, location: SandboxLocation) -> Result<SandboxLocation, ApiError> {
        if location.is_running() {
            return Ok(location);
        }
        let location = self.locations.recheck(&location.id).await.unwrap_or(Ok(location));
        let mut location = location.map_err(refusal::gone)?;
        if location.transit.is_some() {
            let landed = self.operations.await_move(location.id.clone()).await;
            location = self.locations.learn(&landed.map_err(refuse)?);
        }
        let policy = location.spec.policy;
        if location.is_running() {
            return Ok(location);
        } else if !policy.wake_on_traffic {
            return Err(refusal::paused(&location));
        }
        let woken = self.operations.wake(location.id.clone(), policy).await;
        Ok(self.locations.learn(&woken.map_err(refuse)?))
    }

    /// Takes a checkpoint if one is due. Returns false if the location has changed, and the
    /// delivery must start over.
    async fn checkpoint(
        &self,
        location: &mut SandboxLocation,
        outbound: &mut OutboundRequest,
        taken: &mut Option<CommandCheckpoint>,
    ) -> Result<bool, ApiError> {
        let wanted = |location: &SandboxLocation| location.spec.policy.checkpoints > 0;
        if !wanted(location) || !checkpoint::starts_a_command(outbound) {
            return Ok(true);
        }
        if let Some(CommandCheckpoint { epoch, checkpoint, .. }) = taken {
            let epoch = *epoch;
            let snapshot = checkpoint.snapshot;
            // Control orders the capture from the current run, even if the location was stale.
            let has_checkpoint =
                |now: Located| now.sandbox.checkpoints.iter().any(|c| c.snapshot == snapshot);
            if epoch == location.epoch
                || self.operations.get(location.id.clone()).await.is_ok_and(has_checkpoint)
            {
                return Ok(true);
            }
        }
        let label = checkpoint::label(outbound).await?;
        match self.operations.checkpoint(location.id.clone(), label).await {
            Ok(checkpoint) => {
                *taken = Some(CommandCheckpoint {
                    epoch: location.epoch,
                    checkpoint,
                    may_have_run: false,
                });
                Ok(true)
            }
            Err(error) => match self.locations.recheck(&location.id).await {
                Some(Err(rejection)) => Err(refusal::gone(rejection)),
                Some(Ok(now)) if !now.continues(location) || !wanted(&now) => {
                    *location = now;
                    Ok(false)
                }
                _ => Err(ApiError::from(error)
                    .after("the command was not run, because no checkpoint could be taken first")),
            },
        }
    }

    /// After a failed attempt, returns where to send the request next, or the error for the client.
    async fn reroute(
        &self,
        location: &SandboxLocation,
        outbound: &mut OutboundRequest,
        failure: AttemptError,
    ) -> Result<SandboxLocation, ApiError> {
        let attempt_failed = refusal::attempt_failed(location, outbound.port, &failure);
        // A broken connection is not logged, since a guest can break an upload as often as it
        // likes.
        if let AttemptError::Unreachable(cause) = &failure {
            let sandbox = &location.id;
            let worker = &location.worker;
            tracing::warn!(%sandbox, %worker, cause, "a request did not get through");
        }
        let (now, unseen) = match failure {
            AttemptError::PortClosed | AttemptError::Busy | AttemptError::BadToken => {
                return Err(attempt_failed);
            }
            AttemptError::NoRun => (self.locations.recheck_run(location, START_WITHIN).await, true),
            AttemptError::NoAnswer => {
                (self.locations.recheck_run(location, relay::EXPLAIN_WITHIN).await, false)
            }
            AttemptError::Unreachable(_) => (self.locations.recheck(&location.id).await, true),
            AttemptError::Broken(_) => (self.locations.recheck(&location.id).await, false),
        };
        let repeatable = (unseen || outbound.method.is_safe()) && outbound.body.is_whole();
        let refused = match now {
            Some(Err(rejection)) => refusal::gone(rejection),
            Some(Ok(now))
                if now.continues(location)
                    && repeatable
                    && matches!(failure, AttemptError::NoRun) =>
            {
                sleep(CATCH_UP_DELAY).await;
                return Ok(now);
            }
            Some(Ok(now)) if now.continues(location) => attempt_failed,
            Some(Ok(now)) if repeatable => return Ok(now),
            Some(Ok(now)) if now.is_running() => refusal::run_replaced(&now),
            Some(Ok(now)) => refusal::paused(&now),
            None => attempt_failed,
        };
        Err(if unseen { refused } else { refused.not_to_be_repeated() })
    }
}

fn refuse(error: OperationError) -> ApiError {
    match error {
        OperationError::Control(ControlError::Rejected(
            rejection @ (Rejection::Ended { .. } | Rejection::UnknownSandbox(_)),
        )) => refusal::gone(rejection),
        error => ApiError::from(error).after("the sandbox is not running, and could not be woken"),
    }
}
