//! The rows of the catalog. They are stored, so a field keeps its name and meaning for good.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use forkyard_model::limits::MAX_REASON_CHARS;
use forkyard_model::story::ReservedTime;
use forkyard_model::{
    BackupId, Blob, BlobId, BuildId, CacheKey, Capabilities, ClusterId, Compat, Contents,
    Encryption, Epoch, Incarnation, KeyId, LayerUse, Object, Resources, Revision, SandboxId,
    Sealed, SecretRef, Shape, SnapshotId, SnapshotName, Spec, TeamName, TemplateName, TokenDigest,
    Trace, UnixMillis, VolumeId, WorkerName,
};
use serde::{Deserialize, Serialize};

use crate::{
    ApiKey, BlobClaim, Build, Cached, Event, Inode, Item, Node, Secret, Staged, StoredBackup, Team,
    TeamTemplate, Volume,
};

/// A repeat that is overtaken by more requests than this for its sandbox is taken for a new one.
const REQUESTS_REMEMBERED: usize = 16;

/// Where gateways reach a worker, each as `host:port`.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Addresses {
    pub rpc: String,
    pub proxy: String,
}

/// What a worker says of itself when it starts.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Offer {
    pub name: WorkerName,
    pub incarnation: Incarnation,
    pub addresses: Addresses,
    /// The `host:port` of its metrics page.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub metrics: Option<String>,
    pub capacity: Resources,
    pub compat: Compat,
    /// Absent below format level 2.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub abilities: Option<Arc<Capabilities>>,
    /// The highest format level that it understands.
    pub level: u32,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Worker {
    pub offer: Arc<Offer>,
    /// Its lease has lapsed. Its sandboxes may still be running; it gets no new ones.
    pub silent: bool,
    /// The last entry that changed its assignment.
    pub revision: Revision,
    /// The entry that began its incarnation.
    pub registered: Revision,
    /// The last entry that changed `silent`.
    pub judged: Revision,
    /// Since when its sandboxes are being moved off it. It gets no new ones.
    pub draining: Option<UnixMillis>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Sandbox {
    pub id: SandboxId,
    pub team: TeamName,
    pub template: TemplateName,
    /// The sandbox that it was forked from, or whose snapshot it was created from.
    pub parent: Option<SandboxId>,
    pub state: State,
    /// What its run started from or, while it is paused, what its next will.
    pub snapshot: SnapshotId,
    pub shape: Shape,
    pub spec: Arc<Spec>,
    /// The last entry that changed its network policy, or a secret that the policy names.
    pub egress_revision: Revision,
    pub token: TokenDigest,
    /// While it is paused, where it last ran.
    pub worker: WorkerName,
    pub epoch: Epoch,
    pub started_at: UnixMillis,
    /// Its birth, or when it last stopped being paused.
    pub running_since: UnixMillis,
    /// When its timeout passes or, while it is paused, its retention. It may be `NEVER`.
    pub deadline: UnixMillis,
    /// Oldest first. They are on its worker alone, and go when it leaves that worker.
    pub checkpoints: Vec<Checkpoint>,
    /// The last pause, snapshot or checkpoint of it that failed, and why.
    pub setback: Option<(SnapshotId, String)>,
    /// A digest of the request that made it, if that had an idempotency key.
    pub made_by: Option<u64>,
    /// The last request that gave it a new run. Zero for none.
    pub last_request: u64,
    /// Its latest pauses, snapshots, resumes, rollbacks and changes of network policy, so that a
    /// late repeat is recognised.
    pub recent: Vec<u64>,
    /// Present while it runs after a resume or a rollback, if it has a state in the store.
    #[serde(rename = "revival")]
    pub run_origin: Option<RunOrigin>,
    pub saves: Saves,
    /// Present while it is pausing or paused only in order to run elsewhere: its deadline there.
    pub transit: Option<UnixMillis>,
    /// The last time that it lost a run without being asked to.
    pub last_move: Option<Move>,
    /// What captures of that run need, if its worker has been upgraded since the run started.
    pub started_under: Option<Box<(Epoch, Compat)>>,
    /// Up to its last pause.
    #[serde(default, skip_serializing_if = "ReservedTime::is_nothing")]
    pub spent: ReservedTime,
    /// The request that its run is for.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ordered_by: Option<Trace>,
}

impl Sandbox {
    pub fn is_paused(&self) -> bool {
        matches!(self.state, State::Paused { .. })
    }

    pub(crate) fn has_had(&self, request: u64) -> bool {
        self.recent.contains(&request)
    }

    pub(crate) fn after(mut self, request: u64) -> Self {
        self.recent.drain(..self.recent.len().saturating_sub(REQUESTS_REMEMBERED - 1));
        self.recent.push(request);
        self
    }

    /// Paused as its users see it. To them, one in transit is still running.
    pub fn is_at_rest(&self) -> bool {
        self.is_paused() && self.transit.is_none()
    }

    /// Neither pausing nor in transit.
    pub fn is_settled(&self) -> bool {
        self.pausing().is_none() && self.transit.is_none()
    }

    /// The save that it is restored from if its worker is written off.
    pub fn fails_over_to(&self) -> Option<Save> {
        self.saves.last.filter(|_| self.spec.policy.failover && !self.saves.unheard)
    }

    /// Its last save, unless that is only what its run started from.
    pub(crate) fn newer_save(&self) -> Option<Save> {
        self.saves.last.filter(|save| save.snapshot != self.snapshot)
    }

    /// What a paused sandbox holds. Starting again from a save does not make that save any newer.
    pub(crate) fn rest(&self, now: UnixMillis) -> Save {
        let to_here = self.last_move.as_ref().filter(|it| it.to == self.snapshot);
        Save { snapshot: self.snapshot, at: to_here.and_then(|it| it.restored_to).unwrap_or(now) }
    }

    /// The snapshot of the pause that it is in.
    pub fn pausing(&self) -> Option<SnapshotId> {
        match self.state {
            State::Pausing { snapshot, .. } => Some(snapshot),
            _ => None,
        }
    }

    /// How much of its snapshot its run asked for.
    pub(crate) fn contents(&self) -> Contents {
        self.run_origin.map_or(Contents::Everything, |run_origin| run_origin.contents)
    }

    /// The snapshots that must outlive this row.
    pub fn holds(&self) -> impl Iterator<Item = SnapshotId> {
        (std::iter::once(self.snapshot).chain(self.pausing()))
            .chain(self.run_origin.map(|run_origin| run_origin.fallback.snapshot))
            .chain(self.checkpoints.iter().map(|checkpoint| checkpoint.snapshot))
            .chain(
                [self.saves.last, self.saves.under_way].into_iter().flatten().map(|s| s.snapshot),
            )
    }
}

/// The snapshots that the region takes of a running sandbox, for its policy or before a move.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Saves {
    /// Durable. It is what the sandbox goes back to if its run is lost.
    pub last: Option<Save>,
    pub under_way: Option<Save>,
    pub due: Option<UnixMillis>,
    /// When and why the last one failed, unless one has worked since.
    pub failure: Option<(UnixMillis, String)>,
    /// Failover was turned on in this run, and nothing shows yet that its worker knows.
    pub unheard: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Save {
    pub snapshot: SnapshotId,
    /// It has all that the sandbox did before this time.
    pub at: UnixMillis,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Move {
    pub cause: Cause,
    pub from: WorkerName,
    /// What it goes on from.
    pub to: SnapshotId,
    /// When its run there was ordered to stop, or was given up.
    pub at: UnixMillis,
    /// The time of the save that it went back to. A drain loses nothing, and has none.
    pub restored_to: Option<UnixMillis>,
    /// When it was given its next run.
    pub landed_at: Option<UnixMillis>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Cause {
    Drain,
    Failover,
    /// It was left paused at its last save.
    Lost,
}

/// How a sandbox got its present run, and where it goes should that run never start.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct RunOrigin {
    /// The entry that gave the sandbox to its worker.
    pub ordered: Revision,
    /// `DiskOnly` if the run boots whatever its snapshot holds.
    pub contents: Contents,
    /// The durable snapshot that it would be paused at.
    pub fallback: Save,
    /// What its retention would be counted from.
    pub since: UnixMillis,
    /// It came from transit, and would go back to that.
    pub moved: bool,
    /// Its worker fell silent so soon after that move that it may never have started the run.
    pub doubted: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum State {
    Running,
    /// Its guest is stopped while `snapshot` is uploaded. If that fails, it runs again.
    Pausing {
        snapshot: SnapshotId,
        since: UnixMillis,
    },
    /// It is in the store, and holds nothing on any worker.
    Paused {
        since: UnixMillis,
    },
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Checkpoint {
    pub snapshot: SnapshotId,
    pub at: UnixMillis,
    /// The command that it came before. It is empty if there is a `sealed_label`.
    pub label: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sealed_label: Option<Sealed>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum EndReason {
    /// `request` tells a repeat of one kill from a second kill.
    Killed {
        request: u64,
    },
    TimedOut,
    RetentionPassed,
    WorkerRestarted(WorkerName),
    WorkerRemoved(WorkerName),
    /// It was running when the backup that its region was restored from was taken.
    NotInBackup,
    Failed(String),
    /// A run never became ready. If it was to resume the sandbox, that goes back to being paused.
    NotStarted(String),
}

impl EndReason {
    /// With its text cut to the length that the catalog keeps.
    pub fn shortened(self) -> Self {
        match self {
            Self::Failed(text) => Self::Failed(text.chars().take(MAX_REASON_CHARS).collect()),
            Self::NotStarted(text) => {
                Self::NotStarted(text.chars().take(MAX_REASON_CHARS).collect())
            }
            other => other,
        }
    }
}

impl fmt::Display for EndReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Killed { .. } => f.write_str("it was killed"),
            Self::TimedOut => f.write_str("its timeout passed"),
            Self::RetentionPassed => f.write_str("it was paused for longer than its retention"),
            Self::WorkerRestarted(worker) => {
                write!(f, "its worker, {worker}, was restarted after losing its pager or its host")
            }
            Self::WorkerRemoved(worker) => {
                write!(f, "its worker, {worker}, was lost, and an operator removed it")
            }
            Self::NotInBackup => {
                f.write_str("the region was restored from a backup, at which it was running")
            }
            Self::Failed(reason) => write!(f, "it failed: {reason}"),
            Self::NotStarted(reason) => write!(f, "it did not start: {reason}"),
        }
    }
}

/// What is remembered of a sandbox after it ends, so that its owner can learn why.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ended {
    pub id: SandboxId,
    pub team: TeamName,
    pub reason: EndReason,
    pub revision: Revision,
    /// Keeps its descendants in their family tree.
    pub parent: Option<SandboxId>,
    pub role: Role,
}

/// What an ended sandbox is to its family, which decides how long it is remembered.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Role {
    /// It has a living child or a kept snapshot, so it is never forgotten.
    Source,
    /// A descendant of it is a `Source`.
    Link,
    /// It is in no family tree.
    #[serde(rename = "Spare")]
    Unlinked,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Snapshot {
    pub id: SnapshotId,
    /// A build of `base` has none, and is for all.
    pub team: Option<TeamName>,
    /// Whose manifest it reads: its own, unless it was kept of a paused sandbox.
    pub manifest: SnapshotId,
    pub shape: Shape,
    pub compat: Compat,
    /// The worker that made it.
    pub origin: WorkerName,
    /// Its layers in the store. While it is pending, those of the snapshot that it descends from.
    pub layers: Vec<LayerUse>,
    pub contents: Contents,
    /// Absent once it is durable.
    pub pending: Option<Pending>,
    /// Present while a user keeps it. Otherwise it goes when nothing uses it.
    pub kept: Option<Kept>,
}

impl Snapshot {
    pub fn objects(&self) -> impl Iterator<Item = Object> {
        let layers = self.layers.iter().map(|layer| Object::Layer(layer.id));
        layers.chain([Object::Manifest(self.manifest)])
    }

    /// What is left of it for a use that takes no more than `contents`.
    pub(crate) fn cut_to(&self, contents: Contents) -> Self {
        Self { contents: self.contents.cut_to(contents), ..self.clone() }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Kept {
    /// A name moves to the newest snapshot that is given it, once that one is durable.
    pub name: Option<SnapshotName>,
    pub source: SandboxId,
    pub template: TemplateName,
    /// The source's, whose environment the sandboxes created from it start with.
    pub spec: Arc<Spec>,
    pub created_at: UnixMillis,
    /// It may be `NEVER`. Publishing puts it off by the time that the upload took.
    pub expires_at: UnixMillis,
}

/// A snapshot that exists on its origin alone, and the order to capture it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pending {
    pub source: SandboxId,
    pub epoch: Epoch,
    /// Whether its origin is to upload it, for a pause, a user, or a child on another worker.
    pub publish: bool,
    /// The entry that gave the order.
    pub ordered: Revision,
    /// A snapshot that its origin was borrowing when this was ordered. Which layers that one has is
    /// not known until it is published, so this one holds it.
    pub borrows: Option<SnapshotId>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ordered_by: Option<Trace>,
}

/// A worker may use objects that are named after `snapshot`, whatever becomes of its row.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Hold {
    pub snapshot: SnapshotId,
    pub worker: WorkerName,
    pub since: Revision,
}

/// Keeps every object that the catalog's durable snapshots had at one entry.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Backup {
    pub id: BackupId,
    pub at: UnixMillis,
    /// Empty if it is `stored`.
    pub objects: Vec<Object>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stored: Option<StoredBackup>,
}

