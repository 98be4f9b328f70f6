//! Decides who may reach a sandbox, before anything is woken or captured.

use axum::extract::Request;
use axum::response::Response;
use forkyard_agent_protocol::link::{AGENT_PORT, BROWSER_PORTS, INTERPRETER_PORT};
use forkyard_model::{SandboxId, TemplateName};
use http::StatusCode;
use tokio::task::coop::consume_budget;

use super::address::Address;
use super::signature::{self, Signature};
use super::{Proxy, refusal};
use crate::api_error::ApiError;
use crate::keyring::{self, Revocation};
use crate::locations::SandboxLocation;
use crate::tokens::{Grant, TokenOwner};

pub const ACCESS_TOKEN_HEADER: &str = "x-access-token";
pub const TRAFFIC_TOKEN_HEADER: &str = "e2b-traffic-access-token";

impl Proxy {
    pub(super) async fn with_token(
        &self,
        id: &SandboxId,
        request: Request,
    ) -> Result<Response, ApiError> {
        let token_owner =
            self.access_token_owner(id, &request).ok_or_else(|| no_access_token(id))?;
        self.send_to_agent(id, token_owner, request).await
    }

    pub(super) async fn preview(
        &self,
        Address { id, port }: Address,
        request: Request,
    ) -> Result<Response, ApiError> {
        let access = self.access_token_owner(&id, &request);
        let traffic =
            owner_in_header(&request, TRAFFIC_TOKEN_HEADER, &self.operations.tokens().traffic(&id));
        let mut token_owners = Vec::new();
        // The interpreter runs any code that it is sent, so it needs the access token. Calls on
        // contexts are exempt, since the SDK sends only the traffic token with them.
        if port == INTERPRETER_PORT && request.uri().path().split('/').nth(1) != Some("contexts") {
            token_owners.push(access.ok_or_else(|| no_access_token(&id))?);
        }
        let location =
            self.locations.find(&id).await.map_err(|error| refusal::without_reason(&id, error))?;
        if location.spec.policy.private_preview {
            token_owners.push(traffic.ok_or_else(|| private(&id))?);
        } else if token_owners.is_empty() && self.controls_a_stock_template(&location, port) {
            token_owners.push(access.or(traffic).ok_or_else(|| never_public(&id, port))?);
        }
        let mut revocation = None;
        for token_owner in token_owners {
            revocation = revocation.or(self.keys.check_token_owner(token_owner).await?);
        }
        self.deliver_until(revocation, location, port, request).await
    }

    pub(super) async fn signed(
        &self,
        address: Option<Address>,
        signature: Signature,
        mut request: Request,
    ) -> Result<Response, ApiError> {
        let signer = match address {
            Some(Address { id, .. }) => self.signer_in(&id, &signature).await.map(|it| (id, it)),
            None => self.signer_search.signer_of(signature).await?,
        };
        let (id, token_owner) = signer.ok_or_else(|| {
            ApiError::new(
                StatusCode::UNAUTHORIZED,
                "the signature is not valid for this path, user, method and expiry, or its \
                 sandbox has ended, or its API key has been revoked; ask the SDK for a new URL",
            )
        })?;
        *request.uri_mut() = signature::unsigned(request.uri()).map_err(ApiError::bad_request)?;
        self.send_to_agent(&id, token_owner, request).await
    }

    fn access_token_owner(&self, id: &SandboxId, request: &Request) -> Option<TokenOwner> {
        owner_in_header(request, ACCESS_TOKEN_HEADER, &self.operations.tokens().access(id))
    }

    fn controls_a_stock_template(&self, location: &SandboxLocation, port: u16) -> bool {
        match port {
            // A gateway of the first release gives a public sandbox's clients no traffic token.
            INTERPRETER_PORT => !self.keys.is_at_first_level(),
            // Any other template may have been built on the browser's.
            _ => BROWSER_PORTS.contains(&port) && location.template != TemplateName::base(),
        }
    }

    /// Finds the owner whose token for this sandbox made the signature.
    async fn signer_in(&self, id: &SandboxId, signature: &Signature) -> Option<TokenOwner> {
        let grant = self.operations.tokens().access(id);
        for is_again in [false, true] {
            if is_again {
                // Another gateway may have issued the signer's key a moment ago.
                self.keys.refresh().await;
            }
            let token_owners = Vec::from_iter(self.keys.token_owners().all());
            for token_owner in token_owners {
                if signature.was_made_with(&grant.token(token_owner)) {
                    return Some(token_owner);
                }
                consume_budget().await;
            }
        }
        None
    }

    /// Sends a request to a sandbox's agent, and wakes a paused sandbox if its policy says so. The
    /// guest's answer is `Ok` whatever its status. A sandbox that has ended, or stays paused, gives
    /// a 502 that says "was not found".
    async fn send_to_agent(
        &self,
        id: &SandboxId,
        token_owner: TokenOwner,
        request: Request,
    ) -> Result<Response, ApiError> {
        let revocation = self.keys.check_token_owner(token_owner).await?;
        let location = self.locations.find(id).await.map_err(refusal::lookup_failed)?;
        self.deliver_until(revocation, location, AGENT_PORT, request).await
    }

    /// Delivers a request unless `revocation` fires first. The revocation also travels in the
    /// request's extensions, so that it can cut the answer short.
    async fn deliver_until(
        &self,
        revocation: Option<Revocation>,
        location: SandboxLocation,
        port: u16,
        mut request: Request,
    ) -> Result<Response, ApiError> {
        request.extensions_mut().insert(revocation.clone());
        let revocation = revocation.unwrap_or_default();
        let delivery = self.deliver(location, port, request);
        revocation.run_until_cancelled(delivery).await.unwrap_or_else(|| Err(keyring::revoked()))
    }
}

/// The owner of the token in one of a request's headers, if that token derives from `grant`.
fn owner_in_header(request: &Request, header: &str, grant: &Grant) -> Option<TokenOwner> {
    request.headers().get_all(header).iter().find_map(|token| grant.owner_of(token.as_bytes()))
}

fn no_access_token(id: &SandboxId) -> ApiError {
    ApiError::new(
        StatusCode::UNAUTHORIZED,
        format_args!(
            "X-Access-Token is missing or is not the token of sandbox {id}; send the \
             envdAccessToken that GET /sandboxes/{id} returns"
        ),
    )
}

fn private(id: &SandboxId) -> ApiError {
    ApiError::new(
        StatusCode::FORBIDDEN,
        format_args!(
            "the previews of sandbox {id} are private; send its trafficAccessToken in the header \
             {TRAFFIC_TOKEN_HEADER}"
        ),
    )
}

fn never_public(id: &SandboxId, port: u16) -> ApiError {
    ApiError::new(
        StatusCode::UNAUTHORIZED,
        format_args!(
            "port {port} controls a stock template, so it is not public; send the trafficAccessToken \
             of sandbox {id} in {TRAFFIC_TOKEN_HEADER}, or its envdAccessToken in {ACCESS_TOKEN_HEADER}"
        ),
    )
}
