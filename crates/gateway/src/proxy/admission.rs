//! Who may reach a sandbox. It is decided before anything is woken or captured.

use axum::extract::Request;
use axum::response::Response;
use forkyard_guest::link::INTERPRETER_PORT;
use forkyard_model::SandboxId;
use http::{HeaderMap, StatusCode};
use subtle::ConstantTimeEq;

use super::address::Address;
use super::signature::{self, Signature};
use super::{Proxy, refusal};
use crate::api_error::ApiError;

pub const ACCESS_TOKEN_HEADER: &str = "x-access-token";
pub const TRAFFIC_TOKEN_HEADER: &str = "e2b-traffic-access-token";

impl Proxy {
    fn check_token(&self, id: &SandboxId, request: &Request) -> Result<(), ApiError> {
        if !carries(request.headers(), ACCESS_TOKEN_HEADER, &self.operations.token_of(id)) {
            return Err(ApiError::new(
                StatusCode::UNAUTHORIZED,
                format_args!(
                    "X-Access-Token is missing or is not the token of sandbox {id}; send the \
                     envdAccessToken that GET /sandboxes/{id} returns"
                ),
            ));
        }
        Ok(())
    }

    pub(super) async fn with_token(
        &self,
        id: &SandboxId,
        request: Request,
    ) -> Result<Response, ApiError> {
        self.check_token(id, &request)?;
        self.send(id, request).await
    }

    pub(super) async fn preview(
        &self,
        Address { id, port }: Address,
        request: Request,
    ) -> Result<Response, ApiError> {
        // It runs any code that it is sent. The SDK sends no token with its calls on contexts.
        if port == INTERPRETER_PORT && request.uri().path().split('/').nth(1) != Some("contexts") {
            self.check_token(&id, &request)?;
        }
        let route = self.routes.find(&id).await.map_err(|error| refusal::discreet(&id, error))?;
        let token = || self.operations.traffic_token_of(&id);
        if route.spec.policy.private_preview
            && !carries(request.headers(), TRAFFIC_TOKEN_HEADER, &token())
        {
            return Err(ApiError::new(
                StatusCode::FORBIDDEN,
                format_args!(
                    "the previews of sandbox {id} are private; send its trafficAccessToken in the \
                     header {TRAFFIC_TOKEN_HEADER}"
                ),
            ));
        }
        self.deliver(route, port, request).await
    }

    pub(super) async fn signed(
        &self,
        address: Option<Address>,
        signature: Signature,
        mut request: Request,
    ) -> Result<Response, ApiError> {
        let signer = match address {
            Some(Address { id, .. }) => {
                signature.was_made_with(&self.operations.token_of(&id)).then_some(id)
            }
            None => self.directory.signer_of(signature).await?,
        };
        let id = signer.ok_or_else(|| {
            ApiError::new(
                StatusCode::UNAUTHORIZED,
                "the signature is not valid for this path, user, method and expiry, or its \
                 sandbox has ended; ask the SDK for a new URL",
            )
        })?;
        *request.uri_mut() = signature::unsigned(request.uri()).map_err(ApiError::bad_request)?;
        self.send(&id, request).await
    }
}

fn carries(headers: &HeaderMap, name: &str, token: &str) -> bool {
    headers.get_all(name).iter().any(|offered| offered.as_bytes().ct_eq(token.as_bytes()).into())
}
