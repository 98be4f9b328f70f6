//! Serves and captures the memory and disk of every run on one worker.
//!
//! Memory is served through userfaultfd (`page_faults`) and disks through FUSE (`fuse`), both from
//! immutable layers that all runs share (`layer`, `snapshots`). A `vm` joins one guest's `memory`
//! and `disk`, and takes its captures. The `budget` decides which pages stay in memory.
//!
//! The pager is a process of its own, which its worker drives over a Unix socket (`service`). It
//! outlives that worker, for the next one to take over. When the pager ends, whatever is not in the
//! store yet is lost, and its VMMs end with it.

mod brake;
mod budget;
mod disk;
mod error;
mod failure;
mod fuse;
mod image;
mod layer;
mod memory;
mod outage;
mod page_faults;
mod remote_snapshot;
mod service;
mod snapshots;
mod sparse_file;
mod stats;
mod vm;
mod working_set;

use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::Arc;

pub use error::Error;
use forkyard_rpc::WorkerChannels;
pub use forkyard_rpc::pager::Config;
use forkyard_rpc::pager::SOCKET_NAME;
use forkyard_store::{Cache, Location, Store};
use forkyard_sys::IoContext;
use forkyard_tls::{Credentials, Expected, Role};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;
use tokio::net::UnixListener;

/// Moves the process into a mount namespace of its own, so that its mount vanishes with it. Call it
/// before any thread is started.
pub fn isolate() -> io::Result<()> {
    forkyard_sys::namespace::private_mounts()
}

/// Prints one line when it is ready, and serves until it is of no more use.
pub async fn run(
    config: Config,
    render_metrics: impl Fn() -> String + Send + Sync + 'static,
) -> Result<(), Error> {
    stats::describe();
    let store = Store::open(&config.store.parse::<Location>()?, &config.region)?;
    let cache = Arc::new(Cache::open(&config.cache_dir, config.cache_bytes)?);
    // The pager runs in its worker's folder, where the worker keeps the renewal of the certificate
    // that they share.
    let folder = ".".as_ref();
    let role = Expected::AnyOf(&[Role::Worker]);
    let credentials = Credentials::load_renewed(&config.node_certificate, folder, role)?;
    let lenders = WorkerChannels::new(&credentials);
    let spill = layer::SpillSpace::new(
        config.dir.clone(),
        config.memory.spill_bytes,
        config.reserve_bytes.saturating_add(disk::BALLAST_BYTES),
    );
    let snapshots = snapshots::LocalSnapshots::start(
        store,
        cache,
        lenders,
        config.dir.clone(),
        spill,
        config.memory.reserve_bytes,
    );
    tokio::spawn(snapshots.reclaimer.clone().keep_ballast(config.reserve_bytes));
    let budget = budget::Budget::start(config.memory, snapshots.clone())?;

    let service = service::Service::new(&config, snapshots, budget, Box::new(render_metrics))?;
    let socket: PathBuf = config.dir.join(SOCKET_NAME);
    let listener = UnixListener::bind(socket).context("listen for the worker")?;
    writeln!(io::stdout(), "ready").context("tell the worker that the pager is ready")?;

    let lifeline_closed = async {
        if !config.tied {
            return std::future::pending().await;
        }
        let (cut, lifeline_closed) = tokio::sync::oneshot::channel();
        let wait = || poll(&mut [PollFd::new(&io::stdin(), PollFlags::IN)], None);
        std::thread::spawn(move || cut.send(retry_on_intr(wait)));
        lifeline_closed.await
    };
    service.serve(listener, lifeline_closed).await
}
