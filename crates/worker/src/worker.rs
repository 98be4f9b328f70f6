//! A worker's start-up, and the long-lived tasks that it then runs.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use forkyard_catalog::{Addresses, Offer};
use forkyard_egress::Egress;
use forkyard_model::{Accelerator, Revision};
use forkyard_net::Slots;
use forkyard_rpc::{Health, Leader, chain};
use forkyard_store::{LONGEST_UPLOAD, Store};
use forkyard_tls::{Credentials, Expected, Listener, Role};
use tokio::net::TcpListener;
use tokio::sync::watch;

use crate::config::{Config, Embedded};
use crate::control::membership::{Membership, until_available};
use crate::control::node_addresses;
use crate::control::object_keys::ObjectKeyFollower;
use crate::error::Error;
use crate::host::folder::{self, Folder};
use crate::host::pressure::{Pressure, keeps_a_budget};
use crate::host::{Host, ImageNeed};
use crate::machine::{MachineFactory, Spares};
use crate::measurement::Measurements;
use crate::pager::{PagerMetrics, PagerProcess};
use crate::reconcile::Reconciler;
use crate::recovery::Recovered;
use crate::server::{grpc, proxy, readiness};
use crate::snapshot::holds::{HoldReleaser, Uses};
use crate::template::BaseInstaller;
use crate::{recovery, stats};

const CLEAR_UPLOADS_EVERY: Duration = Duration::from_secs(6 * 3600);

/// Checks the host. This builds the guests' image and probes the VMM, and leaves the results in the
/// template cache for later starts.
pub async fn preflight(config: &Config, embedded: Embedded) -> Result<(), Error> {
    Host::probe(&config.clone().checked()?, embedded, ImageNeed::Recent).await.map(drop)
}

/// A worker that has joined its region, and takes no work until it is run.
pub struct Worker {
    config: Config,
    host: Host,
    store: Store,
    pager: PagerProcess,
    memory: Measurements,
    recovered: Recovered,
    membership: Membership,
    egress: Arc<Egress>,
    rpc: Listener,
    proxy: Listener,
    health: Health,
    folder: Folder,
}

impl Worker {
    /// Makes the worker's folder the working directory, so that socket paths are short.
    pub async fn start(config: Config, embedded: Embedded, health: Health) -> Result<Self, Error> {
        stats::describe();
        health
            .set_not_ready("it is checking its host and its store, and building the guests' image");
        let config = config.checked()?;
        let keys = forkyard_encryption::Keys::beside(&config.node_certificate)?;
        let egress = Egress::new(config.egress.clone(), &keys.derive("egress authority"))?.into();
        recovery::reap_earlier_children();
        let itself = Expected::Worker(config.name.clone());
        let credentials = Credentials::load_renewed(&config.node_certificate, &config.dir, itself)?;
        let leader = Leader::new(&config.controls, &credentials)?;
        let renewing = leader.clone().keep_renewed(credentials.clone());
        let rpc = listen("listen", config.listen).await?;
        let proxy = listen("proxy_listen", config.proxy_listen).await?;
        // A store or a mirror that is down must not keep a worker from its sandboxes.
        let has_joined = Folder::has_joined(&config.dir);
        let need = if has_joined { ImageNeed::Optional } else { ImageNeed::Any };
        let host = Host::probe(&config, embedded, need).await?;
        if !has_joined {
            config.store.prepare().await?;
        }
        let folder = Folder::enter(&config.dir)?;

        health
            .set_not_ready("it has not joined the region; it waits for a leader, or for its pager");
        let ask_control = async { Ok(until_available(|| leader.region(())).await?.cluster) };
        let cluster = folder.cluster(ask_control).await?;
        let object_keys = ObjectKeyFollower::start(&leader, &keys).await?;
        let store = Store::open(&config.store, &cluster.to_string())?;
        let store = store.with_keyring(object_keys.keyring.clone());
        let (pager, recovered) = recovery::find_or_start_pager(&config, &folder, cluster).await?;
        let level = object_keys.send_to_pager(pager.client()).await?;
        tokio::spawn(object_keys.follow(pager.client()));
        if has_joined {
            tokio::spawn(recovery::update_store_key(config.store.clone(), pager.client()));
        }
        let offer = Offer {
            name: config.name.clone(),
            incarnation: pager.incarnation,
            addresses: Addresses {
                rpc: config.advertised(&rpc)?,
                proxy: config.advertised(&proxy)?,
            },
            metrics: health.metrics.map(|bound| config.advertised_metrics(bound)).transpose()?,
            capacity: config.capacity(keeps_a_budget(&pager.client()).await),
            compat: host.launcher.compat(),
            capabilities: Some(host.launcher.capabilities().clone()),
            level,
        };
        tracing::info!(vmm = %offer.compat, memory_mib = offer.capacity.memory_mib, "joining");
        if config.accelerator == Accelerator::Tcg {
            tracing::warn!("`accelerator` is tcg, which is slow and no security boundary");
        }
        let membership =
            Membership::join(leader, cluster, offer.clone(), keys, store.clone()).await?;
        stats::joined(&offer);
        tokio::spawn(renewing);
        let rpc =
            Listener::for_nodes(rpc, &credentials, Expected::AnyOf(&[Role::Gateway, Role::Worker]));
        let proxy = Listener::for_nodes(proxy, &credentials, Expected::GATEWAY);
        Ok(Self {
            config,
            host,
            store,
            pager,
            memory: Measurements::default(),
            recovered,
            membership,
            egress,
            rpc,
            proxy,
            health,
            folder,
        })
    }

