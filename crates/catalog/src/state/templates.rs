//! Teams' templates, their builds, and what builds have cached. The rows are stored, so a field
//! keeps its name and meaning for good.

use std::collections::{BTreeMap, BTreeSet};

use forkyard_model::{
    Blob, BuildId, CacheKey, Contents, Sealed, Shape, SnapshotId, SnapshotName, Tag, TeamName,
    TemplateName, UnixMillis,
};
use serde::{Deserialize, Serialize};

use crate::VariantId;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct TeamTemplate {
    pub team: TeamName,
    pub name: TemplateName,
    /// Whether every team may start sandboxes from the template. No two public templates share a
    /// name.
    pub public: bool,
    /// The ready build that each tag names, and since when.
    pub tags: BTreeMap<Tag, (BuildId, UnixMillis)>,
    /// The builds that the template remembers, oldest first.
    pub builds: Vec<BuildId>,
    pub build_count: u64,
    pub created_at: UnixMillis,
    pub updated_at: UnixMillis,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Build {
    pub id: BuildId,
    pub team: TeamName,
    pub template: TemplateName,
    #[serde(rename = "wish")]
    pub build_options: BuildOptions,
    pub state: BuildState,
    /// The build's log, in pieces, each with its count of lines.
    pub log: Vec<(Blob, u32)>,
    pub created_at: UnixMillis,
    pub updated_at: UnixMillis,
}

/// What a build was asked for. A size that is absent is taken from what the build starts from.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct BuildOptions {
    pub tags: BTreeSet<Tag>,
    pub vcpus: Option<u32>,
    pub memory_mib: Option<u32>,
    pub disk_mib: Option<u32>,
    pub free_disk_mib: u32,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum BuildState {
    /// The build waits for its client's uploads.
    Waiting {
        until: UnixMillis,
    },
    /// The gateway that chose `runner` is running the build. The build fails unless that gateway
    /// renews it by `until`.
    Running {
        runner: u64,
        until: UnixMillis,
    },
    /// The build has succeeded. It keeps its `product` while a tag names it.
    Ready {
        shape: Shape,
        product: Option<BuildOutput>,
    },
    Failed(BuildFailure),
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct BuildFailure {
    /// Where the build failed: `base`, a step's number from 1, or `finalize`.
    pub step: Option<String>,
    /// The message is empty if there is a `sealed_message`.
    pub message: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sealed_message: Option<Sealed>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct BuildOutput {
    /// The snapshot in which the template's servers are running. Sandboxes start from it.
    pub warm: SnapshotId,
    /// A disk that starts those servers when it boots. It is used when no worker can restore
    /// `warm`.
    pub cold: SnapshotId,
    /// The snapshot that other builds start from. Nothing of the template's is running in it.
    pub quiet: SnapshotId,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cached {
    pub team: TeamName,
    pub key: CacheKey,
    pub item: Item,
    pub used_at: UnixMillis,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Item {
    Step(SnapshotId),
    Upload(Blob),
}

/// What a build from a template starts from.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct BuildBase {
    pub snapshot: SnapshotId,
    pub shape: Shape,
    pub contents: Contents,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum TemplateChange {
    /// Makes a build that waits, and its template if that is new.
    Request {
        build: BuildId,
        name: TemplateName,
        #[serde(rename = "wish")]
        build_options: BuildOptions,
    },
    /// Starts a build or renews its lease. `log` is added to the pieces of the build's log.
    Run {
        build: BuildId,
        runner: u64,
        log: Option<(Blob, u32)>,
    },
    /// Ends a build. `log` replaces all the pieces of the build's log.
    End {
        build: BuildId,
        runner: u64,
        outcome: Result<BuildOutput, BuildFailure>,
        log: Option<(Blob, u32)>,
    },
    /// Caches a copy of a template's `BuildBase` in another shape. The copy shares all of the
    /// original's objects.
    Derive {
        key: CacheKey,
        from: SnapshotName,
        to: BuildBase,
        copy: SnapshotId,
    },
    /// Caches a step or an upload. A step's snapshot stops being kept, and an upload's claim is
    /// dropped.
    Cache {
        key: CacheKey,
        item: Item,
    },
    /// Forgets the team's cache and its variants.
    Prune,
    Tag {
        target: SnapshotName,
        tags: BTreeSet<Tag>,
    },
    Untag {
        name: TemplateName,
        tags: BTreeSet<Tag>,
    },
    Share {
        name: TemplateName,
        public: bool,
    },
    /// Takes or renews the lease to make a variant of the template `from`. From format level 2.
    MakeVariant {
        from: SnapshotName,
        id: VariantId,
        build: BuildId,
    },
    /// Ends that lease. A kept snapshot becomes the variant, and stops being kept. With no outcome,
    /// any gateway may try again at once.
    EndVariant {
        id: VariantId,
        build: BuildId,
        outcome: Option<Result<SnapshotId, BuildFailure>>,
    },
}

impl Build {
    pub fn is_open(&self) -> bool {
        self.deadline().is_some()
    }

    pub(crate) fn deadline(&self) -> Option<UnixMillis> {
        match self.state {
            BuildState::Waiting { until } | BuildState::Running { until, .. } => Some(until),
            BuildState::Ready { .. } | BuildState::Failed(_) => None,
        }
    }

    pub fn product(&self) -> Option<BuildOutput> {
        match self.state {
            BuildState::Ready { product, .. } => product,
            _ => None,
        }
    }

    pub(crate) fn pins(&self) -> impl Iterator<Item = SnapshotId> + use<> {
        self.product().into_iter().flat_map(|it| [it.warm, it.cold, it.quiet])
    }
}
