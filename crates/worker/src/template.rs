//! Gives the region a `base` template with the virtual hardware that this worker boots.
//!
//! The snapshot is made once for each host, into a folder store in the template cache, and copied
//! from there into each region's store. When the host's image gets another kernel or agent, it is
//! made again and, from format level 2, replaces the region's.

mod builder;
mod cache;
mod offered;

use std::sync::Arc;
use std::time::Duration;

use backon::{ExponentialBuilder, Retryable};
use cache::CacheEntry;
use forkyard_base_image::BootImage;
use forkyard_catalog::{Assignment, Edition, HARDWARE_LEVEL, TemplateOrder};
use forkyard_model::{Revision, Shape, SnapshotId, TemplateName, VirtualHardware};
use forkyard_net::Slots;
use forkyard_rpc::chain;
use forkyard_rpc::control::{AddTemplate, HoldSnapshot};
use forkyard_store::Store;
use offered::OfferedEdition;
use tokio::sync::watch;

use crate::config::Config;
use crate::control::membership::{Membership, until_available};
use crate::error::Error;
use crate::host::Host;
use crate::machine::MachineSpec;
use crate::snapshot::holds::Uses;

const MAX_RETRY_DELAY: Duration = Duration::from_secs(5);
const RETRY_DELAY: Duration = Duration::from_secs(120);

pub struct BaseInstaller<'a> {
    pub config: &'a Config,
    pub host: &'a Host,
    pub slots: Slots,
    pub store: &'a Store,
    pub membership: &'a Membership,
    pub uses: Uses,
    pub assignments: watch::Receiver<Arc<Assignment>>,
}

/// The build that this worker's sandboxes start from.
fn base_of(assignment: &Assignment) -> Option<&TemplateOrder> {
    assignment.templates.iter().find(|template| template.name == TemplateName::base())
}

fn base_with<'a>(assignment: &'a Assignment, spec: &MachineSpec) -> Option<&'a TemplateOrder> {
    base_of(assignment).filter(|base| base.hardware == spec.hardware)
}

