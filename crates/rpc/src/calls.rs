//! Every call of the `Control` service. Its stubs, its client, its server and the roles that may
//! make each call all come from this list.

/// Passes the list to the macro `$each`. Each line has this form:
///
/// ```text
/// WAIT name(Request) -> Reply[, CALLERS[: check]];
/// ```
///
/// - `WAIT` is how long the client waits. The leader delays its answer to a `LONG_POLL` call for up
///   to `POLL_WAIT`, and then answers with `None`.
/// - `Request` and `Reply` are types of the module `control`.
/// - `CALLERS` are the roles that may make the call. Without it, only gateways may.
/// - `check` is the control node's method that confines a calling worker to its own runs and
///   snapshots.
#[macro_export]
macro_rules! control_calls {
    ($each:ident) => {
        $each! {
            QUICK create(Create) -> Located;
            QUICK fork(Fork) -> Children;
            QUICK replace(Replace) -> Located;
            QUICK mark_unconfirmed(MarkUnconfirmed) -> IsMarked;
            QUICK confirm_run(ConfirmRun) -> ();
            SLOW await_turn(AwaitTurn) -> Turn;
            QUICK pause(Pause) -> ();
            QUICK resume(Resume) -> Located;
            LONG_POLL settled(Get) -> Option<Located>;
            QUICK keep(Keep) -> ();
            LONG_POLL await_snapshot(AwaitSnapshot) -> Option<SizedSnapshot>;
            QUICK list_snapshots(ListSnapshots) -> SnapshotPage;
            QUICK delete_snapshot(DeleteSnapshot) -> ();
            QUICK take_checkpoint(TakeCheckpoint) -> Located;
            QUICK resolve_checkpoint(ResolveCheckpoint) -> ();
            QUICK rollback(Rollback) -> Located;
            QUICK set_policy(SetPolicy) -> Located;
            QUICK set_network(SetNetwork) -> Located;
            QUICK family(GetFamily) -> FamilyAndWorkers;
            QUICK end_family(EndFamily) -> SandboxIds;
            QUICK set_timeout(SetTimeout) -> Located;
            QUICK end(End) -> (), GATEWAYS_AND_WORKERS: check_may_end;
            QUICK get(Get) -> Located;
            QUICK locate(Get) -> Located;
            QUICK list(List) -> Page;
            QUICK region(()) -> Region, GATEWAYS_AND_WORKERS;
            QUICK node_addresses(()) -> NodeAddresses, WORKERS;
            QUICK incarnation(WorkerName) -> Option<Incarnation>, WORKERS: check_worker_identity;
            QUICK enlist(Enlist) -> ClusterId, WORKERS: check_worker_identity;
            QUICK renew(Renew) -> Lease, WORKERS: check_worker_identity;
            QUICK release_holds(ReleaseHolds) -> LayerIds, WORKERS: check_worker_identity;
            QUICK hold_snapshot(HoldSnapshot) -> (), WORKERS: check_worker_identity;
            LONG_POLL poll(Poll) -> Option<AssignmentUpdate>, WORKERS: check_worker_identity;
            QUICK add_template(AddTemplate) -> (), WORKERS: check_worker_identity;
            QUICK publish(Publish) -> (), WORKERS: check_worker_identity;
            QUICK abandon(Abandon) -> (), WORKERS: check_worker_identity;
            QUICK access(GetAccess) -> Option<Access>;
            QUICK teams(()) -> TeamStatuses;
            QUICK team(TeamName) -> TeamStatus;
            QUICK put_team(PutTeam) -> TeamStatus;
            QUICK delete_team(DeleteTeam) -> ();
            QUICK issue_key(ApiKey) -> ();
            QUICK revoke_key(KeyId) -> ();
            QUICK events(ListEvents) -> Events;
            QUICK recent_story(GetRecentStory) -> RecentStory;
            LONG_POLL follow(Follow) -> Option<StoryUpdate>;
            QUICK usage(GetUsage) -> UsageByTeam;
            QUICK secrets(ListSecrets) -> SecretPage;
            QUICK put_secret(Secret) -> ();
            QUICK delete_secret(DeleteSecret) -> ();
            QUICK change_template(ChangeTemplate) -> ();
            QUICK templates(ListTemplates) -> TemplateViews;
            QUICK build(GetBuild) -> Build;
            QUICK cached(GetCached) -> Option<Item>;
            QUICK build_base(GetBuildBase) -> BuildBase;
            QUICK volumes(TeamName) -> Volumes;
            QUICK change_volume(ChangeVolume) -> Option<VolumeNode>, GATEWAYS_AND_WORKERS: check_requester;
            QUICK read_volume(ReadVolume) -> VolumeNodes, GATEWAYS_AND_WORKERS: check_requester;
            QUICK claim_blob(ClaimBlob) -> (), GATEWAYS_AND_WORKERS: check_requester;
            QUICK sealed_counts(()) -> SealedCounts;
            QUICK overview(()) -> Overview;
            QUICK drain(Drain) -> ();
            QUICK worker_load(WorkerName) -> WorkerLoad;
            QUICK remove_worker(WorkerName) -> ();
            SLOW inventory(()) -> Inventory;
            SLOW backup(BackupId) -> BackupInfo;
            QUICK delete_backup(BackupId) -> ();
            SLOW restore(Restore) -> Restored;
            QUICK retire(ClusterId) -> ();
        }
    };
}
