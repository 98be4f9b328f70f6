//! Every change that can be made to the catalog.
//!
//! To add a command, add a variant here and an arm in `apply.rs`. Its name in logs and metrics is
//! derived. A command that starts, stops or ends a run also goes in [`Command::time`], and one that
//! users or operators ask for also goes in `audit.rs`. `docs/internals/extending.md` has the
//! other steps: the format level, the budget and the fixture.

mod encoding;
mod proposal;

use std::sync::Arc;

use forkyard_model::{
    BackupId, BlobId, ClusterId, Contents, Epoch, Incarnation, KeyId, LayerUse, Network, Quotas,
    Revision, SandboxId, SealingKeyId, SecretId, Setting, Shape, Size, SnapshotId, SnapshotName,
    Spec, TeamName, TemplateName, TokenDigest, UnixMillis, VolumeId, WorkerName,
};
use serde::{Deserialize, Serialize};
use strum_macros::IntoStaticStr;

use crate::{
    ApiKey, Checkpoint, CheckpointChange, EndReason, NewSandbox, Offer, RecoveryStep, Requester,
    Row, Secret, Source, TemplateChange, VolumeChange,
};
pub use proposal::{Attribution, Proposal};

/// The highest format level that this build understands. A region keeps the level that it was
/// founded at until an operator raises it. A command, field or meaning that a later level brings is
/// not written before then, so nodes can be upgraded one at a time, and taken back.
pub const FORMAT_LEVEL: u32 = 2;

/// The first format level that handles doubtful starts safely: a run can be marked unconfirmed, a
/// discard outlasts a late create, and a borrower with a save of its own outlives its lender.
pub const DOUBTFUL_STARTS_LEVEL: u32 = 2;

/// A new sandbox and the worker that the leader chose for it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Child {
    #[serde(rename = "newborn")]
    pub new_sandbox: NewSandbox,
    pub worker: WorkerName,
}

impl Child {
    /// Describes a fork's children for the audit log: their number, and the ids of the first few.
    pub(crate) fn list(children: &[Self]) -> String {
        let named: Vec<_> = children.iter().take(8).map(|it| it.new_sandbox.id.as_str()).collect();
        format!("into {}: {}", children.len(), named.join(" "))
    }
}

