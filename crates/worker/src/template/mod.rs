//! Gives the region a `base` template that this kind of worker can restore.
//!
//! The snapshot is made once for each host, into a folder store in the template cache, and copied
//! from there into each region's store.

mod bake;
mod shelf;

use std::sync::Arc;
use std::time::Duration;

use backon::{ExponentialBuilder, Retryable};
use forkyard_catalog::Assignment;
use forkyard_model::{Revision, Shape, SnapshotId, TemplateName};
use forkyard_net::Slots;
use forkyard_rpc::chain;
use forkyard_rpc::control::{AddTemplate, Claim};
use forkyard_store::Store;
use shelf::Shelf;
use tokio::sync::watch;

use crate::Config;
use crate::error::Error;
use crate::host::Host;
use crate::membership::{Membership, persist};
use crate::tidy::Uses;

const LONGEST_REST: Duration = Duration::from_secs(5);

pub struct Installer<'a> {
    pub config: &'a Config,
    pub host: &'a Host,
    pub slots: Slots,
    pub store: &'a Store,
    pub membership: &'a Membership,
    pub uses: Uses,
    pub assignments: watch::Receiver<Arc<Assignment>>,
}

fn has_base(assignment: &Assignment) -> bool {
    assignment.templates.iter().any(|template| template.name == TemplateName::base())
}

impl Installer<'_> {
    /// It waits out a store that is down.
    pub async fn install_base(mut self) -> Result<(), Error> {
        let first = self.assignments.wait_for(|it| it.revision > Revision::default()).await;
        let Ok(first) = first.map(|assignment| assignment.clone()) else { return Ok(()) };
        let (vcpus, memory_mib) = (self.config.base_vcpus, self.config.base_memory_mib);
        let shape = Shape { vcpus, memory_mib, disk_mib: self.host.base.disk_mib };
        if let Some(base) = first.templates.iter().find(|it| it.name == TemplateName::base()) {
            if base.shape != shape {
                let Shape { vcpus, memory_mib, .. } = base.shape;
                tracing::warn!(
                    vcpus,
                    memory_mib,
                    "the region's `base` keeps the size it was built at"
                );
            }
            return Ok(());
        }
        (|| self.attempt(shape))
            .retry(ExponentialBuilder::new().with_max_delay(LONGEST_REST).without_max_times())
            .when(|error| matches!(error, Error::Store(error) if error.is_transient()))
            .notify(|error, _| tracing::warn!(error = chain(error), "cannot install `base` yet"))
            .await
    }

    async fn attempt(&self, shape: Shape) -> Result<(), Error> {
        let Self { config, host, membership: Membership { leader, caller, .. }, .. } = self;
        let recipe =
            format!("{} {} {shape:?} {}", host.base.digest, host.launcher.compat(), bake::recipe());
        let shelf = Shelf::lock(&config.template_cache, &recipe).await?;
        // Another worker on this host may have installed it while this one waited for the lock.
        if has_base(&self.assignments.borrow()) {
            return Ok(());
        }
        let original = match shelf.finished() {
            Some(snapshot) => snapshot,
            None => {
                let baked = bake::bake(config, host, &self.slots, shape, &shelf.emptied()?).await?;
                shelf.finish(baked)?
            }
        };
        // A name is never used twice, since a delete of an earlier copy may still be on its way.
        let snapshot = SnapshotId(rand::random());
        let _use = self.uses.begin(snapshot);
        persist(|| leader.claim(Claim { caller: caller.clone(), snapshot })).await?;
        tracing::info!(%snapshot, "copying the base template into the store");
        let baked = Store::open(&shelf.location(), shelf::REGION)?;
        let manifest = self.store.import(&baked, original, snapshot).await?;
        let layers = manifest.layers.values().map(|layer| layer.usage()).collect();
        let name = TemplateName::base();
        let request = AddTemplate { caller: caller.clone(), name, snapshot, shape, layers };
        persist(|| leader.add_template(request.clone())).await?;
        _ = self.assignments.clone().wait_for(|assignment| has_base(assignment)).await;
        tracing::info!("the base template is ready");
        Ok(())
    }
}
