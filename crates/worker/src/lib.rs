//! Makes one host match its assignments.
//!
//! A worker pulls its whole desired state from control and reconciles. One task owns each run, and
//! a pager process of the worker's own serves all their memory and disks. Losing control kills
//! nothing. When the worker ends, its pager and VMMs end too, and its next start tells control so.

mod checkpoints;
mod config;
mod error;
mod folder;
mod host;
mod identity;
mod machine;
mod membership;
mod pager;
mod proxy;
mod reconcile;
mod run;
mod service;
mod snapshot;
mod spares;
mod stats;
mod template;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

pub use config::{Config, Embedded};
pub use error::Error;
use forkyard_catalog::{Addresses, Offer};
use forkyard_model::Incarnation;
use forkyard_rpc::{Leader, chain};
use forkyard_store::Store;
pub use pager::PagerMetrics;
use tokio::net::TcpListener;
use tokio::sync::watch;

use crate::folder::Folder;
use crate::host::Host;
use crate::machine::Workshop;
use crate::membership::Membership;
use crate::pager::PagerProcess;
use crate::reconcile::Reconciler;

/// No upload takes a day, so one that old has been abandoned.
const STALE_UPLOAD: Duration = Duration::from_secs(24 * 3600);
const CLEAR_UPLOADS_EVERY: Duration = Duration::from_secs(6 * 3600);

/// Checks the host, and builds and probes what later starts then find in the template cache.
pub async fn preflight(config: &Config, embedded: Embedded) -> Result<(), Error> {
    Host::survey(config, embedded).await.map(drop)
}

/// A worker that has joined its region, and takes no work until it is run.
pub struct Worker {
    config: Config,
    host: Host,
    store: Store,
    pager: PagerProcess,
    membership: Membership,
    rpc: TcpListener,
    proxy: TcpListener,
    _folder: Folder,
}

impl Worker {
    /// Makes the worker's folder the working directory, so that socket paths are short.
    pub async fn start(config: Config, embedded: Embedded) -> Result<Self, Error> {
        let config = config.checked()?;
        let leader = Leader::new(&config.controls)?;
        let rpc = listen("listen", config.listen).await?;
        let proxy = listen("proxy_listen", config.proxy_listen).await?;
        let host = Host::survey(&config, embedded).await?;
        config.store.prepare().await?;
        let folder = Folder::enter(&config.dir)?;

        let cluster = folder.cluster(&leader).await?;
        let store = Store::open(&config.store, &cluster.to_string())?;
        let scratch = folder::SCRATCH.as_ref();
        let pager = PagerProcess::start(
            &config,
            &config.store,
            &cluster.to_string(),
            scratch,
            folder::CACHE.as_ref(),
        )
        .await?;
        let offer = Offer {
            name: config.name.clone(),
            incarnation: Incarnation(rand::random()),
            addresses: Addresses {
                rpc: config.advertised(&rpc)?,
                proxy: config.advertised(&proxy)?,
            },
            capacity: config.capacity(),
            compat: host.launcher.compat(),
            level: forkyard_catalog::FORMAT_LEVEL,
        };
        stats::describe(&offer);
        tracing::info!(vmm = %offer.compat, memory_mib = offer.capacity.memory_mib, "joining");
        let membership = Membership::join(leader, cluster, offer).await?;
        Ok(Self { config, host, store, pager, membership, rpc, proxy, _folder: folder })
    }

    pub fn pager_metrics(&self) -> PagerMetrics {
        PagerMetrics::of(self.pager.client())
    }

    pub async fn run(mut self) -> Result<(), Error> {
        let pager = self.pager.client();
        let workshop = Workshop::new(&self.host, pager.clone(), folder::SCRATCH.as_ref())?;
        let membership = Arc::new(self.membership);
        let (assigned, assignments) = watch::channel(Arc::default());
        let (reconciler, runs) =
            Reconciler::new(workshop, membership.clone(), self.config.spare_vmms);
        let base = template::install_base(
            &self.config,
            &self.host,
            &self.store,
            &membership,
            assignments.clone(),
        );
        tokio::select! {
            error = self.pager.ended() => Err(error),
            error = membership.hold_lease(pager.clone()) => Err(error),
            error = membership.pull(assigned) => Err(error),
            () = reconciler.follow(assignments) => Ok(()),
            Err(error) = base => Err(error),
            served = service::serve(self.rpc, runs.clone(), pager) => served,
            served = proxy::serve(self.proxy, runs) => served,
            () = clear_uploads(&self.store) => Ok(()),
        }
    }
}

async fn listen(key: &'static str, address: SocketAddr) -> Result<TcpListener, Error> {
    TcpListener::bind(address).await.map_err(|source| Error::Listen { key, address, source })
}

async fn clear_uploads(store: &Store) {
    loop {
        match store.clear_uploads(SystemTime::now() - STALE_UPLOAD).await {
            Ok(0) => {}
            Ok(count) => tracing::info!(count, "cleared abandoned uploads"),
            Err(error) => tracing::warn!(error = chain(&error), "cannot clear abandoned uploads"),
        }
        tokio::time::sleep(CLEAR_UPLOADS_EVERY).await;
    }
}
