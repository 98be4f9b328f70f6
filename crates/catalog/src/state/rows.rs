//! Every kind of row, and the key that each is stored under. Both are stored, so a variant keeps
//! its name and meaning for good.

use std::sync::Arc;

use forkyard_model::story::ReservedTime;
use forkyard_model::{
    BackupId, Blob, BlobId, BuildId, CacheKey, ClusterId, Encryption, KeyId, Revision, SandboxId,
    SecretRef, SnapshotId, TeamName, TemplateName, VolumeId, WorkerName,
};
use serde::{Deserialize, Serialize};

use crate::{
    ApiKey, Backup, BlobClaim, Build, Cached, Ended, Event, Hold, Inode, Item, Node, RestoreOrigin,
    Sandbox, Secret, Snapshot, Staged, Team, TeamTemplate, Template, Variant, VariantId, Volume,
    Worker,
};

/// Large rows are behind an `Arc`, so that copying out the whole catalog delays no commit for long.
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
    /// A control node's id and address. A node that has been removed has no address.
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
    /// The time that a team's sandboxes have reserved, up to their ends or their last pauses.
    #[serde(rename = "Spent")]
    ReservedTime(TeamName, ReservedTime),
    Staged(Arc<Staged>),
    Variant(Variant),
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
    Variant(TeamName, VariantId),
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
            Self::Variant(variant) => Key::Variant(variant.team.clone(), variant.id),
        }
    }
}
