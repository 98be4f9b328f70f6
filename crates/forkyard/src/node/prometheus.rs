//! A process's metrics, and the page that serves them.

use std::net::SocketAddr;
use std::time::Duration;

use axum::Router;
use axum::http::header::CONTENT_TYPE;
use axum::routing::get;
use metrics_exporter_prometheus::{BuildError, Matcher, PrometheusBuilder, PrometheusHandle};
use tokio::net::TcpListener;

use super::Error;

/// From a page fault to a template's build.
const SECONDS: [f64; 22] = [
    0.000_025, 0.000_1, 0.000_25, 0.000_5, 0.001, 0.002_5, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25,
    0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 120.0, 300.0, 600.0,
];

/// Samples pile up until they are folded into buckets, whether or not anyone scrapes.
const UPKEEP_EVERY: Duration = Duration::from_secs(5);

const TEXT_FORMAT: &str = "text/plain; version=0.0.4; charset=utf-8";

#[derive(Clone)]
pub struct Recorder(PrometheusHandle);

impl Recorder {
    pub fn install() -> Result<Self, BuildError> {
        let handle = builder()?.install_recorder()?;
        let kept = handle.clone();
        tokio::spawn(async move {
            loop {
                tokio::time::sleep(UPKEEP_EVERY).await;
                kept.run_upkeep();
            }
        });
        Ok(Self(handle))
    }

    pub fn render(&self) -> String {
        self.0.render()
    }
}

/// A histogram without buckets would be a summary, which cannot be added up across nodes.
fn builder() -> Result<PrometheusBuilder, BuildError> {
    let counts_and_sizes: Vec<_> = (0..=18).map(|power| 4_f64.powi(power)).collect();
    PrometheusBuilder::new()
        .set_buckets(&counts_and_sizes)?
        .set_buckets_for_metric(Matcher::Suffix("_seconds".to_owned()), &SECONDS)
}

pub struct Endpoint(TcpListener);

impl Endpoint {
    pub async fn bind(address: SocketAddr) -> Result<Self, Error> {
        let bound = TcpListener::bind(address).await;
        bound.map(Self).map_err(|source| Error::MetricsListen { address, source })
    }

    /// Serves `/metrics` from now on: this process's, and then the text that `appendix` gives.
    pub fn serve<F: Future<Output = String> + Send>(
        self,
        recorder: Recorder,
        appendix: impl Fn() -> F + Clone + Send + Sync + 'static,
    ) {
        metrics::describe_gauge!("forkyard_build_info", "Always 1; the label is the version");
        metrics::gauge!("forkyard_build_info", "version" => env!("CARGO_PKG_VERSION")).set(1);
        let page = move || async move {
            let appendix = appendix().await;
            ([(CONTENT_TYPE, TEXT_FORMAT)], recorder.render() + &appendix)
        };
        tokio::spawn(axum::serve(self.0, Router::new().route("/metrics", get(page))).into_future());
    }
}

#[test]
fn every_histogram_has_buckets_that_suit_its_unit() {
    let recorder = builder().unwrap().build_recorder();
    metrics::with_local_recorder(&recorder, || {
        metrics::histogram!("forkyard_a_seconds").record(0.000_2);
        metrics::histogram!("forkyard_b_bytes").record(4000);
    });
    let page = recorder.handle().render();
    for line in [
        "forkyard_a_seconds_bucket{le=\"0.0001\"} 0",
        "forkyard_a_seconds_bucket{le=\"0.00025\"} 1",
        "forkyard_b_bytes_bucket{le=\"4096\"} 1",
    ] {
        assert!(page.contains(line), "{page}");
    }
}
