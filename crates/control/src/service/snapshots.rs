//! The calls that order captures, wait for them, and manage the snapshots that are kept.

use std::ops::ControlFlow::{Break, Continue};

use forkyard_catalog::{Checkpoint, CheckpointChange, Command};
use forkyard_model::limits::MAX_LABEL_CHARS;
use forkyard_rpc::control::*;

use super::sandboxes::check_page;
use crate::context::RequestContext;
use crate::node::{Node, now};

impl Node {
    pub(super) async fn pause(
        &self,
        context: &RequestContext,
        Pause { id, snapshot, contents }: Pause,
    ) -> Answer<()> {
        self.write(context, Command::Pause { id, snapshot, contents, now: now() }).await
    }

    pub(super) async fn keep(&self, context: &RequestContext, request: Keep) -> Answer<()> {
        let Keep { id, snapshot, contents, name, ttl } = request;
        let now = now();
        self.write(
            context,
            Command::Keep { id, snapshot, contents, name, now, expires_at: now + ttl },
        )
        .await
    }

    pub(super) async fn take_checkpoint(
        &self,
        context: &RequestContext,
        request: TakeCheckpoint,
    ) -> Answer<Located> {
        let TakeCheckpoint { id, snapshot, label, sealed_label, provisional } = request;
        let label = label.chars().take(MAX_LABEL_CHARS).collect();
        let checkpoint = Checkpoint { snapshot, at: now(), label, sealed_label };
        let command = match provisional && self.replica.catalog().level() >= 2 {
            true => {
                let change = CheckpointChange::Propose(checkpoint);
                Command::Checkpoint { id: id.clone(), change }
            }
            false => Command::TakeCheckpoint { id: id.clone(), checkpoint },
        };
        self.write(context, command).await?;
        Ok(self.replica.catalog().located(&id)?)
    }

    pub(super) async fn resolve_checkpoint(
        &self,
        context: &RequestContext,
        request: ResolveCheckpoint,
    ) -> Answer<()> {
        let ResolveCheckpoint { id, snapshot, may_have_run } = request;
        if self.replica.catalog().level() < 2 {
            return Ok(());
        }
        let change = match may_have_run {
            true => CheckpointChange::Confirm(snapshot),
            false => CheckpointChange::Withdraw(snapshot),
        };
        self.write(context, Command::Checkpoint { id, change }).await
    }

    pub(super) async fn await_snapshot(
        &self,
        _: &RequestContext,
        request: AwaitSnapshot,
    ) -> Answer<Option<SizedSnapshot>> {
        let AwaitSnapshot { source, snapshot } = request;
        self.wait_for(|catalog| {
            Ok(catalog.outcome_of(&source, snapshot)?.map(|s| catalog.with_size(s)))
        })
        .await
    }

    pub(super) async fn list_snapshots(
        &self,
        _: &RequestContext,
        request: ListSnapshots,
    ) -> Answer<SnapshotPage> {
        let ListSnapshots { mut filter, limit } = request;
        check_page(limit)?;
        // One more than a page shows whether another page follows.
        let mut snapshots = Vec::new();
        self.scan(|catalog| {
            let batch = catalog.list_snapshots(&filter, limit + 1 - snapshots.len());
            snapshots.extend(batch.rows.iter().map(|snapshot| catalog.with_size(snapshot)));
            filter.after = batch.resume_after;
            if filter.after.is_some() { Continue(()) } else { Break(()) }
        })
        .await?;
        let has_more = snapshots.len() > limit;
        snapshots.truncate(limit);
        let last = snapshots.last().filter(|_| has_more).map(|last| &last.snapshot);
        let next = last.and_then(|last| Some((last.kept.as_ref()?.created_at, last.id)));
        Ok(SnapshotPage { snapshots, next })
    }

    pub(super) async fn delete_snapshot(
        &self,
        context: &RequestContext,
        request: DeleteSnapshot,
    ) -> Answer<()> {
        self.write(context, Command::DeleteSnapshot { team: request.team, name: request.name })
            .await
    }
}
