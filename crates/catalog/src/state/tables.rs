//! The tables that contain the catalog's rows.
//!
//! Each control node owns one [`Catalog`], in memory, and only applying a log entry changes it.
//! Every change goes through [`Catalog::put`] and [`Catalog::delete`], which keep the indexes
//! right. So a catalog that is rebuilt from its rows, as after a crash, equals the one that wrote
//! them.

use std::collections::BTreeMap;
use std::sync::Arc;

use forkyard_model::story::ReservedTime;
use forkyard_model::{
    BackupId, BlobId, BuildId, CacheKey, ClusterId, Encryption, KeyId, Resources, Revision,
    SandboxId, SecretRef, SnapshotId, TeamName, TemplateName, UnixMillis, VolumeId, WorkerName,
};

use crate::state::indexes::Indexes;
use crate::{
    ApiKey, Backup, BlobClaim, Build, Cached, Ended, Event, Hold, Inode, Key, Node, Rejection,
    RestoreOrigin, Row, Sandbox, Secret, Snapshot, Staged, Team, TeamTemplate, Template, Variant,
    VariantId, Volume, Worker,
};

/// A write that a copy of the rows must make in order to follow the catalog.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Change {
    Put(Row),
    Delete(Key),
}

impl Change {
    pub fn key(&self) -> Key {
        match self {
            Self::Put(row) => row.key(),
            Self::Delete(key) => key.clone(),
        }
    }
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Catalog {
    cluster: Option<ClusterId>,
    workers: BTreeMap<WorkerName, Worker>,
    snapshots: BTreeMap<SnapshotId, Arc<Snapshot>>,
    templates: BTreeMap<TemplateName, Template>,
    sandboxes: BTreeMap<SandboxId, Arc<Sandbox>>,
    pub(crate) ended: BTreeMap<SandboxId, Ended>,
    pub(crate) holds: BTreeMap<(SnapshotId, WorkerName), Hold>,
    backups: BTreeMap<BackupId, Arc<Backup>>,
    restore_origin: Option<RestoreOrigin>,
    level: Option<u32>,
    pub(crate) encryption: Option<Encryption>,
    controls: BTreeMap<u64, Option<String>>,
    pub(crate) teams: BTreeMap<TeamName, Team>,
    pub(crate) keys: BTreeMap<KeyId, ApiKey>,
    pub(crate) access: Option<Revision>,
    pub(crate) secrets: BTreeMap<(TeamName, SecretRef), Arc<Secret>>,
    pub(crate) events: BTreeMap<u64, Arc<Event>>,
    pub(crate) team_templates: BTreeMap<(TeamName, TemplateName), TeamTemplate>,
    pub(crate) builds: BTreeMap<BuildId, Arc<Build>>,
    pub(crate) cache: BTreeMap<(TeamName, CacheKey), Cached>,
    pub(crate) variants: BTreeMap<(TeamName, VariantId), Variant>,
    pub(crate) claims: BTreeMap<BlobId, BlobClaim>,
    pub(crate) volumes: BTreeMap<VolumeId, Volume>,
    pub(crate) nodes: BTreeMap<(VolumeId, Inode), Arc<Node>>,
    pub(crate) reserved_time: BTreeMap<TeamName, ReservedTime>,
    pub(crate) staged: BTreeMap<u32, Arc<Staged>>,
    pub(crate) index: Indexes,
}

impl FromIterator<Row> for Catalog {
    fn from_iter<I: IntoIterator<Item = Row>>(rows: I) -> Self {
        let mut catalog = Self::default();
        rows.into_iter().for_each(|row| catalog.put(row));
        catalog
    }
}

impl Catalog {
    pub fn cluster(&self) -> Option<ClusterId> {
        self.cluster
    }

    /// The format level that has been committed.
    pub fn level(&self) -> u32 {
        self.level.unwrap_or(1)
    }

    /// The addresses of the control nodes that were added, and `None` for those removed.
    pub fn controls(&self) -> &BTreeMap<u64, Option<String>> {
        &self.controls
    }

    pub fn restore_origin(&self) -> Option<&RestoreOrigin> {
        self.restore_origin.as_ref()
    }

    pub fn backup(&self, id: BackupId) -> Option<&Backup> {
        self.backups.get(&id).map(Arc::as_ref)
    }

    pub fn backups(&self) -> impl ExactSizeIterator<Item = &Backup> {
        self.backups.values().map(Arc::as_ref)
    }

    pub fn worker(&self, name: &WorkerName) -> Option<&Worker> {
        self.workers.get(name)
    }

    pub fn workers(&self) -> impl ExactSizeIterator<Item = &Worker> {
        self.workers.values()
    }

    pub fn snapshot(&self, id: SnapshotId) -> Option<&Snapshot> {
        self.snapshots.get(&id).map(Arc::as_ref)
    }

