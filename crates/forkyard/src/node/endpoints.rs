//! The metrics and health endpoints at `metrics_listen`. A node serves them before its role starts.

use std::net::SocketAddr;
use std::sync::{Arc, OnceLock};

use axum::Router;
use axum::extract::State;
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use axum::routing::get;
use forkyard_rpc::{HeadTimeouts, Health, serve_http};
use forkyard_tls::Role;
use forkyard_worker::PagerMetrics;
use metrics::{describe_gauge, gauge};
use tokio::net::TcpListener;

use super::Error;
use super::prometheus::{Recorder, merge, page_of};

const TEXT_FORMAT: &str = "text/plain; version=0.0.4; charset=utf-8";
const BUILD_INFO: &str = "forkyard_build_info";
const READY: &str = "forkyard_ready";

#[derive(Clone)]
pub struct Endpoints {
    recorder: Recorder,
    pub health: Health,
    /// The source of the pager's metrics, which a worker sets once it has a pager.
    pub pager: Arc<OnceLock<PagerMetrics>>,
}

impl Endpoints {
    pub async fn serve(role: Role, address: SocketAddr, recorder: Recorder) -> Result<Self, Error> {
        let refused = |source| Error::MetricsListen { address, source };
        let listener = TcpListener::bind(address).await.map_err(refused)?;
        let health = Health::served_at(listener.local_addr().map_err(refused)?);
        describe_gauge!(READY, "1 if /readyz answers 200, else 0.");
        describe_gauge!(BUILD_INFO, "Always 1; the labels say what this node is.");
        gauge!(BUILD_INFO, "kind" => role.as_str(), "version" => env!("CARGO_PKG_VERSION")).set(1);
        let endpoints = Self { recorder, health, pager: Arc::default() };
        let routes = Router::new()
            .route("/metrics", get(exposition))
            .route("/healthz", get(async || "alive\n"))
            .route("/readyz", get(readiness));
        tokio::spawn(serve_http(
            listener,
            routes.with_state(endpoints.clone()),
            HeadTimeouts::CLIENTS,
        ));
        Ok(endpoints)
    }
}

async fn exposition(State(endpoints): State<Endpoints>) -> impl IntoResponse {
    let pager_metrics = async {
        match endpoints.pager.get() {
            Some(pager) => pager.render().await,
            None => String::new(),
        }
    };
    let (pager_metrics, readiness) = tokio::join!(pager_metrics, endpoints.health.readiness());
    gauge!(READY).set(u8::from(readiness.is_ok()));
    let own = endpoints.recorder.render();
    let memory = endpoints.pager.get().map(|pager| page_of(|| pager.record_memory()));
    ([(CONTENT_TYPE, TEXT_FORMAT)], merge(&[&own, &memory.unwrap_or_default(), &pager_metrics]))
}

async fn readiness(State(endpoints): State<Endpoints>) -> (StatusCode, String) {
    match endpoints.health.readiness().await {
        Ok(()) => (StatusCode::OK, "ready\n".to_owned()),
        Err(reason) => (StatusCode::SERVICE_UNAVAILABLE, format!("not ready: {reason}\n")),
    }
}
