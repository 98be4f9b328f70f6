//! The calls about a sandbox together with its descendants.

use forkyard_catalog::Command;
use forkyard_rpc::control::*;

use crate::context::RequestContext;
use crate::node::Node;

impl Node {
    pub(super) async fn family(
        &self,
        _: &RequestContext,
        request: GetFamily,
    ) -> Answer<FamilyAndWorkers> {
        self.read(|catalog| {
            let family = catalog.family(&request.team, request.root.as_ref())?;
            let snapshots = family.snapshots.iter().map(|sized| &sized.snapshot);
            let origins = snapshots.filter(|snapshot| snapshot.pending.is_some());
            let workers = origins.filter_map(|snapshot| catalog.worker(&snapshot.origin));
            let workers = workers.map(|w| (w.offer.name.clone(), w.offer.addresses.clone()));
            Ok(FamilyAndWorkers { workers: workers.collect(), family })
        })
        .await
    }

    pub(super) async fn end_family(
        &self,
        context: &RequestContext,
        request: EndFamily,
    ) -> Answer<SandboxIds> {
        let EndFamily { root, request } = request;
        self.write(context, Command::EndFamily { root, request }).await?;
        Ok(self.replica.catalog().killed_by(request).cloned().collect())
    }
}
