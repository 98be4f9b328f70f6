//! What every node does around its role: read a config, log, and serve metrics and health.

pub mod config;
mod endpoints;
pub mod logging;
mod prometheus;
pub mod traces;

use std::io;
use std::net::SocketAddr;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use forkyard_tls::Role;
use forkyard_worker::Error::{PagerEnded, VmmReplaced};
use forkyard_worker::{Embedded, Worker};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use config::NodeConfig;
use endpoints::Endpoints;
use prometheus::Recorder;

pub const EMBEDDED: Embedded = Embedded {
    agent: include_bytes!(concat!(env!("OUT_DIR"), "/forkyard-agent")),
    preload: include_bytes!(concat!(env!("OUT_DIR"), "/libforkyard_preload.so")),
};

/// The wait before a worker restarts itself. A VMM that is just being started shares the worker's
/// sockets and lock for a moment.
const BEFORE_STARTING_AGAIN: Duration = Duration::from_millis(500);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Config(#[from] config::Error),
    #[error("the pager's argument is not its config; only a worker starts a pager")]
    PagerConfig(#[source] serde_json::Error),
    #[error("cannot give the pager a mount namespace of its own, which needs root")]
    Isolate(#[source] io::Error),
    #[error("cannot start the worker again after its pager ended")]
    StartAgain(#[source] io::Error),
    #[error("cannot serve metrics on {address}; set `metrics_listen` to a free local address")]
    MetricsListen { address: SocketAddr, source: io::Error },
    #[error("cannot record metrics")]
    Recorder(#[from] metrics_exporter_prometheus::BuildError),
    #[error(transparent)]
    Role(Box<dyn std::error::Error + Send + Sync>),
}

fn role_error(error: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Error {
    Error::Role(error.into())
}

pub async fn control(file: &Path) -> Result<(), Error> {
    let config = NodeConfig::load(file, forkyard_control::Config::check)?;
    let recorder = init_process(format!("control-{}", config.role.id), &[])?;
    let endpoints = Endpoints::serve(Role::Control, config.metrics_listen, recorder).await?;
    forkyard_control::run(config.role, endpoints.health).await.map_err(role_error)
}

pub async fn gateway(file: &Path) -> Result<(), Error> {
    let config = NodeConfig::load(file, forkyard_gateway::Config::check)?;
    let recorder = init_process("gateway".to_owned(), &[])?;
    let endpoints = Endpoints::serve(Role::Gateway, config.metrics_listen, recorder).await?;
    forkyard_gateway::run(config.role, endpoints.health).await.map_err(role_error)
}

pub async fn worker(file: &Path) -> Result<(), Error> {
    let config = NodeConfig::load(file, forkyard_worker::Config::check)?;
    // The worker changes its working directory.
    let file = std::path::absolute(file).unwrap_or(file.to_owned());
    let here = std::env::current_dir().unwrap_or("/".into());
    let recorder = init_process(config.role.name.to_string(), &[])?;
    let endpoints = Endpoints::serve(Role::Worker, config.metrics_listen, recorder).await?;
    let worker =
        Worker::start(config.role, EMBEDDED, endpoints.health).await.map_err(role_error)?;
    _ = endpoints.pager.set(worker.pager_metrics());
    match worker.run().await {
        Err(error @ (PagerEnded(_) | VmmReplaced)) => {
            tracing::error!(%error, "starting again");
            tokio::time::sleep(BEFORE_STARTING_AGAIN).await;
            let program = std::env::args_os().next().unwrap_or("forkyard".into());
            let mut again = Command::new("/proc/self/exe");
            again.arg0(program).args(["worker", "--config"]).arg(file).current_dir(here);
            Err(Error::StartAgain(again.exec()))
        }
        outcome => outcome.map_err(role_error),
    }
}

pub async fn pager(config: &str) -> Result<(), Error> {
    let config: forkyard_pager::Config =
        serde_json::from_str(config).map_err(Error::PagerConfig)?;
    // The pager's series are served on its worker's page. A label tells them apart, because both
    // processes count traffic with the store.
    let recorder = init_process(format!("{}/pager", config.worker), &[("process", "pager")])?;
    forkyard_pager::run(config, move || recorder.render()).await.map_err(role_error)
}

fn init_process(name: String, labels: &[(&str, &str)]) -> Result<Recorder, Error> {
    logging::init(name.clone());
    traces::export(&name);
    raise_open_file_limit();
    std::thread::spawn(crate::heap::give_back_periodically);
    let recorder = Recorder::install(labels)?;
    forkyard_store::describe_metrics();
    Ok(recorder)
}

/// The usual soft limit, 1,024, is a few dozen sandboxes' worth of sockets and layers.
pub fn raise_open_file_limit() {
    let maximum = getrlimit(Resource::Nofile).maximum;
    if let Err(error) = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }) {
        tracing::warn!(%error, "cannot raise the limit on open files");
    }
}
