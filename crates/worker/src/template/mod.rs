//! Gives the region a `base` template that this kind of worker can restore.
//!
//! The snapshot is made once for each host, into a folder store in the template cache, and copied
//! from there into each region's store.

mod bake;
mod shelf;

use std::sync::Arc;

use forkyard_catalog::Assignment;
use forkyard_model::{Revision, Shape, TemplateName};
use forkyard_rpc::control::{AddTemplate, Claim};
use forkyard_store::Store;
use shelf::Shelf;
use tokio::sync::watch;

use crate::Config;
use crate::error::Error;
use crate::host::Host;
use crate::membership::{Membership, persist};

pub async fn install_base(
    config: &Config,
    host: &Host,
    store: &Store,
    Membership { leader, caller }: &Membership,
    mut assignments: watch::Receiver<Arc<Assignment>>,
) -> Result<(), Error> {
    let name = TemplateName::base();
    let has_base = |assignment: &Assignment| assignment.templates.iter().any(|t| t.name == name);
    let first = assignments.wait_for(|assignment| assignment.revision > Revision::default()).await;
    let Ok(first) = first.map(|assignment| assignment.clone()) else { return Ok(()) };
    let (vcpus, memory_mib) = (config.base_vcpus, config.base_memory_mib);
    let shape = Shape { vcpus, memory_mib, disk_mib: host.base.disk_mib };
    if let Some(base) = first.templates.iter().find(|template| template.name == name) {
        if base.shape != shape {
            let Shape { vcpus, memory_mib, .. } = base.shape;
            tracing::warn!(vcpus, memory_mib, "the region's `base` keeps the size it was built at");
        }
        return Ok(());
    }
    let recipe =
        format!("{} {} {shape:?} {}", host.base.digest, host.launcher.compat(), bake::recipe());
    let shelf = Shelf::lock(&config.template_cache, &recipe).await?;
    // Another worker on this host may have installed it while this one waited for the lock.
    if has_base(&assignments.borrow()) {
        return Ok(());
    }
    let snapshot = match shelf.finished() {
        Some(snapshot) => snapshot,
        None => shelf.finish(bake::bake(config, host, shape, &shelf.emptied()?).await?)?,
    };
    tracing::info!(%snapshot, "copying the base template into the store");
    persist(|| leader.claim(Claim { caller: caller.clone(), snapshot })).await?;
    let baked = Store::open(&shelf.location(), shelf::REGION)?;
    let manifest = store.import(&baked, snapshot, snapshot).await?;
    let layers = manifest.layers.values().map(|layer| layer.usage()).collect();
    let request =
        AddTemplate { caller: caller.clone(), name: name.clone(), snapshot, shape, layers };
    persist(|| leader.add_template(request.clone())).await?;
    _ = assignments.wait_for(|assignment| has_base(assignment)).await;
    tracing::info!("the base template is ready");
    Ok(())
}
