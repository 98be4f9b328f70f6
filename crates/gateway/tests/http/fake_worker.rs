//! A worker whose starts end as a test says, and whose guests echo what they are sent.

use std::collections::BTreeMap;
use std::time::Duration;

use axum::extract::{Request, State};
use axum::response::{IntoResponse, Response};
use axum::{Json, Router};
use forkyard_catalog::Addresses;
use forkyard_model::SandboxId;
use forkyard_rpc::worker::worker_server::{Worker, WorkerServer};
use forkyard_rpc::worker::*;
use forkyard_tls::{Credentials, Expected, Listener};
use serde_json::json;
use tokio::net::TcpSocket;
use tokio::sync::{mpsc, oneshot};
use tonic::service::Routes;

use crate::fake_control::FakeControl;
use crate::region::listen;

pub const READY: RunOutcome = RunOutcome::Ready(Timings {
    wait: Duration::from_micros(1500),
    restore: Duration::from_millis(2),
    handshake: Duration::from_millis(3),
});

/// A start that waits for the test's verdict.
pub type Waiting = (SandboxId, oneshot::Sender<RunOutcome>);

/// Hands each start to the test. Without a channel, every run is ready at once.
struct Starts(Option<mpsc::UnboundedSender<Waiting>>);

#[tonic::async_trait]
impl Worker for Starts {
    async fn await_run(
        &self,
        request: tonic::Request<AwaitRun>,
    ) -> Result<tonic::Response<RunOutcome>, tonic::Status> {
        let Some(test) = &self.0 else { return Ok(READY.into()) };
        let (verdict, outcome) = oneshot::channel();
        test.send((request.into_inner().sandbox, verdict)).expect("the test listens");
        Ok(outcome.await.expect("the test decides").into())
    }

    async fn await_network(
        &self,
        request: tonic::Request<AwaitRun>,
    ) -> Result<tonic::Response<NetworkOutcome>, tonic::Status> {
        Ok(tonic::Response::new(match self.await_run(request).await?.into_inner() {
            RunOutcome::Failed(why) => Err(why),
            _ => Ok(()),
        }))
    }

    async fn await_capture(
        &self,
        _: tonic::Request<AwaitCapture>,
    ) -> Result<tonic::Response<CaptureOutcome>, tonic::Status> {
        Ok(Some(Ok(())).into())
    }

    async fn unstored(
        &self,
        _: tonic::Request<forkyard_model::SandboxId>,
    ) -> Result<tonic::Response<forkyard_rpc::worker::Lines>, tonic::Status> {
        Ok(Vec::new().into())
    }

    async fn run_memory(
        &self,
        _: tonic::Request<AwaitRun>,
    ) -> Result<tonic::Response<MeasuredMemory>, tonic::Status> {
        let memory = RunMemory {
            private_bytes: 5,
            shared_bytes: 9 << 20,
            spilled_bytes: 7 << 20,
            shrunk: true,
            waiting: Some("no room".into()),
        };
        Ok(Some(memory).into())
    }

    async fn captured_bytes(
        &self,
        _: tonic::Request<SnapshotIds>,
    ) -> Result<tonic::Response<CapturedBytes>, tonic::Status> {
        Ok(Vec::new().into())
    }
}

pub async fn start(
    control: FakeControl,
    credentials: Credentials,
    test: Option<mpsc::UnboundedSender<Waiting>>,
) -> Addresses {
    let (rpc_listener, rpc) = listen().await;
    let (proxy_listener, proxy) = listen().await;
    let secured = |listener| Listener::for_nodes(listener, &credentials, Expected::GATEWAY);
    let routes = Routes::new(WorkerServer::new(Starts(test)));
    tokio::spawn(forkyard_rpc::serve(secured(rpc_listener), routes));
    let app = Router::new().fallback(guest).with_state(control);
    tokio::spawn(axum::serve(secured(proxy_listener), app).into_future());
    Addresses { rpc, proxy }
}

/// Returns an address that refuses connections for as long as its socket is kept.
pub fn dead() -> (Addresses, TcpSocket) {
    let socket = TcpSocket::new_v4().expect("a socket");
    socket.bind(([127, 0, 0, 1], 0).into()).expect("a free port");
    let address = socket.local_addr().expect("an address").to_string();
    (Addresses { rpc: address.clone(), proxy: address }, socket)
}

async fn guest(State(control): State<FakeControl>, request: Request) -> Response {
    let headers = request.headers().iter();
    let headers: BTreeMap<_, _> =
        headers.map(|(name, value)| (name.as_str(), value.to_str().unwrap_or_default())).collect();
    let id: SandboxId = headers[SANDBOX_HEADER].parse().expect("an id");
    let run = {
        let mut state = control.state.lock();
        // Like a follower that lags, the worker has not heard of an end.
        let run = state.sandboxes.get(&id).or_else(|| state.follower.as_ref()?.get(&id)).cloned();
        let run = run.filter(|run| run.sandbox.epoch.to_string() == headers[EPOCH_HEADER]);
        if request.uri() == "/rolled-back" && headers[EPOCH_HEADER] == "1" {
            state.sandboxes.get_mut(&id).expect("it runs").sandbox.epoch.0 += 1;
        }
        run
    };
    let token = headers.get(TOKEN_HEADER).copied().unwrap_or_default();
    let refusal = match run {
        None => REFUSAL_NO_RUN,
        Some(run) if !run.sandbox.token.admits(token.as_bytes()) => REFUSAL_BAD_TOKEN,
        _ if request.uri() == "/deaf" => REFUSAL_NO_ANSWER,
        _ if request.uri() == "/rolled-back" && headers[EPOCH_HEADER] == "1" => REFUSAL_NO_ANSWER,
        _ if request.uri() == "/closed" => REFUSAL_PORT_CLOSED,
        _ if request.uri() == "/echo" => return Response::new(request.into_body()),
        _ => {
            let seen = json!({"uri": request.uri().to_string(), "headers": headers});
            return ([("forkyard-note", "private")], Json(seen)).into_response();
        }
    };
    (http::StatusCode::BAD_GATEWAY, [(REFUSAL_HEADER, refusal)]).into_response()
}