    pub fn snapshots(&self) -> impl ExactSizeIterator<Item = &Snapshot> {
        self.snapshots.values().map(Arc::as_ref)
    }

    pub fn template(&self, name: &TemplateName) -> Option<&Template> {
        self.templates.get(name)
    }

    pub fn templates(&self) -> impl ExactSizeIterator<Item = &Template> {
        self.templates.values()
    }

    /// A sandbox that is running or paused, or what is known of why there is none.
    pub fn sandbox(&self, id: &SandboxId) -> Result<&Sandbox, Rejection> {
        self.sandboxes.get(id).map(Arc::as_ref).ok_or_else(|| match self.ended.get(id) {
            Some(ended) => Rejection::Ended { id: id.clone(), reason: ended.reason.clone() },
            None => Rejection::UnknownSandbox(id.clone()),
        })
    }

    pub fn sandboxes(&self) -> impl ExactSizeIterator<Item = &Sandbox> {
        self.sandboxes.values().map(Arc::as_ref)
    }

    /// A team's sandboxes that its users see as running, newest first.
    pub(crate) fn running_of(&self, team: &TeamName) -> impl Iterator<Item = &Sandbox> + use<'_> {
        let keys = self.index.by_start.set(&(Some(team.clone()), Some(false)));
        keys.into_iter().flatten().rev().filter_map(|(_, id)| self.sandbox(id).ok())
    }

    pub fn reserved_on(&self, worker: &WorkerName) -> Resources {
        self.index.reserved.get(worker).copied().unwrap_or_default()
    }

    /// When an `Expire` will next have something to do.
    pub fn next_deadline(&self) -> Option<UnixMillis> {
        let sandbox = self.index.by_deadline.first().map(|(at, _)| *at);
        let snapshot = self.index.by_expiry.first().map(|(at, _)| *at);
        let save = self.index.by_save.first().map(|(at, _)| *at);
        [sandbox, snapshot, save, self.index.row_deadlines.first().map(|(at, _)| *at)]
            .into_iter()
            .flatten()
            .min()
    }

    pub fn rows(&self) -> impl Iterator<Item = Row> {
        (self.cluster.into_iter().map(Row::Cluster))
            .chain(self.workers.values().cloned().map(Row::Worker))
            .chain(self.snapshots.values().cloned().map(Row::Snapshot))
            .chain(self.templates.values().cloned().map(Row::Template))
            .chain(self.sandboxes.values().cloned().map(Row::Sandbox))
            .chain(self.ended.values().cloned().map(Row::Ended))
            .chain(self.holds.values().cloned().map(Row::Hold))
            .chain(self.backups.values().cloned().map(Row::Backup))
            .chain(self.restore_origin.clone().map(Row::RestoreOrigin))
            .chain(self.level.map(Row::Level))
            .chain(self.encryption.map(Row::Encryption))
            .chain(self.controls.iter().map(|(id, address)| Row::Control(*id, address.clone())))
            .chain(self.teams.values().cloned().map(Row::Team))
            .chain(self.keys.values().cloned().map(Row::ApiKey))
            .chain(self.access.map(Row::Access))
            .chain(self.secrets.values().cloned().map(Row::Secret))
            .chain(self.events.values().cloned().map(Row::Event))
            .chain(self.team_templates.values().cloned().map(Row::TeamTemplate))
            .chain(self.builds.values().cloned().map(Row::Build))
            .chain(self.cache.values().cloned().map(Row::Cached))
            .chain(self.variants.values().cloned().map(Row::Variant))
            .chain(self.claims.values().cloned().map(Row::BlobClaim))
            .chain(self.volumes.values().cloned().map(Row::Volume))
            .chain(self.nodes.values().cloned().map(Row::Node))
            .chain(
                self.reserved_time
                    .iter()
                    .map(|(team, time)| Row::ReservedTime(team.clone(), *time)),
            )
            .chain(self.staged.values().cloned().map(Row::Staged))
    }

