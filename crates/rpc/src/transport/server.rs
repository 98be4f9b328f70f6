//! Serves gRPC to other nodes, and checks which roles may make each call. Only gateways may make a
//! call that is not listed.
//!
//! The role is checked from the path, before the body is read. Control also checks that a worker
//! names only itself.

use std::convert::Infallible;

use axum::extract::Request;
use axum::middleware::{Next, from_fn};
use axum::response::Response;
use forkyard_tls::Role::{Control, Gateway, Worker};
use forkyard_tls::{Expected, Listener, Peer, Role};
use hyper_util::rt::TokioExecutor;
use hyper_util::server::conn::auto::Builder;
use tonic::Status;
use tonic::service::Routes;

use super::channel::MAX_CALLS;
use crate::http::{HeadTimeouts, serve_connection};

const GATEWAYS: &[Role] = &[Gateway];
const WORKERS: &[Role] = &[Worker];
const GATEWAYS_AND_WORKERS: &[Role] = &[Gateway, Worker];

/// The `Control` calls that name their callers in `calls.rs`, by their names on the wire.
const CONTROL_CALLERS: &[(&str, &[Role])] =
    include!(concat!(env!("OUT_DIR"), "/control_callers.rs"));

fn roles(service: &str, method: &str) -> &'static [Role] {
    match (service, method) {
        ("Control", _) => {
            let listed = CONTROL_CALLERS.iter().find(|(name, _)| *name == method);
            listed.map_or(GATEWAYS, |(_, roles)| roles)
        }
        ("Raft", _) => &[Control],
        ("Lender", _) => WORKERS,
        ("Certificates", _) | ("Sealing", "Follow") | ("Operator", "Members") => {
            GATEWAYS_AND_WORKERS
        }
        ("Operator", "Report") | ("Sealing", "View") => &Role::ALL,
        _ => GATEWAYS,
    }
}

/// Serves gRPC to the nodes that `listener` lets in. Each call has its [`Peer`] as an extension.
pub async fn serve(mut listener: Listener, routes: Routes) -> Infallible {
    let guarded = routes.into_axum_router().layer(from_fn(guard));
    let mut http = Builder::new(TokioExecutor::new());
    // A node cancels calls as it pleases, which hyper would otherwise take for an attack.
    http.http2().max_concurrent_streams(MAX_CALLS).max_local_error_reset_streams(None);
    loop {
        let link = listener.next().await.0;
        let peer = link.certified_peer().clone();
        tokio::spawn(serve_connection(
            http.clone(),
            link,
            guarded.clone(),
            peer,
            HeadTimeouts::NODES,
        ));
    }
}

async fn guard(request: Request, next: Next) -> Response {
    let call = request.uri().path().strip_prefix("/forkyard.v1.").unwrap_or_default();
    let (service, method) = call.split_once('/').unwrap_or_default();
    let allowed = Expected::AnyOf(roles(service, method));
    let why = match request.extensions().get().map(Peer::identity) {
        Some(caller) if allowed.admits(caller) => return next.run(request).await,
        Some(caller) => format!("only {allowed} may call {call}, and the caller is {caller}"),
        None => "the caller is not a node".to_owned(),
    };
    Status::permission_denied(why).into_http()
}

/// The name of the caller, if it is a worker.
pub fn calling_worker<T>(request: &tonic::Request<T>) -> Option<&forkyard_model::WorkerName> {
    let caller = request.extensions().get::<Peer>()?.identity();
    (caller.role == Worker).then_some(&caller.name)
}

#[test]
fn a_control_call_admits_roles_by_its_name_on_the_wire() {
    assert_eq!(roles("Control", "Tidy"), [Worker]);
    assert_eq!(roles("Control", "NodeAddresses"), [Worker]);
    assert_eq!(roles("Control", "ClaimBlob"), [Gateway, Worker]);
    assert_eq!(roles("Control", "Create"), [Gateway]);
}
