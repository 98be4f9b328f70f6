//! The rows of the templates that workers build for the whole region, such as `base`. They
//! are stored, so a field keeps its name and meaning for good.

use std::collections::BTreeMap;

use forkyard_model::{SnapshotId, TemplateName};
use serde::{Deserialize, Serialize};

/// A template of the region. It has one durable snapshot for each kind of worker that has built it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Template {
    pub name: TemplateName,
    pub snapshots: Vec<SnapshotId>,
    /// The edition of each build that was added at format level 2 or later.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub editions: BTreeMap<SnapshotId, String>,
    /// Earlier builds, which teams still used when the last one was replaced.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub replaced: Vec<SnapshotId>,
}

/// Which kernel and agent a build of a template has. Editions exist from format level 2.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Edition {
    /// An opaque name, which a worker chooses and only compares.
    pub name: String,
    /// The build that the new build replaces, unless another has done so first.
    pub replaces: Option<SnapshotId>,
}