/// One change to the catalog. Commands are stored in the log, so a variant keeps its stored name,
/// fields and meaning for good.
///
/// Raft does not deduplicate, so applying a command twice in a row changes nothing the second
/// time. Only `Expire` goes on, where its limit stopped it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum Command {
    /// Names the region. The first one wins.
    Found {
        cluster: ClusterId,
    },
    /// A worker has started. If it has a new incarnation, whatever the incarnation `replaces` ran
    /// is gone. The old incarnation was sent no assignment newer than `sent`.
    Register {
        offer: Offer,
        replaces: Option<Incarnation>,
        sent: Revision,
        now: UnixMillis,
    },
    /// The leader's finding on a worker's lease.
    Verdict {
        worker: WorkerName,
        incarnation: Incarnation,
        silent: bool,
        now: UnixMillis,
    },
    /// Fails over the fenced runs of a worker whose lease has been over for the margin, and that
    /// is still silent by the verdict at `judged`.
    WriteOff {
        worker: WorkerName,
        judged: Revision,
        now: UnixMillis,
    },
    /// Forgets a worker that is empty, or that could be written off. All its runs are lost.
    RemoveWorker {
        worker: WorkerName,
        judged: Revision,
        now: UnixMillis,
    },
    Drain {
        worker: WorkerName,
        draining: bool,
        now: UnixMillis,
    },
    /// Orders the capture of a sandbox's next autosave.
    Save {
        id: SandboxId,
        snapshot: SnapshotId,
        now: UnixMillis,
    },
    /// Pauses the run at `epoch`, and puts its sandbox in transit.
    Evacuate {
        id: SandboxId,
        epoch: Epoch,
        snapshot: SnapshotId,
        now: UnixMillis,
    },
    /// Gives a sandbox that is in transit after `epoch` its next run.
    Land {
        id: SandboxId,
        epoch: Epoch,
        worker: WorkerName,
        now: UnixMillis,
    },
    /// Takes a hold on a snapshot id under which a worker is about to upload a template's objects.
    #[serde(rename = "Claim")]
    #[strum(serialize = "claim")]
    HoldSnapshot {
        worker: WorkerName,
        incarnation: Incarnation,
        snapshot: SnapshotId,
    },
    /// Releases a worker's holds on these snapshots, whose objects it no longer uses.
    Release {
        worker: WorkerName,
        incarnation: Incarnation,
        snapshots: Vec<SnapshotId>,
        /// The layers of those snapshots that stay held. This field needs format level 2.
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        except: Vec<LayerUse>,
    },
    /// A worker has uploaded a template. The first upload for each kind of worker wins, until a
    /// later edition replaces it.
    AddTemplate {
        name: TemplateName,
        worker: WorkerName,
        incarnation: Incarnation,
        snapshot: SnapshotId,
        shape: Shape,
        layers: Vec<LayerUse>,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        edition: Option<crate::Edition>,
    },
    Create {
        child: Child,
        template: SnapshotName,
        spec: Arc<Spec>,
        size: Size,
        made_by: Option<u64>,
        now: UnixMillis,
        deadline: UnixMillis,
    },
    /// Reserves the children, all or none. If the source is running, orders the capture of
    /// `snapshot`.
    Fork {
        source: Source,
        snapshot: SnapshotId,
        children: Vec<Child>,
        now: UnixMillis,
        deadline: UnixMillis,
    },
    /// Places a run that no client has used yet on another worker, under the next epoch.
    Replace {
        id: SandboxId,
        epoch: Epoch,
        worker: WorkerName,
        now: UnixMillis,
    },
    /// Records that the request which ordered the run at `epoch` never saw it ready. This command
    /// needs format level 2.
    MarkUnconfirmed {
        id: SandboxId,
        epoch: Epoch,
    },
    /// Takes that mark off, because a later request has seen the run ready. This command needs format
    /// level 2.
    ConfirmRun {
        id: SandboxId,
        epoch: Epoch,
    },
    /// Orders the capture whose publishing will pause the sandbox.
    Pause {
        id: SandboxId,
        snapshot: SnapshotId,
        contents: Contents,
        now: UnixMillis,
    },
    /// Gives a sandbox that is paused at `epoch` its next run. One that runs only lives longer.
    Resume {
        id: SandboxId,
        epoch: Epoch,
        request: u64,
        worker: WorkerName,
        contents: Contents,
        /// The shape in which the run boots, if the sandbox changes size. From format level 2.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        shape: Option<Shape>,
        now: UnixMillis,
        deadline: UnixMillis,
    },
    /// Orders the capture of `snapshot`, or gives that id to what a paused sandbox has in the store.
    Keep {
        id: SandboxId,
        snapshot: SnapshotId,
        contents: Contents,
        name: Option<SnapshotName>,
        now: UnixMillis,
        expires_at: UnixMillis,
    },
    /// Deletes a team's template, or stops keeping a snapshot.
    DeleteSnapshot {
        team: TeamName,
        name: SnapshotName,
    },
    TakeCheckpoint {
        id: SandboxId,
        checkpoint: Checkpoint,
    },
    /// Proposes, confirms or withdraws a provisional checkpoint. This command needs format level 2.
    Checkpoint {
        id: SandboxId,
        change: CheckpointChange,
    },
    /// Starts the run after `epoch` from `to`. `deadline` is for a sandbox that is paused.
    Rollback {
        id: SandboxId,
        epoch: Epoch,
        request: u64,
        to: SnapshotId,
        worker: WorkerName,
        now: UnixMillis,
        deadline: UnixMillis,
    },
    /// A snapshot's objects are all in the store. This is the moment it becomes durable.
    Publish {
        snapshot: SnapshotId,
        incarnation: Incarnation,
        layers: Vec<LayerUse>,
        now: UnixMillis,
    },
    /// A capture or its upload has failed.
    Abandon {
        snapshot: SnapshotId,
        incarnation: Incarnation,
        reason: String,
        now: UnixMillis,
    },
    SetDeadline {
        id: SandboxId,
        deadline: UnixMillis,
        only_later: bool,
    },
    SetPolicy {
        id: SandboxId,
        settings: Vec<Setting>,
    },
    SetNetwork {
        id: SandboxId,
        request: u64,
        network: Arc<Network>,
    },
    /// Sets the token for the next run of a paused sandbox. A sandbox that has a run keeps the
    /// token that the run was given.
    SetToken {
        id: SandboxId,
        token: TokenDigest,
    },
    /// Ends a sandbox. With an epoch, it does so only if that run is still the sandbox's own.
    End {
        id: SandboxId,
        epoch: Option<Epoch>,
        reason: EndReason,
        now: UnixMillis,
    },
    /// Kills a sandbox and its descendants.
    EndFamily {
        root: SandboxId,
        request: u64,
    },
    /// Acts on the deadlines that have passed. The ids of its pauses and saves derive from `seed`.
    Expire {
        now: UnixMillis,
        seed: SnapshotId,
    },
    Backup {
        id: BackupId,
        now: UnixMillis,
    },
    DeleteBackup {
        id: BackupId,
    },
    /// Fills an empty region with another's rows, as they were just after its `Backup`.
    Restore {
        backup: BackupId,
        rows: Vec<Row>,
        now: UnixMillis,
    },
    /// One step of a backup or a restore. From level 2 it takes the place of `Backup` and
    /// `Restore`.
    Recovery {
        step: RecoveryStep,
        now: UnixMillis,
    },
    /// The region that this one was restored from will never run again.
    Retire {
        region: ClusterId,
    },
    RaiseLevel {
        level: u32,
    },
    /// Has every node write with `key`, if `replaces` is still the region's. From level 2.
    ChooseKey {
        key: SealingKeyId,
        replaces: Option<SealingKeyId>,
    },
    /// Records where a control node is or, with no address, that it has been removed.
    SetControl {
        id: u64,
        address: Option<String>,
    },
    /// Makes a team, or replaces its quotas.
    PutTeam {
        name: TeamName,
        quotas: Quotas,
    },
    /// Deletes a team with its keys and secrets, if it owns nothing else.
    DeleteTeam {
        name: TeamName,
    },
    IssueKey {
        key: ApiKey,
    },
    RevokeKey {
        id: KeyId,
        now: UnixMillis,
    },
    /// Stores a secret. Version 1 creates it, and any other version must follow the one that is
    /// there.
    PutSecret {
        secret: Arc<Secret>,
    },
    DeleteSecret {
        team: TeamName,
        id: SecretId,
    },
    Template {
        team: TeamName,
        change: TemplateChange,
        now: UnixMillis,
    },
    Volume {
        #[serde(rename = "visitor")]
        requester: Requester,
        volume: VolumeId,
        change: VolumeChange,
        now: UnixMillis,
    },
    /// A blob is about to be uploaded under this id.
    ClaimBlob {
        #[serde(rename = "visitor")]
        requester: Requester,
        id: BlobId,
        now: UnixMillis,
    },
    /// Drops the claim of a blob whose upload has come to nothing.
    DropBlob {
        #[serde(rename = "visitor")]
        requester: Requester,
        id: BlobId,
    },
}

impl Command {
    /// The command's name in logs, and in the `command` label of metrics.
    pub fn name(&self) -> &'static str {
        self.into()
    }

    /// When the leader planned the command. Every command that starts, stops or ends a run has a
    /// time.
    pub(crate) fn time(&self) -> Option<UnixMillis> {
        use Command::*;
        match self {
            Register { now, .. }
            | Verdict { now, .. }
            | WriteOff { now, .. }
            | RemoveWorker { now, .. }
            | Drain { now, .. }
            | Save { now, .. }
            | Evacuate { now, .. }
            | Land { now, .. }
            | Create { now, .. }
            | Fork { now, .. }
            | Replace { now, .. }
            | Pause { now, .. }
            | Resume { now, .. }
            | Keep { now, .. }
            | Rollback { now, .. }
            | Publish { now, .. }
            | Abandon { now, .. }
            | End { now, .. }
            | Expire { now, .. }
            | Restore { now, .. }
            | Recovery { now, .. }
            | Template { now, .. } => Some(*now),
            _ => None,
        }
    }
}
