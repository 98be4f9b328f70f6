//! Gets an admitted request to its sandbox's current run.
//!
//! The route may be stale, since any gateway can pause, resume or roll back. The request is sent
//! again only if the guest has not seen it, or if it only reads.

use std::time::Duration;

use axum::extract::Request;
use axum::response::Response;
use forkyard_agent_protocol::link::AGENT_PORT;
use forkyard_catalog::Rejection;
use forkyard_rpc::ControlError;
use forkyard_rpc::control::Located;
use forkyard_rpc::worker::RunOutcome;
use http::HeaderValue;
use hyper::upgrade::OnUpgrade;
use tokio::time::{sleep, timeout};

use super::admission::{ACCESS_TOKEN_HEADER, TRAFFIC_TOKEN_HEADER};
use super::checkpoint::Taken;
use super::hop::{self, Miss, Parcel};
use super::replay::Replay;
use super::{Proxy, checkpoint, refusal, relay};
use crate::api_error::ApiError;
use crate::caller::API_KEY_HEADER;
use crate::keyring::Revocation;
use crate::locations::{Route, Routes};
use crate::operations::OperationError;
use crate::tokens::Holder;

const MAX_ATTEMPTS: usize = 6;
/// For a run that another request is starting.
const START_WITHIN: Duration = Duration::from_secs(300);
/// For a worker to hear what control has just said, or the other way round.
const CATCH_UP: Duration = Duration::from_millis(50);

impl Proxy {
    pub(super) async fn deliver(
        &self,
        route: Route,
        port: u16,
        request: Request,
    ) -> Result<Response, ApiError> {
        let mut taken = None;
        let answer = self.send(route, port, request, &mut taken).await;
        if let Some(Taken { checkpoint, may_have_run, .. }) = taken {
            self.operations.resolve_checkpoint(checkpoint, may_have_run).await;
        }
        answer
    }

    async fn send(
        &self,
        mut route: Route,
        port: u16,
        mut request: Request,
        taken: &mut Option<Taken>,
    ) -> Result<Response, ApiError> {
        let upgrade = request.extensions_mut().remove::<OnUpgrade>();
        let revocation = request.extensions_mut().remove::<Option<Revocation>>().flatten();
        let mut parcel = self.pack(&route, port, request, upgrade.is_some()).await?;
        for _ in 0..MAX_ATTEMPTS {
            route = self.running(route).await?;
            let used = self.operations.used(route.located()).await;
            if !self.checkpoint(&mut route, &mut parcel, taken).await? {
                continue;
            }
            let mut attempt = self.workers.attempt(&route, &parcel).await;
            if let Some(taken) = taken {
                taken.may_have_run |= match &mut attempt {
                    Ok(response) => !checkpoint::is_refusal(response).await,
                    Err(miss) => matches!(miss, Miss::NoAnswer | Miss::Broken(_)),
                };
            }
            let miss = match attempt {
                Ok(response) => {
                    let routes = self.routes.clone();
                    return Ok(relay::answer(
                        response, upgrade, revocation, routes, route, port, used,
                    ));
                }
                Err(miss) => miss,
            };
            route = self.reroute(&route, &mut parcel, miss).await?;
        }
        Err(refusal::missed(&route, port, &Miss::NoRun))
    }

    /// Takes out what no guest may see. A server in one may use the same names for its own keys.
    async fn pack(
        &self,
        route: &Route,
        port: u16,
        request: Request,
        upgrading: bool,
    ) -> Result<Parcel, ApiError> {
        let (head, body) = request.into_parts();
        let path = head.uri.path_and_query().filter(|path| path.path().starts_with('/'));
        let path = path.cloned().ok_or_else(|| {
            ApiError::bad_request("a request into a sandbox needs a path that starts with '/'")
        })?;
        let (mut headers, tokens) = (head.headers, self.operations.tokens());
        hop::strip(&mut headers, upgrading);
        headers.remove(TRAFFIC_TOKEN_HEADER);
        if port == AGENT_PORT {
            headers.remove(ACCESS_TOKEN_HEADER);
        }
        let grants = [tokens.access(&route.id), tokens.traffic(&route.id)];
        let token = grants[0].token(Holder::Unnamed);
        let is_secret = |value: &HeaderValue| {
            let whole = value.as_bytes();
            let after_scheme = whole.splitn(2, |byte| *byte == b' ').last().unwrap_or(whole);
            [whole, after_scheme.trim_ascii()].into_iter().any(|value| {
                self.keys.find(value).is_some()
                    || grants.iter().any(|grant| grant.holder_of(value).is_some())
            })
        };
        for name in [API_KEY_HEADER, ACCESS_TOKEN_HEADER, "authorization"] {
            if headers.get_all(name).iter().any(is_secret) {
                headers.remove(name);
            }
        }
        let body = Replay::of(body).await?;
        Ok(Parcel { method: head.method, path, headers, body, port, token })
    }