impl BaseInstaller<'_> {
    /// Below format level 2, a snapshot cannot record its hardware. So in a region that is raised,
    /// `base` is installed once before and once after.
    pub async fn keep_base(mut self) -> Result<(), Error> {
        let first = self.assignments.wait_for(|it| it.revision > Revision::default()).await;
        let Ok(level) = first.map(|assignment| assignment.level) else { return Ok(()) };
        let (vcpus, memory_mib) = self.size_of_base();
        if (vcpus, memory_mib) != (self.config.base_vcpus, self.config.base_memory_mib) {
            tracing::warn!(vcpus, memory_mib, "the region's `base` keeps the size it was built at");
        }
        if level < HARDWARE_LEVEL {
            if self.config.cpu_baseline.is_some() {
                tracing::warn!("`cpu_baseline` has no effect until `forkyard cluster upgrade`");
            }
            self.follow(None).await?;
        }
        // The offer is refused only if this worker has been superseded, which its next renewal
        // finds.
        if self.membership.offer_again().await.is_err() {
            return Ok(());
        }
        self.follow(Some(self.host.launcher.capabilities().boots.clone())).await
    }

    fn size_of_base(&self) -> (u32, u32) {
        let configured = (self.config.base_vcpus, self.config.base_memory_mib);
        base_of(&self.assignments.borrow())
            .map_or(configured, |it| (it.shape.vcpus, it.shape.memory_mib))
    }

    /// Installs `base` whenever the region lacks it or has an outdated one. With no `hardware`,
    /// this returns once the format level is raised. A failure ends only a worker that has no
    /// `base` and no sandbox to keep.
    async fn follow(&mut self, hardware: Option<Arc<VirtualHardware>>) -> Result<(), Error> {
        let mut images = self.host.images.subscribe();
        let mut offered = OfferedEdition::read();
        loop {
            let image = images.borrow_and_update().clone();
            let assignment = self.assignments.borrow_and_update().clone();
            if hardware.is_none() && assignment.level >= HARDWARE_LEVEL {
                return Ok(());
            }
            if let Some(image) = image
                && let Err(error) =
                    self.install(&image, &assignment, hardware.clone(), &mut offered).await
            {
                if base_of(&assignment).is_none() && assignment.runs.is_empty() {
                    return Err(error);
                }
                tracing::error!(error = chain(&error), "cannot make `base` from this host's image");
                tokio::time::sleep(RETRY_DELAY).await;
                continue;
            }
            tokio::select! {
                Ok(()) = images.changed() => {}
                Ok(()) = self.assignments.changed() => {}
                else => return Ok(()),
            }
        }
    }

    /// Installs `base` if that is needed, and retries for as long as the store is down.
    async fn install(
        &self,
        image: &BootImage,
        assignment: &Assignment,
        hardware: Option<Arc<VirtualHardware>>,
        offered: &mut OfferedEdition,
    ) -> Result<(), Error> {
        let (vcpus, memory_mib) = self.size_of_base();
        let spec =
            MachineSpec { shape: Shape { vcpus, memory_mib, disk_mib: image.disk_mib }, hardware };
        let has_editions = spec.hardware.is_some();
        let old = base_with(assignment, &spec);
        let is_outdated =
            |old: &TemplateOrder| offered.should_replace(old.edition.as_deref(), &image.edition);
        if old.is_none_or(|old| has_editions && is_outdated(old)) {
            let edition =
                Edition { name: image.edition.clone(), replaces: old.map(|it| it.snapshot) };
            (|| self.attempt(image, &spec, has_editions.then(|| edition.clone())))
                .retry(
                    ExponentialBuilder::new().with_max_delay(MAX_RETRY_DELAY).without_max_times(),
                )
                .when(|error| matches!(error, Error::Store(error) if error.is_transient()))
                .notify(|error, _| {
                    tracing::warn!(error = chain(error), "cannot install `base` yet")
                })
                .await?;
        }
        if has_editions {
            offered.note(&image.edition);
        }
        Ok(())
    }

    async fn attempt(
        &self,
        image: &BootImage,
        spec: &MachineSpec,
        edition: Option<Edition>,
    ) -> Result<(), Error> {
        let shape = spec.shape;
        let hardware = &spec.hardware;
        let Self { config, host, membership: Membership { leader, caller, .. }, .. } = self;
        let digest = &image.digest;
        let kind = host.launcher.compat();
        let recipe = format!("{digest} {kind} {shape:?} {hardware:?} {}", builder::recipe());
        let entry = CacheEntry::lock(&config.template_cache, &recipe).await?;
        let replaces = edition.as_ref().and_then(|it| it.replaces);
        let has_new =
            |it: &Assignment| base_with(it, spec).is_some_and(|it| Some(it.snapshot) != replaces);
        // Another worker on this host may have installed `base` while this one waited for the lock.
        if has_new(&self.assignments.borrow()) {
            return Ok(());
        }
        let original = match entry.finished() {
            Some(snapshot) => snapshot,
            None => {
                let built =
                    builder::build(config, host, image, &self.slots, spec, &entry.emptied()?)
                        .await?;
                entry.finish(built)?
            }
        };
        // A snapshot's id is never used twice, since a delete of an earlier copy may still be on
        // its way.
        let snapshot = SnapshotId(rand::random());
        let _use = self.uses.begin(snapshot);
        until_available(|| leader.hold_snapshot(HoldSnapshot { caller: caller.clone(), snapshot }))
            .await?;
        tracing::info!(%snapshot, "copying the base template into the store");
        let cached = Store::open(&entry.location(), cache::REGION)?;
        let manifest = self.store.import(&cached, original, snapshot).await?;
        let layers = manifest.layers.values().map(|layer| layer.usage()).collect();
        let name = TemplateName::base();
        let request =
            AddTemplate { caller: caller.clone(), name, snapshot, shape, layers, edition };
        until_available(|| leader.add_template(request.clone())).await?;
        _ = self.assignments.clone().wait_for(|it| has_new(it)).await;
        tracing::info!("the base template is ready");
        Ok(())
    }
}
