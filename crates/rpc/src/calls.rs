//! Every call of the `Control` service. Its stubs, its client and its server all come from this list.

/// Hands the list to the macro `$each`.
///
/// A line has how long its client waits, its name, its request and reply as `control` names them
/// and, if workers may make it, how control checks that one speaks of itself. The leader holds a
/// `LONG_POLL` call for up to `POLL_WAIT`, and then answers with `None`.
#[macro_export]
macro_rules! control_calls {
    ($each:ident) => {
        $each! {
            QUICK create(Create) -> Located;
            QUICK fork(Fork) -> Children;
            QUICK replace(Replace) -> Located;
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
            QUICK end(End) -> (), of_its_own_run;
            QUICK get(Get) -> Located;
            QUICK locate(Get) -> Located;
            QUICK list(List) -> Page;
            QUICK region(()) -> Region;
            QUICK node_addresses(()) -> NodeAddresses;
            QUICK incarnation(WorkerName) -> Option<Incarnation>, as_itself;
            QUICK enlist(Enlist) -> ClusterId, as_itself;
            QUICK renew(Renew) -> Lease, as_itself;
            QUICK release_holds(ReleaseHolds) -> LayerIds, as_itself;
            QUICK hold_snapshot(HoldSnapshot) -> (), as_itself;
            LONG_POLL poll(Poll) -> Option<AssignmentUpdate>, as_itself;
            QUICK add_template(AddTemplate) -> (), as_itself;
            QUICK publish(Publish) -> (), as_itself;
            QUICK abandon(Abandon) -> (), as_itself;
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
            QUICK spending(GetUsage) -> UsageByTeam;
            QUICK secrets(ListSecrets) -> SecretPage;
            QUICK put_secret(Secret) -> ();
            QUICK delete_secret(DeleteSecret) -> ();
            QUICK change_template(ChangeTemplate) -> ();
            QUICK templates(ListTemplates) -> TemplateViews;
            QUICK build(GetBuild) -> Build;
            QUICK cached(GetCached) -> Option<Item>;
            QUICK build_base(GetBuildBase) -> BuildBase;
            QUICK volumes(TeamName) -> Volumes;
            QUICK change_volume(ChangeVolume) -> Option<VolumeNode>, for_its_own_run;
            QUICK read_volume(ReadVolume) -> VolumeNodes, for_its_own_run;
            QUICK claim_blob(ClaimBlob) -> (), for_its_own_run;
            QUICK sealed_counts(()) -> SealedCounts;
            QUICK overview(()) -> Overview;
            QUICK drain(Drain) -> ();
            QUICK residents(WorkerName) -> WorkerLoad;
            QUICK remove_worker(WorkerName) -> ();
            SLOW inventory(()) -> Inventory;
            SLOW backup(BackupId) -> BackupInfo;
            QUICK delete_backup(BackupId) -> ();
            SLOW restore(Restore) -> Restored;
            QUICK retire(ClusterId) -> ();
        }
    };
}