/// Where a region that was restored from a backup came from.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct RestoreOrigin {
    pub backup: BackupId,
    /// Those under whose prefixes it may have objects, the backup's own first.
    pub regions: Vec<ClusterId>,
    /// Those of them of which no operator has said that they will never run again.
    pub unretired: Vec<ClusterId>,
}

/// One durable snapshot for each kind of worker that has built the template.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Template {
    pub name: TemplateName,
    pub snapshots: Vec<SnapshotId>,
    /// Of those that were added at level 2 or later.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub editions: BTreeMap<SnapshotId, String>,
    /// Earlier builds, which teams still used when the last one was replaced.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub replaced: Vec<SnapshotId>,
}

/// Which kernel and agent a build of a template has. It needs level 2.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Edition {
    /// A worker chooses it, and only compares it.
    pub name: String,
    /// The build whose place it takes, unless another has done so first.
    pub replaces: Option<SnapshotId>,
}

/// The large ones are shared, so that copying out the whole catalog holds up no commit.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Row {
    Cluster(ClusterId),
    Worker(Worker),
    Snapshot(Arc<Snapshot>),
    Template(Template),
    Sandbox(Arc<Sandbox>),
    Ended(Ended),
    Hold(Hold),
    Backup(Arc<Backup>),
    #[serde(rename = "Heritage")]
    RestoreOrigin(RestoreOrigin),
    /// The format level, once it has been raised.
    Level(u32),
    Encryption(Encryption),
    /// A control node's id and address. One that has been removed has no address.
    Control(u64, Option<String>),
    Team(Team),
    ApiKey(ApiKey),
    /// The last entry that changed a team or a key.
    Access(Revision),
    Secret(Arc<Secret>),
    Event(Arc<Event>),
    TeamTemplate(TeamTemplate),
    Build(Arc<Build>),
    Cached(Cached),
    BlobClaim(BlobClaim),
    Volume(Volume),
    Node(Arc<Node>),
    /// By a team's sandboxes, up to their ends or their last pauses.
    #[serde(rename = "Spent")]
    ReservedTime(TeamName, ReservedTime),
    Staged(Arc<Staged>),
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Key {
    Cluster,
    Worker(WorkerName),
    Snapshot(SnapshotId),
    Template(TemplateName),
    Sandbox(SandboxId),
    Ended(SandboxId),
    Hold(SnapshotId, WorkerName),
    Backup(BackupId),
    #[serde(rename = "Heritage")]
    RestoreOrigin,
    Level,
    Encryption,
    Control(u64),
    Team(TeamName),
    ApiKey(KeyId),
    Access,
    Secret(TeamName, SecretRef),
    Event(u64),
    TeamTemplate(TeamName, TemplateName),
    Build(BuildId),
    Cached(TeamName, CacheKey),
    BlobClaim(BlobId),
    Volume(VolumeId),
    Node(VolumeId, Inode),
    #[serde(rename = "Spent")]
    ReservedTime(TeamName),
    Staged(u32),
}

