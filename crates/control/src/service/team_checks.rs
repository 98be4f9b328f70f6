//! Confines a call that is made for a team to what that team owns.
//!
//! Every kind of request must say what it reaches, so a new one cannot be left out. The check is on
//! the leader's own catalog, and costs a request that passes it no round trip.

use forkyard_catalog::{Catalog, NewSandbox, Purpose, Rejection, Requester, Source};
use forkyard_model::SandboxId;
use forkyard_rpc::control::*;

use crate::node::Node;

pub(super) trait TeamScoped {
    fn check(&self, team: &TeamName, catalog: &Catalog) -> Result<(), Rejection>;
}

impl Node {
    pub(super) async fn check_team(
        &self,
        team: &TeamName,
        request: &impl TeamScoped,
    ) -> Answer<()> {
        if request.check(team, &self.replica.catalog()).is_ok() {
            return Ok(());
        }
        // This node may not have applied the sandbox's entry yet, so the check is repeated after a
        // read-index check. A sandbox of another team takes the same path.
        self.read(|catalog| request.check(team, catalog)).await
    }
}

fn require(is_own: bool) -> Result<(), Rejection> {
    is_own.then_some(()).ok_or_else(|| Rejection::Invalid("the call reaches past its team".into()))
}

macro_rules! team_scoped {
    (|$it:ident, $team:ident, $catalog:ident| $($($request:ty),+ => $check:expr;)*) => {$($(
        impl TeamScoped for $request {
            fn check(&self, $team: &TeamName, $catalog: &Catalog) -> Result<(), Rejection> {
                let $it = self;
                _ = ($it, $team, $catalog);
                $check
            }
        }
    )+)*};
}

team_scoped! {
    |it, team, catalog|
    Get, Replace, Pause, Resume, Keep, TakeCheckpoint, Rollback, SetPolicy, SetNetwork, SetTimeout,
        ResolveCheckpoint, MarkUnconfirmed, ConfirmRun, End => catalog.check_owner(team, &it.id);
    AwaitSnapshot => catalog.check_owner(team, &it.source);
    AwaitTurn => match &it.request.purpose {
        Purpose::Create { team: named, .. } | Purpose::Fork { team: named, .. } => require(named == team),
        Purpose::Resume { .. } => catalog.check_owner(team, &it.request.sandbox),
    };
    EndFamily => catalog.check_owner(team, &it.root);
    Create => check_new_sandboxes(team, catalog, [&it.new_sandbox]);
    Fork => check_new_sandboxes(team, catalog, &it.children).and(match &it.source {
        Source::Sandbox(id) => catalog.check_owner(team, id),
        Source::Named(_) => Ok(()),
    });
    ChangeTemplate, ListTemplates, GetBuild, GetCached, GetBuildBase => require(it.team == *team);
    ChangeVolume, ReadVolume, ClaimBlob => require(it.requester == Requester::Team(team.clone()));
    GetFamily, DeleteSnapshot, ListSecrets, Secret, DeleteSecret => require(it.team == *team);
    ListSnapshots => require(it.filter.team == *team);
    List => require(it.filter.team.as_ref() == Some(team));
    ListEvents, GetRecentStory, Follow, GetUsage => require(it.team.as_ref() == Some(team));
    TeamName => require(it == team);
    (), WorkerName, Enlist, Renew, ReleaseHolds, HoldSnapshot, Poll, AddTemplate, Publish, Abandon, Drain, BackupId,
        Restore, ClusterId, GetAccess, PutTeam, DeleteTeam, ApiKey, KeyId => require(false);
}

/// A retry finds the sandboxes that its first attempt made, so an id that is taken must be the
/// team's own.
fn check_new_sandboxes<'a>(
    team: &TeamName,
    catalog: &Catalog,
    new_sandboxes: impl IntoIterator<Item = &'a NewSandbox>,
) -> Result<(), Rejection> {
    let is_free = |id: &SandboxId| matches!(catalog.sandbox(id), Err(Rejection::UnknownSandbox(_)));
    let may_have = |id| is_free(id) || catalog.check_owner(team, id).is_ok();
    require(new_sandboxes.into_iter().all(|it| it.team == *team && may_have(&it.id)))
}