    async fn running(&self, route: Route) -> Result<Route, ApiError> {
        if route.is_running() {
            return Ok(route);
        }
        let route = self.routes.doubt(&route.id).await.unwrap_or(Ok(route));
        let mut route = route.map_err(refusal::gone)?;
        if route.transit.is_some() {
            let landed = self.operations.landed(route.id.clone()).await;
            route = self.routes.learn(&landed.map_err(refuse)?);
        }
        let policy = route.spec.policy;
        if route.is_running() {
            return Ok(route);
        } else if !policy.wake_on_traffic {
            return Err(refusal::paused(&route));
        }
        let woken = self.operations.wake(route.id.clone(), policy).await;
        Ok(self.routes.learn(&woken.map_err(refuse)?))
    }

    /// Takes a checkpoint if one is due. False if the route has to be tried anew.
    async fn checkpoint(
        &self,
        route: &mut Route,
        parcel: &mut Parcel,
        taken: &mut Option<Taken>,
    ) -> Result<bool, ApiError> {
        let wanted = |route: &Route| route.spec.policy.checkpoints > 0;
        if !wanted(route) || !checkpoint::starts_a_command(parcel) {
            return Ok(true);
        }
        if let Some(Taken { epoch, checkpoint, .. }) = taken {
            let (epoch, snapshot) = (*epoch, checkpoint.snapshot);
            // Control orders the capture from the current run, even if the route was stale.
            let holds =
                |now: Located| now.sandbox.checkpoints.iter().any(|c| c.snapshot == snapshot);
            if epoch == route.epoch || self.operations.get(route.id.clone()).await.is_ok_and(holds)
            {
                return Ok(true);
            }
        }
        let label = checkpoint::label(parcel).await?;
        match self.operations.checkpoint(route.id.clone(), label).await {
            Ok(checkpoint) => {
                *taken = Some(Taken { epoch: route.epoch, checkpoint, may_have_run: false });
                Ok(true)
            }
            Err(error) => match self.routes.doubt(&route.id).await {
                Some(Err(rejection)) => Err(refusal::gone(rejection)),
                Some(Ok(now)) if !now.continues(route) || !wanted(&now) => {
                    *route = now;
                    Ok(false)
                }
                _ => Err(ApiError::from(error)
                    .after("the command was not run, because no checkpoint could be taken first")),
            },
        }
    }

    /// Where to send the request next, or why not to.
    async fn reroute(
        &self,
        route: &Route,
        parcel: &mut Parcel,
        miss: Miss,
    ) -> Result<Route, ApiError> {
        let missed = refusal::missed(route, parcel.port, &miss);
        // A guest can break an upload as often as it likes, so only its client is told of that.
        if let Miss::Unreachable(cause) = &miss {
            let (sandbox, worker) = (&route.id, &route.worker);
            tracing::warn!(%sandbox, %worker, cause, "a request did not get through");
        }
        let (now, unseen) = match miss {
            Miss::PortClosed | Miss::Busy | Miss::BadToken => return Err(missed),
            Miss::NoRun => (fate(&self.routes, route, START_WITHIN).await, true),
            Miss::NoAnswer => (fate(&self.routes, route, relay::EXPLAIN_WITHIN).await, false),
            Miss::Unreachable(_) => (self.routes.doubt(&route.id).await, true),
            Miss::Broken(_) => (self.routes.doubt(&route.id).await, false),
        };
        let repeatable = (unseen || parcel.method.is_safe()) && parcel.body.is_whole();
        let refused = match now {
            Some(Err(rejection)) => refusal::gone(rejection),
            Some(Ok(now)) if now.continues(route) && repeatable && matches!(miss, Miss::NoRun) => {
                sleep(CATCH_UP).await;
                return Ok(now);
            }
            Some(Ok(now)) if now.continues(route) => missed,
            Some(Ok(now)) if repeatable => return Ok(now),
            Some(Ok(now)) if now.is_running() => refusal::rolled_over(&now),
            Some(Ok(now)) => refusal::paused(&now),
            None => missed,
        };
        Err(if unseen { refused } else { refused.not_to_be_repeated() })
    }
}

/// What has become of a run that did not answer. If control still has it running, its worker may
/// know better: it may be starting, or have failed a moment ago.
pub async fn fate(
    routes: &Routes,
    route: &Route,
    patience: Duration,
) -> Option<Result<Route, Rejection>> {
    match routes.doubt(&route.id).await? {
        Ok(now) if now.continues(route) => match timeout(patience, routes.await_run(&now)).await {
            Ok(Some(RunOutcome::Ready(_))) | Err(_) => Some(Ok(now)),
            Ok(_) => routes.doubt(&route.id).await,
        },
        changed => Some(changed),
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
