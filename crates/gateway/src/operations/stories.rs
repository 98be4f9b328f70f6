//! Puts a sandbox's story together, and reports usage and memory.
//!
//! A line is on its writer before it is in the store, so the writers are asked first and no line is
//! missed between them.

use std::time::{Duration, SystemTime};

use forkyard_catalog::Rejection;
use forkyard_model::limits::MAX_STORY_LINES;
use forkyard_model::story::{Line, ReservedTime, collate};
use forkyard_model::{SandboxId, TeamName, UnixMillis};
use forkyard_rpc::control::{
    Follow, Get, GetRecentStory, GetUsage, RecentStory, StoryUpdate, UsageByTeam,
};
use forkyard_rpc::worker::{MeasuredMemory, RunMemory};
use forkyard_rpc::{Leader, chain};
use futures::future::join_all;
use tokio::sync::Semaphore;
use tokio::time::timeout;

use super::{OperationError, Operations, Outcome};

/// A story is most wanted when a worker is in trouble, so it does not wait long for one.
const WORKER_WITHIN: Duration = Duration::from_secs(2);

/// Bounds the stories that are read from the store at once, since each may be megabytes.
static READS: Semaphore = Semaphore::const_new(16);

/// Whose sandboxes a request may learn of.
#[derive(Clone, Copy)]
pub enum TeamScope {
    OwnTeam,
    /// For a route that needs the scope `operator`.
    Region,
}

pub struct Story {
    pub lines: Vec<Line>,
    /// At least this many earlier lines did not fit.
    pub omitted: usize,
    /// The workers, or the store, that may have more lines, and did not answer.
    pub unreachable: Vec<String>,
}

impl Operations {
    pub async fn story(
        &self,
        scope: TeamScope,
        id: SandboxId,
        before: UnixMillis,
    ) -> Outcome<Story> {
        let recent_story = self.recent_story(scope, &id).await?;
        self.assemble_story(recent_story, id, before).await
    }

    /// Returns the time that a sandbox has reserved, and the bytes that it has stored.
    pub async fn sandbox_usage(
        &self,
        scope: TeamScope,
        id: SandboxId,
    ) -> Outcome<(ReservedTime, u64)> {
        let recent_story = self.recent_story(scope, &id).await?;
        let stored_bytes = recent_story.stored_bytes;
        if let Some(spent) =
            recent_story.spent.or(recent_story.lines.iter().find_map(|line| line.spent))
        {
            return Ok((spent, stored_bytes));
        }
        let stored = self.stored_lines(&id, UnixMillis::NEVER).await?;
        let owned = stored
            .iter()
            .filter(|it| recent_story.asker.is_none() || it.owner == recent_story.asker);
        let spent = owned.rev().find_map(|line| line.spent);
        Ok((spent.ok_or(Rejection::UnknownSandbox(id))?, stored_bytes))
    }

    /// Returns `None` if the sandbox's worker does not answer, or has no measurement of it.
    pub async fn sandbox_memory(&self, scope: TeamScope, id: SandboxId) -> Outcome<MeasuredMemory> {
        let (control, _) = self.client_for(scope);
        let located = control.get(Get { id }).await?;
        if located.sandbox.is_at_rest() {
            return Ok(Some(RunMemory::default()));
        }
        let answer = timeout(WORKER_WITHIN, self.workers.run_memory(&located)).await;
        Ok(answer.ok().and_then(Result::ok).flatten())
    }

    pub async fn team_usage(&self, scope: TeamScope) -> Outcome<UsageByTeam> {
        let (control, team) = self.client_for(scope);
        Ok(control.usage(GetUsage { team }).await?)
    }

    /// Long-polls for the lifecycle lines after number `after`. With `None`, only finds the latest number.
    pub async fn story_updates(
        &self,
        scope: TeamScope,
        after: Option<u64>,
    ) -> Outcome<StoryUpdate> {
        let (control, team) = self.client_for(scope);
        Ok(control.follow(Follow { team, after }).await?.unwrap_or_default())
    }

    async fn recent_story(&self, scope: TeamScope, id: &SandboxId) -> Outcome<RecentStory> {
        let (control, team) = self.client_for(scope);
        Ok(control.recent_story(GetRecentStory { team, id: id.clone() }).await?)
    }

    async fn assemble_story(
        &self,
        recent_story: RecentStory,
        id: SandboxId,
        before: UnixMillis,
    ) -> Outcome<Story> {
        let RecentStory { asker, is_known, mut lines, workers, .. } = recent_story;
        let asked = workers.iter().map(|(name, addresses)| {
            timeout(WORKER_WITHIN, self.workers.unstored(name, addresses, id.clone()))
        });
        let mut unreachable = Vec::new();
        for ((name, _), answer) in workers.iter().zip(join_all(asked).await) {
            match answer {
                Ok(Ok(unstored)) => lines.extend(unstored),
                _ => unreachable.push(format!("worker {name}")),
            }
        }
        let is_owned = |line: &Line| asker.is_none() || line.owner == asker;
        let mut may_read = is_known || lines.iter().any(is_owned);
        match self.stored_lines(&id, before).await {
            Ok(stored) => lines.extend(stored),
            Err(error) if may_read => {
                tracing::warn!(sandbox = %id, error = chain(&error), "cannot read its story");
                unreachable.push("the store".to_owned());
            }
            Err(error) => return Err(error),
        }
        may_read |= lines.iter().any(is_owned);
        // Only control's lines name the owner. This page may have none, but the last page has the end.
        if !may_read && before != UnixMillis::NEVER {
            may_read = self.stored_lines(&id, UnixMillis::NEVER).await?.iter().any(is_owned);
        }
        if !may_read {
            return Err(Rejection::UnknownSandbox(id).into());
        }
        lines.retain(|line| line.at < before);
        collate(&mut lines);
        // The next page is of earlier times, so this one has all of its first millisecond or none.
        let cut = lines.len().checked_sub(MAX_STORY_LINES + 1).map(|last| lines[last].at);
        let omitted = lines.partition_point(|line| Some(line.at) <= cut);
        Ok(Story { lines: lines.split_off(omitted), omitted, unreachable })
    }

    async fn stored_lines(&self, id: &SandboxId, before: UnixMillis) -> Outcome<Vec<Line>> {
        if self.store.is_none() {
            return Ok(Vec::new());
        }
        let store = self.access().await?.store;
        let _permit = READS.acquire().await;
        let stored = store.story(id, SystemTime::now().into(), before, MAX_STORY_LINES).await;
        stored.map_err(OperationError::Store)
    }

    pub fn confined_to(&self, scope: TeamScope) -> Option<TeamName> {
        matches!(scope, TeamScope::OwnTeam).then(|| self.team.clone())
    }

    fn client_for(&self, scope: TeamScope) -> (Leader, Option<TeamName>) {
        match self.confined_to(scope) {
            None => (self.control.acting_for(None), None),
            team => (self.control.clone(), team),
        }
    }
}
