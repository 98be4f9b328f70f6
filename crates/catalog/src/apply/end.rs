//! Ends sandboxes.

use forkyard_model::{Epoch, SandboxId, TeamName, UnixMillis};

use super::Entry;
use crate::{DOUBTFUL_STARTS_LEVEL, EndReason, Ended, Key, Rejection, Role, Row};

impl Entry<'_> {
    pub(super) fn end_on_request(
        &mut self,
        id: &SandboxId,
        epoch: Option<Epoch>,
        reason: EndReason,
        now: UnixMillis,
    ) -> Result<(), Rejection> {
        // A repeat is recognised by the reason as it was stored.
        let reason = reason.shortened();
        let sandbox = match self.catalog.sandbox(id) {
            Err(Rejection::Ended { reason: earlier, .. }) if earlier == reason => return Ok(()),
            Err(Rejection::UnknownSandbox(_))
                if epoch.is_none()
                    && matches!(reason, EndReason::NotStarted(_))
                    && self.catalog.level() >= DOUBTFUL_STARTS_LEVEL =>
            {
                self.end_before_creation(id, reason);
                return Ok(());
            }
            found => found?,
        };
        let stale = Err(Rejection::StaleEpoch(id.clone()));
        match reason {
            _ if epoch.is_some_and(|epoch| epoch != sandbox.epoch) => return stale,
            // An epoch names a run to revert. Without an epoch, the sandbox was never given to a
            // client, and the last arm ends it in any state.
            EndReason::NotStarted(_) if epoch.is_some() && sandbox.is_paused() => {}
            EndReason::NotStarted(why) if epoch.is_some() => {
                self.revert_start(sandbox.clone(), why, now)
            }
            // What became of its last run no longer matters to a paused sandbox.
            _ if epoch.is_some() && sandbox.is_paused() => return stale,
            reason @ EndReason::Failed(_) => self.handle_lost_run(sandbox.clone(), reason, now),
            reason => self.end(id, reason),
        }
        Ok(())
    }

    /// Records the end of a sandbox whose create or fork may still be on its way, so that the late
    /// commit makes nothing. No client was given the id, so the row's team does not matter.
    fn end_before_creation(&mut self, id: &SandboxId, reason: EndReason) {
        self.put(Row::Ended(Ended {
            id: id.clone(),
            team: TeamName::default(),
            reason,
            revision: self.revision,
            parent: None,
            role: Role::Unlinked,
        }));
    }

    pub(super) fn end_family(&mut self, root: &SandboxId, request: u64) -> Result<(), Rejection> {
        if self.catalog.index.killed_by.has(&request) {
            return Ok(());
        }
        if !self.catalog.is_known_sandbox(root) {
            return Err(Rejection::UnknownSandbox(root.clone()));
        }
        let family = self.catalog.descendants(vec![root], usize::MAX);
        // Children end before their parents, so that each row is written once.
        for id in family.into_iter().rev().cloned().collect::<Vec<_>>() {
            self.end(&id, EndReason::Killed { request });
        }
        Ok(())
    }

    pub(super) fn end(&mut self, id: &SandboxId, reason: EndReason) {
        let Ok(sandbox) = self.catalog.sandbox(id).cloned() else { return };
        if !sandbox.is_paused() {
            self.reassign(&sandbox.worker);
        }
        self.record_end(&sandbox, &reason);
        self.delete(Key::Sandbox(id.clone()));
        let revision = self.revision;
        let parent = sandbox.parent.clone();
        let role = self.role_of(id);
        let team = sandbox.team.clone();
        self.put(Row::Ended(Ended { id: id.clone(), team, reason, revision, parent, role }));
        self.update_roles(sandbox.parent.clone());
        sandbox.used_snapshots().for_each(|snapshot| self.release(snapshot));
    }
}