    pub(crate) fn put(&mut self, row: Row) {
        // Most entries rewrite a worker's row, of which only the name is indexed.
        if !matches!(row, Row::Worker(_)) {
            self.delete(&row.key());
        }
        match row {
            Row::Cluster(cluster) => self.cluster = Some(cluster),
            Row::Worker(worker) => {
                self.index.worker(&worker.offer.name, true);
                self.workers.insert(worker.offer.name.clone(), worker);
            }
            Row::Template(template) => {
                self.index.template(&template, true);
                self.templates.insert(template.name.clone(), template);
            }
            Row::Snapshot(snapshot) => {
                self.index.snapshot(&snapshot, true);
                self.snapshots.insert(snapshot.id, snapshot);
            }
            Row::Sandbox(sandbox) => {
                self.index.sandbox(&sandbox, true);
                self.sandboxes.insert(sandbox.id.clone(), sandbox);
            }
            Row::Ended(ended) => {
                self.index.ended(&ended, true);
                self.ended.insert(ended.id.clone(), ended);
            }
            Row::Hold(hold) => {
                self.index.hold(&hold, true);
                self.holds.insert((hold.snapshot, hold.worker.clone()), hold);
            }
            Row::Backup(backup) => {
                self.index.backup(&backup, true);
                self.backups.insert(backup.id, backup);
            }
            Row::RestoreOrigin(restore_origin) => self.restore_origin = Some(restore_origin),
            Row::Level(level) => self.level = Some(level),
            Row::Encryption(encryption) => self.encryption = Some(encryption),
            Row::Control(id, address) => drop(self.controls.insert(id, address)),
            Row::Team(team) => drop(self.teams.insert(team.name.clone(), team)),
            Row::ApiKey(key) => drop(self.keys.insert(key.id, key)),
            Row::ReservedTime(team, time) => drop(self.reserved_time.insert(team, time)),
            Row::Staged(piece) => drop(self.staged.insert(piece.number, piece)),
            Row::Access(revision) => self.access = Some(revision),
            Row::Secret(secret) => {
                self.index.secret(&secret, true);
                self.secrets.insert((secret.team.clone(), secret.reference), secret);
            }
            Row::TeamTemplate(it) => {
                self.index.team_template(&it, true);
                self.team_templates.insert((it.team.clone(), it.name.clone()), it);
            }
            Row::Build(it) => {
                self.index.build(&it, true);
                self.builds.insert(it.id, it);
            }
            Row::Cached(it) => {
                self.index.cached(&it, true);
                self.cache.insert((it.team.clone(), it.key), it);
            }
            Row::Variant(it) => {
                self.index.variant(&it, true);
                self.variants.insert((it.team.clone(), it.id), it);
            }
            Row::BlobClaim(it) => {
                self.index.claim(&it, true);
                self.claims.insert(it.id, it);
            }
            Row::Volume(it) => {
                self.index.volume(&it, true);
                self.volumes.insert(it.id, it);
            }
            Row::Node(it) => {
                self.index.node(&it, true);
                self.nodes.insert((it.volume, it.inode), it);
            }
            Row::Event(event) => {
                self.index.event(&event, true);
                self.events.insert(event.number, event);
            }
        }
    }

    pub(crate) fn delete(&mut self, key: &Key) {
        let index = &mut self.index;
        match key {
            Key::Cluster => self.cluster.take().map(drop),
            Key::Worker(name) => self.workers.remove(name).map(|_| index.worker(name, false)),
            Key::Template(name) => self.templates.remove(name).map(|t| index.template(&t, false)),
            Key::Snapshot(id) => self.snapshots.remove(id).map(|s| index.snapshot(&s, false)),
            Key::Sandbox(id) => self.sandboxes.remove(id).map(|s| index.sandbox(&s, false)),
            Key::Ended(id) => self.ended.remove(id).map(|ended| index.ended(&ended, false)),
            Key::Hold(snapshot, worker) => {
                self.holds.remove(&(*snapshot, worker.clone())).map(|hold| index.hold(&hold, false))
            }
            Key::Backup(id) => self.backups.remove(id).map(|backup| index.backup(&backup, false)),
            Key::RestoreOrigin => self.restore_origin.take().map(drop),
            Key::Level => self.level.take().map(drop),
            Key::Encryption => self.encryption.take().map(drop),
            Key::Control(id) => self.controls.remove(id).map(drop),
            Key::Team(name) => self.teams.remove(name).map(drop),
            Key::ApiKey(id) => self.keys.remove(id).map(drop),
            Key::ReservedTime(team) => self.reserved_time.remove(team).map(drop),
            Key::Staged(number) => self.staged.remove(number).map(drop),
            Key::Access => self.access.take().map(drop),
            Key::Secret(team, secret) => {
                self.secrets.remove(&(team.clone(), *secret)).map(|it| index.secret(&it, false))
            }
            Key::TeamTemplate(team, name) => self
                .team_templates
                .remove(&(team.clone(), name.clone()))
                .map(|it| index.team_template(&it, false)),
            Key::Build(id) => self.builds.remove(id).map(|it| index.build(&it, false)),
            Key::Cached(team, key) => {
                self.cache.remove(&(team.clone(), *key)).map(|it| index.cached(&it, false))
            }
            Key::Variant(team, id) => {
                self.variants.remove(&(team.clone(), *id)).map(|it| index.variant(&it, false))
            }
            Key::BlobClaim(id) => self.claims.remove(id).map(|it| index.claim(&it, false)),
            Key::Volume(id) => self.volumes.remove(id).map(|it| index.volume(&it, false)),
            Key::Node(volume, inode) => {
                self.nodes.remove(&(*volume, *inode)).map(|it| index.node(&it, false))
            }
            Key::Event(number) => self.events.remove(number).map(|it| index.event(&it, false)),
        };
    }
}
