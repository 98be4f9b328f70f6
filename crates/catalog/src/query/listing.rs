//! Pages of sandboxes and of kept snapshots, in the order that they were made.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound::{Excluded, Unbounded};

use forkyard_model::{SandboxId, SnapshotId, SnapshotName, TeamName, TemplateName, UnixMillis};
use serde::{Deserialize, Serialize};

use crate::{Catalog, Sandbox, Snapshot};

/// The last sandbox of a page. It stays valid after that sandbox ends.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cursor {
    pub started_at: UnixMillis,
    pub id: SandboxId,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Filter {
    /// `None` for every team's.
    pub team: Option<TeamName>,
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
    pub team: TeamName,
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
        let shelf = (filter.team.clone(), filter.paused);
        let keys: Box<dyn Iterator<Item = _>> = match self.index.by_start.set(&shelf) {
            None => Box::new(std::iter::empty()),
            Some(keys) if filter.oldest_first => Box::new(keys.range((last, Unbounded))),
            Some(keys) => Box::new(keys.range((Unbounded, last)).rev()),
        };
        keys.filter_map(|(_, id)| self.sandbox(id).ok()).filter(|sandbox| filter.admits(sandbox))
    }

    pub fn list_snapshots(&self, filter: &SnapshotFilter, limit: usize) -> Vec<&Snapshot> {
        let of_source = |source| self.index.kept_of.get(source).copied().collect();
        let chosen = filter.name.as_ref().map(|name| self.called(&filter.team, name));
        let chosen = chosen.or_else(|| filter.source.as_ref().map(of_source));
        let key = |id| {
            let kept = self.kept(&filter.team, id)?.1;
            let admitted = filter.source.as_ref().is_none_or(|source| *source == kept.source);
            admitted.then_some((kept.created_at, id))
        };
        let chosen: Option<BTreeSet<_>> =
            chosen.map(|ids| ids.into_iter().filter_map(key).collect());
        let keys = chosen.as_ref().or(self.index.by_creation.set(&filter.team));
        let page = (Unbounded, filter.after.map_or(Unbounded, Excluded));
        let keys = keys.into_iter().flat_map(|keys| keys.range(page).rev());
        keys.filter_map(|(_, id)| self.snapshot(*id)).take(limit).collect()
    }

    /// The snapshots with that id, that name, or that name and a tag.
    pub(crate) fn called(&self, team: &TeamName, name: &SnapshotName) -> Vec<SnapshotId> {
        let tails = self.index.named.range((team.clone(), name.clone())..).map_while(
            |((owner, other), id)| {
                Some((other.as_str().strip_prefix(name.as_str()).filter(|_| owner == team)?, *id))
            },
        );
        let named = tails.filter(|(tail, _)| tail.is_empty() || tail.starts_with(':'));
        named.map(|(_, id)| id).chain(name.as_str().parse().ok()).collect()
    }
}