    pub fn pager_metrics(&self) -> PagerMetrics {
        PagerMetrics { pager: self.pager.client(), memory: self.memory.clone() }
    }

    /// After [`Error::PagerEnded`], start the process again: it then joins as a new incarnation.
    /// Do so after [`Error::VmmReplaced`] too: it then adopts its runs, and offers the new VMM.
    pub async fn run(self) -> Result<(), Error> {
        let Self { config, host, store, recovered, egress, .. } = self;
        let pager = self.pager.client();
        let membership = Arc::new(self.membership);
        node_addresses::block_region_nodes(&egress, &config, &membership).await;
        let slots = Slots::default();
        let factory =
            MachineFactory::new(&host, slots.clone(), pager.clone(), folder::SCRATCH.as_ref());
        recovered.discard_unrecorded(&factory)?;

        let pressure = Pressure::new(&config);
        let uses = Uses::default();
        let spares = Spares::start(factory, pressure.clone(), config.spare_vmms);
        let (assigned, assignments) = watch::channel(Arc::default());
        let (reconciler, runs) = Reconciler::new(
            recovered,
            spares,
            membership.clone(),
            egress,
            pressure.clone(),
            uses.clone(),
        );
        readiness::report(&self.health, &membership.fence, pager.clone(), assignments.clone());
        tokio::spawn(reconciler.follow(assignments.clone()));
        tokio::spawn(self.memory.clone().follow(pressure.usage(), runs.clone()));
        let hold_releaser = HoldReleaser {
            uses: uses.clone(),
            pager: pager.clone(),
            membership: membership.clone(),
        };
        let base = BaseInstaller {
            config: &config,
            host: &host,
            slots,
            store: &store,
            membership: &membership,
            uses,
            assignments: assignments.clone(),
        };
        let serve = async {
            // Callers wait for the first assignment. Otherwise they would be told that a run which
            // is about to be adopted is not here.
            _ = runs.clone().wait_for(|table| table.revision > Revision::default()).await;
            tokio::select! {
                served = grpc::serve(self.rpc, runs.clone(), pager.clone(), self.memory) => served,
                served = proxy::serve(self.proxy, runs.clone()) => served,
                () = hold_releaser.run(|| runs.borrow().revision) => Ok(()),
            }
        };
        let outcome = tokio::select! {
            error = self.pager.ended() => Err(error),
            () = host.launcher.replaced() => Err(Error::VmmReplaced),
            error = membership.keep_lease(pager.clone(), &pressure) => Err(error),
            error = membership.pull(assigned) => Err(error),
            Err(error) = base.keep_base() => Err(error),
            () = host.recipe.keep_recent(&host.images) => Ok(()),
            served = serve => served,
            () = pressure.watch(assignments, runs.clone(), pager.clone()) => Ok(()),
            () = clear_uploads(&store) => Ok(()),
        };
        if outcome.as_ref().is_err_and(Error::is_superseded) {
            self.pager.stop().await;
            self.folder.mark_superseded();
        }
        outcome
    }
}

async fn listen(key: &'static str, address: SocketAddr) -> Result<TcpListener, Error> {
    TcpListener::bind(address).await.map_err(|source| Error::Listen { key, address, source })
}

async fn clear_uploads(store: &Store) {
    loop {
        match store.clear_uploads(SystemTime::now() - LONGEST_UPLOAD).await {
            Ok(0) => {}
            Ok(count) => tracing::info!(count, "cleared abandoned uploads"),
            Err(error) => tracing::warn!(error = chain(&error), "cannot clear abandoned uploads"),
        }
        tokio::time::sleep(CLEAR_UPLOADS_EVERY).await;
    }
}
