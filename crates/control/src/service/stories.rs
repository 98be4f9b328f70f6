//! The calls about what has happened to sandboxes, and what they have used.

use std::collections::BTreeSet;

use forkyard_catalog::{Catalog, Rejection, StoredBytes};
use forkyard_model::limits::MAX_LIST_PAGE;
use forkyard_model::story::Owner;
use forkyard_rpc::control::*;
use tokio::time::{Instant, timeout_at};

use crate::context::RequestContext;
use crate::node::{Node, now};

impl Node {
    pub(super) async fn recent_story(
        &self,
        _: &RequestContext,
        GetRecentStory { team, id }: GetRecentStory,
    ) -> Answer<RecentStory> {
        let read = |catalog: &Catalog| {
            let asker = owner(catalog, team.as_ref())?;
            let is_theirs = |team| catalog.check_owner(team, &id).is_ok();
            let is_unknown = matches!(catalog.sandbox(&id), Err(Rejection::UnknownSandbox(_)));
            let is_known = team.as_ref().map_or(!is_unknown, is_theirs);
            let living = catalog.sandbox(&id).ok().filter(|_| is_known);
            let mut lines = self.replica.stories.recent_story(&id, now());
            lines.retain(|line| asker.is_none() || line.owner == asker);

            let running = living.filter(|it| !it.is_paused()).map(|it| &it.worker);
            let names: BTreeSet<_> = lines.iter().map(|line| &line.worker).chain(running).collect();
            let workers = names.into_iter().filter_map(|name| catalog.worker(name));
            let workers = workers.filter(|worker| !worker.silent).map(|worker| &worker.offer);
            Ok(RecentStory {
                workers: workers.map(|it| (it.name.clone(), it.addresses.clone())).collect(),
                spent: living.map(|sandbox| sandbox.reserved_time(now())),
                stored_bytes: 0,
                asker,
                is_known,
                lines,
            })
        };
        let mut story = self.read(read).await?;
        if story.is_known {
            let mut stored = StoredBytes::of(id);
            story.stored_bytes = self.replica.scan(|catalog| stored.step(catalog)).await;
        }
        Ok(story)
    }

    pub(super) async fn follow(
        &self,
        _: &RequestContext,
        Follow { team, after }: Follow,
    ) -> Answer<Option<StoryUpdate>> {
        let asker = self.read(|catalog| owner(catalog, team.as_ref())).await?;
        let mut recent = self.replica.stories.watch();
        let mut leadership = self.leadership.subscribe();
        let Some(mut after) = after else {
            return Ok(Some(StoryUpdate { reached: recent.borrow().last(), ..Default::default() }));
        };
        let deadline = Instant::now() + POLL_WAIT;
        loop {
            let found = recent.borrow_and_update().after(after, asker.as_ref(), MAX_LIST_PAGE);
            if found.has_gap || !found.lines.is_empty() || Instant::now() >= deadline {
                return Ok(Some(found));
            }
            after = found.reached;
            tokio::select! {
                _ = timeout_at(deadline, recent.changed()) => {}
                _ = leadership.changed() => return Err(self.not_leader()),
            }
        }
    }

    pub(super) async fn usage(
        &self,
        _: &RequestContext,
        GetUsage { team }: GetUsage,
    ) -> Answer<UsageByTeam> {
        self.read(|catalog| {
            let names = catalog.teams().map(|it| it.name);
            let names = names.filter(|name| team.as_ref().is_none_or(|team| team == name));
            let of = |name| (catalog.reserved_time(&name, now()), catalog.usage(&name), name);
            Ok(names.map(of).map(|(spent, used, name)| (name, spent, used.stored_bytes)).collect())
        })
        .await
    }
}

fn owner(catalog: &Catalog, team: Option<&TeamName>) -> Result<Option<Owner>, Rejection> {
    team.map(|team| catalog.owner(team)).transpose()
}
