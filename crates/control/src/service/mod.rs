//! The `Control` service. Each call is a method of [`Node`] in the file for its subject.

mod backups;
mod families;
mod runs;
mod sandboxes;
mod snapshots;
mod upkeep;
mod workers;

use std::sync::Arc;

use forkyard_rpc::control::*;
use tonic::{Request, Response, Status};

use crate::node::Node;

pub struct Service(pub Arc<Node>);

macro_rules! calls {
    ($($name:ident($request:ty) -> $reply:ty;)*) => {
        #[tonic::async_trait]
        impl control_server::Control for Service {$(
            async fn $name(
                &self,
                request: Request<$request>,
            ) -> Result<Response<Answer<$reply>>, Status> {
                Ok(Response::new(self.0.$name(request.into_inner()).await))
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
    family(GetFamily) -> FamilyAndWorkers;
    end_family(EndFamily) -> SandboxIds;
    set_timeout(SetTimeout) -> Located;
    end(End) -> ();
    get(Get) -> Located;
    locate(Get) -> Located;
    list(List) -> Page;
    region(()) -> Region;
    incarnation(WorkerName) -> Option<Incarnation>;
    enlist(Enlist) -> ClusterId;
    renew(Renew) -> Lease;
    tidy(Tidy) -> LayerIds;
    claim(Claim) -> ();
    poll(Poll) -> Option<News>;
    add_template(AddTemplate) -> ();
    publish(Publish) -> ();
    abandon(Abandon) -> ();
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
