//! Carries commands, files and preview traffic between clients and workers. Bodies pass through
//! chunk by chunk, and each side reads only as fast as the other writes.
//!
//! `address` finds the sandbox and port that a request names, and `admission` checks its token or
//! signature. `delivery` then sends it to the current run through `upstream`, and `relay` brings
//! the answer back. When there is no answer, `refusal` says why.

mod address;
mod admission;
mod checkpoint;
mod confinement;
mod delivery;
mod observe;
mod refusal;
mod relay;
mod replay;
mod signature;
mod signer_search;
mod upstream;

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::middleware::Next;
use axum::response::Response;
use forkyard_agent_protocol::link::AGENT_PORT;
use forkyard_model::SandboxId;
use forkyard_tls::Credentials;

use crate::api_error::ApiError;
use crate::keyring::Keyring;
use crate::locations::LocationCache;
use crate::operations::Operations;
use crate::stats;
use address::Address;
use signature::Signature;
use signer_search::SignerSearch;
use upstream::WorkerClients;

pub struct Proxy {
    locations: Arc<LocationCache>,
    operations: Arc<Operations>,
    keys: Arc<Keyring>,
    workers: WorkerClients,
    signer_search: SignerSearch,
}

/// The middleware that takes every request which names a sandbox, whatever its path, and every
/// signed URL. Other requests go on to the API.
pub async fn intercept(State(proxy): State<Arc<Proxy>>, request: Request, next: Next) -> Response {
    let address = Address::of(&request);
    let signature = Signature::of(&request);
    let method = request.method().clone();
    let (route, answer) = match (address, signature) {
        (Ok(None), None) => return next.run(request).await,
        (Err(error), _) => ("proxy", Err(error)),
        (Ok(Some(address)), _) if address.port != AGENT_PORT => {
            let is_by_header = request.headers().contains_key(address::ID_HEADER);
            let mut answer = proxy.preview(address, request).await;
            if let (Ok(response), true) = (&mut answer, is_by_header) {
                confinement::under_our_origin(response.headers_mut());
            }
            ("preview", answer)
        }
        (Ok(_), Some(signature)) if signature.has_expired() => ("signed", Ok(refusal::expired())),
        (Ok(address), Some(signature)) => {
            ("signed", proxy.signed(address, signature, request).await)
        }
        (Ok(Some(address)), None) => ("proxy", proxy.with_token(&address.id, request).await),
    };
    let response = answer.unwrap_or_else(refusal::marked);
    stats::answered(&method, route, response.status());
    response
}

impl Proxy {
    pub fn new(
        locations: Arc<LocationCache>,
        operations: Arc<Operations>,
        keys: Arc<Keyring>,
        credentials: Credentials,
    ) -> Self {
        let signer_search = SignerSearch::new(operations.clone(), keys.clone());
        Self {
            locations,
            operations,
            keys,
            workers: WorkerClients::new(credentials),
            signer_search,
        }
    }

    /// Sends a request into a sandbox for a caller with an API key. The caller is not told why a
    /// sandbox is absent, since the sandbox may have been another team's.
    pub async fn send_for(
        &self,
        caller: &Operations,
        id: &SandboxId,
        port: u16,
        request: Request,
    ) -> Result<Response, ApiError> {
        let location =
            self.locations.find(id).await.map_err(|error| refusal::without_reason(id, error))?;
        if !caller.owns(&location) {
            return Err(refusal::absent(id));
        }
        self.deliver(location, port, request).await
    }
}
