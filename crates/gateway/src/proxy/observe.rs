//! Reads from a sandbox's agent without using the sandbox.

use axum::body::Body;
use axum::response::Response;
use forkyard_agent_protocol::link::AGENT_PORT;
use forkyard_rpc::control::Located;
use http::uri::PathAndQuery;
use http::{HeaderMap, Method};

use super::Proxy;
use super::replay::ReplayableBody;
use super::upstream::OutboundRequest;

impl Proxy {
    /// Makes one attempt at a GET, which neither wakes the sandbox nor puts off its idle timeout.
    /// Returns `None` unless the GET succeeds. The caller bounds the answer's time and size.
    pub async fn observe(&self, located: &Located, path: &'static str) -> Option<Response> {
        let outbound = OutboundRequest {
            method: Method::GET,
            path: PathAndQuery::from_static(path),
            headers: HeaderMap::new(),
            body: ReplayableBody::of(Body::empty()).await.ok()?,
            port: AGENT_PORT,
            token: self.operations.token_of(&located.sandbox.id),
        };
        let response =
            self.workers.attempt(&self.locations.learn(located), &outbound).await.ok()?;
        response.status().is_success().then_some(response)
    }
}
