//! Decides how long ended sandboxes are remembered.
//!
//! An ended sandbox gains no child without a kept snapshot, so its [`Role`] only ever declines.
//! There are no more sources than living sandboxes and kept snapshots, and the other roles have
//! limits.

use forkyard_model::SandboxId;

use super::Entry;
use crate::state::indexes::Parent;
use crate::{Ended, Key, Role, Row};

const MAX_UNLINKED: usize = 10_000;
const MAX_LINKS: usize = 10_000;

impl Entry<'_> {
    pub(super) fn role_of(&self, id: &SandboxId) -> Role {
        let index = &self.catalog.index;
        let parent = Parent::Sandbox(id.clone());
        if index.living_children.has(&parent) || index.kept_of.has(id) {
            Role::Source
        } else if index.ended_children.has(&parent) {
            Role::Link
        } else {
            Role::Unlinked
        }
    }

    /// Corrects the roles of a sandbox that has lost a child or a snapshot, and of its ancestors.
    pub(super) fn update_roles(&mut self, mut next: Option<SandboxId>) {
        while let Some(ended) = next.and_then(|id| self.catalog.ended.get(&id)) {
            let role = self.role_of(&ended.id);
            if role == ended.role {
                return;
            }
            next = ended.parent.clone();
            self.put(Row::Ended(Ended { role, ..ended.clone() }));
        }
    }

    pub(super) fn forget_oldest(&mut self) {
        while let Some(id) = self.oldest(Role::Unlinked, MAX_UNLINKED).map(|ended| ended.id.clone())
        {
            self.delete(Key::Ended(id));
        }
        // A link's children pass to its parent, so that a family stays in one piece.
        while let Some(Ended { id, parent, .. }) = self.oldest(Role::Link, MAX_LINKS).cloned() {
            let children = self.catalog.index.ended_children.get(&Parent::Sandbox(id.clone()));
            let children = children.filter_map(|child| self.catalog.ended.get(child));
            for child in children.cloned().collect::<Vec<_>>() {
                self.put(Row::Ended(Ended { parent: parent.clone(), ..child }));
            }
            self.delete(Key::Ended(id));
        }
    }

    /// The oldest ended sandbox in a role, if the role has more than `limit`. A sandbox that this
    /// entry ended is never chosen, because the entry's requester has yet to read it.
    fn oldest(&self, role: Role, limit: usize) -> Option<&Ended> {
        let all = self.catalog.index.by_end.set(&role).filter(|all| all.len() > limit)?;
        let (_, id) = all.first().filter(|(revision, _)| *revision < self.revision)?;
        self.catalog.ended.get(id)
    }
}
