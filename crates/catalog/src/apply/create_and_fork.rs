//! Makes the new sandboxes of a create or a fork.

use std::collections::BTreeSet;
use std::sync::Arc;

use forkyard_model::story::{Kind, ReservedTime};
use forkyard_model::{Contents, Epoch, Size, SnapshotId, SnapshotName, Spec, UnixMillis};

use super::Entry;
use crate::checks::source::ResolvedSource;
use crate::{Child, Rejection, Sandbox, Saves, Source, State};

/// What the sandboxes of one request have in common.
pub(super) struct StartOptions {
    pub made_by: Option<u64>,
    pub now: UnixMillis,
    pub deadline: UnixMillis,
}

impl Entry<'_> {
    pub(super) fn create(
        &mut self,
        child: Child,
        template: &SnapshotName,
        spec: &Arc<Spec>,
        size: Size,
        options: StartOptions,
    ) -> Result<(), Rejection> {
        if self.catalog.is_created(&child.new_sandbox, options.made_by)? {
            return Ok(());
        }
        let resolved =
            self.catalog.resolve_create_source(&child.new_sandbox.team, template, spec, size)?;
        let team = resolved.team.clone();
        let variant = resolved.variant;
        let now = options.now;
        self.new_sandboxes(&resolved, &[child], options)?
            .into_iter()
            .for_each(|sandbox| self.store(sandbox));
        variant.into_iter().for_each(|id| self.note_variant_use(&team, id, now));
        Ok(())
    }

    pub(super) fn fork(
        &mut self,
        source: &Source,
        snapshot: SnapshotId,
        children: &[Child],
        options: StartOptions,
    ) -> Result<(), Rejection> {
        let first = &children.first().ok_or(Rejection::ForkWidth(0))?.new_sandbox;
        if self.catalog.has_forked(first) {
            return Ok(());
        }
        let mut seen = BTreeSet::new();
        let mut ids = children.iter().map(|child| &child.new_sandbox.id);
        if let Some(id) = ids.find(|id| self.catalog.is_known_sandbox(id) || !seen.insert(*id)) {
            return Err(Rejection::IdTaken(id.to_string()));
        }
        let resolved = self.catalog.resolve_fork_source(&first.team, source)?;
        let mut sandboxes = self.new_sandboxes(&resolved, children, options)?;
        if let Some(parent) = resolved.running {
            let publish = children.iter().any(|child| child.worker != parent.worker);
            let id = parent.id.clone();
            let parent = self.order_capture(&id, snapshot, Contents::Everything, publish, None)?;
            self.add_story_line(&parent, Kind::Branched, Child::list(children));
            for sandbox in &mut sandboxes {
                sandbox.snapshot = snapshot;
                sandbox.saves.last = None;
                if publish {
                    self.add_hold(snapshot, &sandbox.worker);
                }
            }
        }
        sandboxes.into_iter().for_each(|sandbox| self.store(sandbox));
        Ok(())
    }

    fn new_sandboxes(
        &self,
        resolved: &ResolvedSource,
        children: &[Child],
        StartOptions { made_by, now, deadline }: StartOptions,
    ) -> Result<Vec<Sandbox>, Rejection> {
        let specs =
            resolved.specs(self.catalog, children.iter().map(|child| &child.new_sandbox))?;
        let builds = self.find_room(&resolved.builds, children.iter().map(|c| &c.worker), None)?;
        let sandboxes =
            children.iter().zip(specs).zip(builds).map(|((child, spec), build)| Sandbox {
                id: child.new_sandbox.id.clone(),
                team: resolved.team.clone(),
                template: resolved.template.clone(),
                parent: resolved.parent.cloned(),
                state: State::Running,
                snapshot: build.id,
                shape: build.shape,
                saves: Saves::begin(spec.policy.autosave, build, now, now),
                spec,
                egress_revision: self.revision,
                token: child.new_sandbox.token,
                worker: child.worker.clone(),
                epoch: Epoch::FIRST,
                started_at: now,
                running_since: now,
                deadline,
                checkpoints: Vec::new(),
                last_failure: None,
                made_by,
                last_request: 0,
                recent: Vec::new(),
                run_origin: None,
                transit: None,
                last_move: None,
                started_under: None,
                spent: ReservedTime::default(),
                ordered_by: None,
            });
        Ok(sandboxes.collect())
    }
}
