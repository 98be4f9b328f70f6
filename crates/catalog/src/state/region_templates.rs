//! The rows of the templates that workers build for the whole region, such as `base`. They
//! are stored, so a field keeps its name and meaning for good.

use std::collections::BTreeMap;

use forkyard_model::{SnapshotId, TemplateName};
use serde::{Deserialize, Serialize};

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
