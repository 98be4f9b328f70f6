//! Reads from a sandbox's agent without using the sandbox.

use axum::body::Body;
use axum::response::Response;
use forkyard_agent_protocol::link::AGENT_PORT;
use forkyard_rpc::control::Located;
use http::uri::PathAndQuery;
use http::{HeaderMap, Method};

use super::Proxy;
use super::hop::Parcel;
use super::replay::Replay;

impl Proxy {
    /// One attempt at a GET, which neither wakes the sandbox nor puts off its idle timeout. `None`
    /// unless it succeeds. The caller bounds the answer's time and size.
    pub async fn observe(&self, located: &Located, path: &'static str) -> Option<Response> {
        let parcel = Parcel {
            method: Method::GET,
            path: PathAndQuery::from_static(path),
            headers: HeaderMap::new(),
            body: Replay::of(Body::empty()).await.ok()?,
            port: AGENT_PORT,
            token: self.operations.token_of(&located.sandbox.id),
        };
        let response = self.workers.attempt(&self.locations.learn(located), &parcel).await.ok()?;
        response.status().is_success().then_some(response)
    }
}
