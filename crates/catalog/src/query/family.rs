//! Family trees: which sandboxes came from which, and the snapshots that they use.

use std::collections::BTreeSet;
use std::sync::Arc;

use forkyard_model::limits::MAX_FAMILY;
use forkyard_model::{SandboxId, SnapshotId, TeamName, TemplateName, UnixMillis, WorkerName};
use serde::{Deserialize, Serialize};

use crate::state::indexes::Parent;
use crate::{Catalog, EndReason, Ended, Rejection, Role, Snapshot, State};

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Family {
    /// The members, with parents before their children. An ended sandbox is a member only if a
    /// descendant lives, or a snapshot of it or of a descendant is kept.
    pub sandboxes: Vec<FamilyMember>,
    /// The snapshots that living members started from or have as checkpoints, and those that are
    /// kept of any member. The spec of a kept snapshot is left empty.
    pub snapshots: Vec<SizedSnapshot>,
    /// Whether there were more than `MAX_FAMILY` sandboxes or snapshots.
    pub truncated: bool,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct FamilyMember {
    pub id: SandboxId,
    pub parent: Option<SandboxId>,
    pub life: Result<LiveSandbox, EndReason>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct LiveSandbox {
    pub state: State,
    pub template: TemplateName,
    pub worker: WorkerName,
    pub snapshot: SnapshotId,
    pub checkpoints: Vec<SnapshotId>,
    pub started_at: UnixMillis,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct SizedSnapshot {
    /// The snapshot without its layers, which are most of its size and which no client is shown.
    pub snapshot: Snapshot,
    /// The stored bytes that no other durable snapshot uses. A pending snapshot has none.
    pub exclusive_bytes: u64,
}

impl Catalog {
    /// `root` and its descendants or, with no root, every family of the team.
    pub fn family(&self, team: &TeamName, root: Option<&SandboxId>) -> Result<Family, Rejection> {
        root.map_or(Ok(()), |root| self.check_owner(team, root))?;
        if let Some(root) = root
            && self.ended.get(root).is_none_or(|ended| ended.role == Role::Unlinked)
        {
            self.sandbox(root)?;
        }
        let roots = match root {
            Some(root) => vec![root],
            None => self.children(Parent::Team(team.clone())).take(MAX_FAMILY + 1).collect(),
        };
        let mut members = self.descendants(roots, MAX_FAMILY + 1);
        let mut truncated = members.len() > MAX_FAMILY;
        members.truncate(MAX_FAMILY);
        let sandboxes: Vec<_> =
            members.into_iter().filter_map(|id| self.family_member(id)).collect();

        let mut seen = BTreeSet::new();
        let used = sandboxes.iter().flat_map(|FamilyMember { id, life, .. }| {
            let own = life.iter().flat_map(|it| [&it.snapshot].into_iter().chain(&it.checkpoints));
            own.chain(self.index.kept_of.get(id))
        });
        let mut used = used.filter(|id| seen.insert(**id)).filter_map(|id| self.snapshot(*id));
        let mut snapshots: Vec<_> =
            used.by_ref().take(MAX_FAMILY).map(|s| self.with_size(s)).collect();
        truncated |= used.next().is_some();
        drop(used);
        // Thousands of environments would not fit in one answer.
        for kept in snapshots.iter_mut().filter_map(|sized| sized.snapshot.kept.as_mut()) {
            kept.spec = Arc::default();
        }
        Ok(Family { sandboxes, snapshots, truncated })
    }

    pub fn with_size(&self, snapshot: &Snapshot) -> SizedSnapshot {
        let stored = snapshot.layers.iter().filter(|_| snapshot.pending.is_none());
        let own = stored.filter(|layer| self.index.readers.count(&layer.id) == 1);
        let exclusive_bytes = own.map(|layer| layer.stored_bytes).fold(0, u64::saturating_add);
        SizedSnapshot {
            snapshot: Snapshot { layers: Vec::new(), ..snapshot.clone() },
            exclusive_bytes,
        }
    }

    /// The sandboxes that a kill ended, for as long as they are remembered.
    pub fn killed_by(&self, request: u64) -> impl Iterator<Item = &SandboxId> {
        self.index.killed_by.get(&request)
    }

    /// Extends `found` with its descendants, a generation at a time, until it has `limit`
    /// sandboxes.
    pub(crate) fn descendants<'a>(
        &'a self,
        mut found: Vec<&'a SandboxId>,
        limit: usize,
    ) -> Vec<&'a SandboxId> {
        let mut visited = 0;
        while let Some(&parent) = found.get(visited) {
            let room = limit.saturating_sub(found.len());
            found.extend(self.children(Parent::Sandbox(parent.clone())).take(room));
            visited += 1;
        }
        found
    }

    fn children(&self, parent: Parent) -> impl Iterator<Item = &SandboxId> {
        self.index.living_children.get(&parent).chain(self.index.ended_children.get(&parent))
    }

    fn family_member(&self, id: &SandboxId) -> Option<FamilyMember> {
        if let Some(Ended { parent, reason, .. }) = self.ended.get(id) {
            let life = Err(reason.clone());
            return Some(FamilyMember { id: id.clone(), parent: parent.clone(), life });
        }
        let sandbox = self.sandbox(id).ok()?;
        let live = LiveSandbox {
            state: if sandbox.transit.is_some() { State::Running } else { sandbox.state },
            template: sandbox.template.clone(),
            worker: sandbox.worker.clone(),
            snapshot: sandbox.snapshot,
            checkpoints: sandbox.checkpoints.iter().map(|checkpoint| checkpoint.snapshot).collect(),
            started_at: sandbox.started_at,
        };
        Some(FamilyMember { id: id.clone(), parent: sandbox.parent.clone(), life: Ok(live) })
    }
}
