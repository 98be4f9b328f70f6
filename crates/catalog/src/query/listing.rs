//! Lists of sandboxes and of kept snapshots, in the order in which they were made.
//!
//! The team, the state and the start time of a sandbox select a range of an index, as do the source
//! and the name of a snapshot. The rest of a filter is tested on each row of that range, one batch
//! at a time.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound::{Excluded, Included, Unbounded};
use std::ops::RangeBounds;

use forkyard_model::{SandboxId, SnapshotId, SnapshotName, TeamName, TemplateName, UnixMillis};
use serde::{Deserialize, Serialize};

use crate::state::indexes::untagged;
use crate::{Catalog, MAX_BATCH_ROWS, Sandbox, Snapshot};

/// A position in a list of sandboxes. It stays valid after the sandbox that it names has ended.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cursor {
    pub started_at: UnixMillis,
    pub id: SandboxId,
}

/// A position in a list of snapshots: when a snapshot was created, and its id.
type SnapshotCursor = (UnixMillis, SnapshotId);

/// Selects sandboxes, and says in which order and from where to list them.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Filter {
    /// `None` selects the sandboxes of every team.
    pub team: Option<TeamName>,
    /// A sandbox's metadata must have every one of these pairs.
    pub metadata: BTreeMap<String, String>,
    pub template: Option<TemplateName>,
    /// `None` selects both states. A sandbox that is pausing or in transit counts as running.
    pub paused: Option<bool>,
    /// The earliest start time that is selected.
    pub started_after: Option<UnixMillis>,
    pub oldest_first: bool,
    /// The list begins with the sandbox that follows this position.
    pub after: Option<Cursor>,
}

/// Selects kept snapshots that are durable. They are listed newest first.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct SnapshotFilter {
    pub team: TeamName,
    pub source: Option<SandboxId>,
    /// A name without a tag matches that name with any tag or none. A snapshot's id matches too.
    pub name: Option<SnapshotName>,
    /// The list begins with the snapshot that follows this position.
    pub after: Option<SnapshotCursor>,
}

/// The rows that matched a filter, among the [`MAX_BATCH_ROWS`] or fewer that one call examined.
#[derive(Debug, PartialEq, Eq)]
pub struct Batch<'a, T, Position> {
    pub rows: Vec<&'a T>,
    /// The last position that was examined, if the call stopped at its bound. The caller goes on by
    /// making this the filter's `after`. It is `None` if the call found as many rows as were asked
    /// for, or reached the end of the list.
    pub resume_after: Option<Position>,
}

impl<'a, T, Position> Batch<'a, T, Position> {
    /// Collects up to `limit` rows. `matching` gives the row at a position, if the filter selects it.
    fn collect<'p, Key: 'p>(
        mut keys: impl Iterator<Item = &'p Key>,
        limit: usize,
        matching: impl Fn(&Key) -> Option<&'a T>,
        position: impl FnOnce(&Key) -> Position,
    ) -> Self {
        let mut rows = Vec::new();
        let mut last = None;
        let examined = keys.by_ref().take(MAX_BATCH_ROWS).inspect(|key| last = Some(*key));
        rows.extend(examined.filter_map(matching).take(limit));
        let is_unfinished = rows.len() < limit && keys.next().is_some();
        Self { rows, resume_after: last.filter(|_| is_unfinished).map(position) }
    }
}

impl Filter {
    /// Tests the parts of the filter that no index covers.
    fn matches(&self, sandbox: &Sandbox) -> bool {
        self.metadata.iter().all(|(key, value)| sandbox.spec.metadata.get(key) == Some(value))
            && self.template.as_ref().is_none_or(|template| *template == sandbox.template)
    }
}

impl Catalog {
    /// One batch of the first `limit` sandboxes that `filter` selects.
    pub fn list(&self, filter: &Filter, limit: usize) -> Batch<'_, Sandbox, Cursor> {
        Batch::collect(
            self.sandbox_keys(filter),
            limit,
            |(_, id)| self.sandbox(id).ok().filter(|sandbox| filter.matches(sandbox)),
            |(started_at, id)| Cursor { started_at: *started_at, id: id.clone() },
        )
    }

    /// The range of the index that a filter selects, in the filter's order.
    fn sandbox_keys(
        &self,
        filter: &Filter,
    ) -> Box<dyn Iterator<Item = &(UnixMillis, SandboxId)> + '_> {
        let Some(keys) = self.index.by_start.set(&(filter.team.clone(), filter.paused)) else {
            return Box::new(std::iter::empty());
        };
        let earliest = filter.started_after.unwrap_or_default();
        let after = filter.after.clone().map(|cursor| (cursor.started_at, cursor.id));
        if filter.oldest_first {
            let after = after.filter(|(started_at, _)| *started_at >= earliest);
            let first = Included((earliest, SandboxId::MIN));
            Box::new(keys.range((after.map_or(first, Excluded), Unbounded)))
        } else {
            let older = keys.range((Unbounded, after.map_or(Unbounded, Excluded))).rev();
            Box::new(older.take_while(move |(started_at, _)| *started_at >= earliest))
        }
    }

    /// One batch of the first `limit` snapshots that `filter` selects.
    pub fn list_snapshots(
        &self,
        filter: &SnapshotFilter,
        limit: usize,
    ) -> Batch<'_, Snapshot, SnapshotCursor> {
        let SnapshotFilter { team, source, name, after } = filter;
        let keys = match (name, source) {
            (Some(name), _) => self.index.kept_by_name.set(&(team.clone(), untagged(name).into())),
            (None, Some(source)) => self.index.kept_by_source.set(&(team.clone(), source.clone())),
            (None, None) => self.index.by_creation.set(team),
        };
        let range = (Unbounded, after.map_or(Unbounded, Excluded));
        let keys = keys.into_iter().flat_map(|keys| keys.range(range).rev());

        let named_id = name.as_ref().and_then(|name| name.as_str().parse().ok());
        let matching = |(_, id): &SnapshotCursor| {
            let (snapshot, kept) = self.kept(team, *id)?;
            let has_name = |name| kept.name.as_ref().is_some_and(|own| extends(own, name));
            let is_match = source.as_ref().is_none_or(|source| *source == kept.source)
                && (named_id == Some(*id) || name.as_ref().is_none_or(has_name));
            is_match.then_some(snapshot)
        };
        // The snapshot whose id was given as the name is not in the index of names.
        let by_id = named_id.and_then(|id| Some((self.kept(team, id)?.1.created_at, id)));
        match by_id.filter(|key| range.contains(key)) {
            None => Batch::collect(keys, limit, matching, |key| *key),
            Some(key) => {
                let keys: BTreeSet<_> = keys.take(MAX_BATCH_ROWS + 1).chain([&key]).collect();
                Batch::collect(keys.into_iter().rev(), limit, matching, |key| *key)
            }
        }
    }
}

/// Whether `name` is `prefix`, or is `prefix` with a tag.
fn extends(name: &SnapshotName, prefix: &SnapshotName) -> bool {
    let rest = name.as_str().strip_prefix(prefix.as_str());
    rest.is_some_and(|rest| rest.is_empty() || rest.starts_with(':'))
}
