//! Pages of sandboxes in the order that they started.

use std::collections::BTreeMap;
use std::ops::Bound::{Excluded, Unbounded};

use forkyard_model::{SandboxId, SnapshotId, SnapshotName, TemplateName, UnixMillis};
use serde::{Deserialize, Serialize};

use crate::{Catalog, Sandbox};

/// The last sandbox of a page. It stays valid after that sandbox ends.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cursor {
    pub started_at: UnixMillis,
    pub id: SandboxId,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Filter {
    /// Every pair must match.
    pub metadata: BTreeMap<String, String>,
    pub template: Option<TemplateName>,
    /// `None` for both. One that is pausing counts as running.
    pub paused: Option<bool>,
    /// Inclusive.
    pub started_after: Option<UnixMillis>,
    pub oldest_first: bool,
    pub after: Option<Cursor>,
}

/// Over the kept snapshots that are durable, newest first.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct SnapshotFilter {
    pub source: Option<SandboxId>,
    /// Without a tag it matches that name with any tag or none. An id matches too.
    pub name: Option<SnapshotName>,
    /// When the last of the page before was created, and its id.
    pub after: Option<(UnixMillis, SnapshotId)>,
}

impl Filter {
    fn admits(&self, sandbox: &Sandbox) -> bool {
        self.metadata.iter().all(|(key, value)| sandbox.spec.metadata.get(key) == Some(value))
            && self.template.as_ref().is_none_or(|template| *template == sandbox.template)
            && self.started_after.is_none_or(|time| sandbox.started_at >= time)
    }
}

impl Catalog {
    pub fn list<'a>(&'a self, filter: &'a Filter) -> impl Iterator<Item = &'a Sandbox> {
        let last = filter.after.clone().map_or(Unbounded, |c| Excluded((c.started_at, c.id)));
        let keys: Box<dyn Iterator<Item = _>> = if filter.oldest_first {
            Box::new(self.by_start.range((last, Unbounded)))
        } else {
            Box::new(self.by_start.range((Unbounded, last)).rev())
        };
        keys.filter_map(|(_, id)| self.sandbox(id).ok()).filter(|sandbox| filter.admits(sandbox))
    }
}
