//! The `Control` service. Each call is a method of [`Node`] in the file for its subject.

mod backups;
mod families;
mod ownership;
mod runs;
mod sandboxes;
mod snapshots;
mod speakers;
mod stories;
mod templates;
mod tenants;
mod upkeep;
mod volumes;
mod workers;

use std::sync::Arc;

use forkyard_rpc::control::*;
use forkyard_rpc::trace::{self, Span};
use tonic::{Request, Response, Status};

use crate::acting;
use crate::node::Node;

pub struct Service(pub Arc<Node>);

/// A call that workers may make names its check in `speakers`.
macro_rules! calls {
    ($($name:ident($request:ty) -> $reply:ty $(, $check:ident)?;)*) => {
        #[tonic::async_trait]
        impl control_server::Control for Service {$(
            async fn $name(
                &self,
                request: Request<$request>,
            ) -> Result<Response<Answer<$reply>>, Status> {
                $(if let Err(refusal) = self.0.$check(&request).await {
                    return Ok(Response::new(Err(refusal)));
                })?
                let span = Span::under(trace::of(&request), stringify!($name));
                let (actor, request) = (forkyard_rpc::actor::of(&request)?, request.into_inner());
                if let Some(team) = actor.as_ref().and_then(|actor| actor.team.as_ref())
                    && let Err(refusal) = self.0.confine(team, &request).await
                {
                    return Ok(Response::new(Err(refusal)));
                }
                Ok(Response::new(span.over(acting::by(actor, self.0.$name(request))).await))
            }
        )*}
    };
}

calls! {
    create(Create) -> Located;
    fork(Fork) -> Children;
    replace(Replace) -> Located;
    pause(Pause) -> ();
    resume(Resume) -> Located;
    settled(Get) -> Option<Located>;
    keep(Keep) -> ();
    await_snapshot(AwaitSnapshot) -> Option<Weighed>;
    list_snapshots(ListSnapshots) -> SnapshotPage;
    delete_snapshot(DeleteSnapshot) -> ();
    take_checkpoint(TakeCheckpoint) -> Located;
    rollback(Rollback) -> Located;
    set_policy(SetPolicy) -> Located;
    set_network(SetNetwork) -> Located;
    family(GetFamily) -> FamilyAndWorkers;
    end_family(EndFamily) -> SandboxIds;
    set_timeout(SetTimeout) -> Located;
    end(End) -> (), of_its_own_run;
    get(Get) -> Located;
    locate(Get) -> Located;
    list(List) -> Page;
    region(()) -> Region;
    node_addresses(()) -> NodeAddresses;
    incarnation(WorkerName) -> Option<Incarnation>, as_itself;
    enlist(Enlist) -> ClusterId, as_itself;
    renew(Renew) -> Lease, as_itself;
    tidy(Tidy) -> LayerIds, as_itself;
    claim(Claim) -> (), as_itself;
    poll(Poll) -> Option<News>, as_itself;
    add_template(AddTemplate) -> (), as_itself;
    publish(Publish) -> (), as_itself;
    abandon(Abandon) -> (), as_itself;
    access(GetAccess) -> Option<Access>;
    teams(()) -> TeamStatuses;
    team(TeamName) -> TeamStatus;
    put_team(PutTeam) -> TeamStatus;
    delete_team(DeleteTeam) -> ();
    issue_key(ApiKey) -> ();
    revoke_key(KeyId) -> ();
    events(ListEvents) -> Events;
    lately(GetLately) -> Lately;
    follow(Follow) -> Option<Happenings>;
    spending(GetSpending) -> Spending;
    secrets(ListSecrets) -> SecretPage;
    put_secret(Secret) -> ();
    delete_secret(DeleteSecret) -> ();
    change_template(ChangeTemplate) -> ();
    templates(ListTemplates) -> TemplateViews;
    build(GetBuild) -> Build;
    cached(GetCached) -> Option<Item>;
    foundation(GetFoundation) -> Foundation;
    volumes(TeamName) -> Volumes;
    change_volume(ChangeVolume) -> Option<VolumeNode>, for_its_own_run;
    read_volume(ReadVolume) -> VolumeNodes, for_its_own_run;
    claim_blob(ClaimBlob) -> (), for_its_own_run;
    sealed_counts(()) -> SealedCounts;
    overview(()) -> Overview;
    drain(Drain) -> ();
    residents(WorkerName) -> Residents;
    remove_worker(WorkerName) -> ();
    inventory(()) -> Inventory;
    backup(BackupId) -> BackupInfo;
    delete_backup(BackupId) -> ();
    restore(Restore) -> Restored;
    retire(ClusterId) -> ();
}