impl Row {
    pub fn blobs(&self) -> Vec<Blob> {
        match self {
            Self::Build(build) => build.log.iter().map(|(blob, _)| *blob).collect(),
            Self::Cached(Cached { item: Item::Upload(blob), .. }) => vec![*blob],
            Self::Node(node) => node.blob().into_iter().collect(),
            _ => Vec::new(),
        }
    }

    pub fn key(&self) -> Key {
        match self {
            Self::Cluster(_) => Key::Cluster,
            Self::Worker(worker) => Key::Worker(worker.offer.name.clone()),
            Self::Snapshot(snapshot) => Key::Snapshot(snapshot.id),
            Self::Template(template) => Key::Template(template.name.clone()),
            Self::Sandbox(sandbox) => Key::Sandbox(sandbox.id.clone()),
            Self::Ended(ended) => Key::Ended(ended.id.clone()),
            Self::Hold(hold) => Key::Hold(hold.snapshot, hold.worker.clone()),
            Self::Backup(backup) => Key::Backup(backup.id),
            Self::RestoreOrigin(_) => Key::RestoreOrigin,
            Self::Level(_) => Key::Level,
            Self::Encryption(_) => Key::Encryption,
            Self::Control(id, _) => Key::Control(*id),
            Self::Team(team) => Key::Team(team.name.clone()),
            Self::ApiKey(key) => Key::ApiKey(key.id),
            Self::Access(_) => Key::Access,
            Self::Secret(secret) => Key::Secret(secret.team.clone(), secret.reference),
            Self::Event(event) => Key::Event(event.number),
            Self::TeamTemplate(it) => Key::TeamTemplate(it.team.clone(), it.name.clone()),
            Self::Build(build) => Key::Build(build.id),
            Self::Cached(cached) => Key::Cached(cached.team.clone(), cached.key),
            Self::BlobClaim(claim) => Key::BlobClaim(claim.id),
            Self::Volume(volume) => Key::Volume(volume.id),
            Self::Node(node) => Key::Node(node.volume, node.inode),
            Self::ReservedTime(team, _) => Key::ReservedTime(team.clone()),
            Self::Staged(piece) => Key::Staged(piece.number),
        }
    }
}
