//! The calls that start runs.

use forkyard_catalog::{Command, DOUBTFUL_STARTS_LEVEL, NewSandbox};
use forkyard_model::{SandboxId, TokenDigest};
use forkyard_rpc::control::*;

use super::sandboxes::check_lifetime;
use crate::context::RequestContext;
use crate::node::Node;

impl Node {
    pub(super) async fn create(
        &self,
        context: &RequestContext,
        request: Create,
    ) -> Answer<Located> {
        let room = request.room_request();
        let Create { new_sandbox, template, spec, size, lifetime, placement, made_by } = request;
        check_lifetime(lifetime)?;
        self.decide_in_turn(context, &room, |plan| {
            plan.create(&new_sandbox, &template, &spec, size, made_by, lifetime, placement)
        })
        .await?;
        let located = self.replica.catalog().located(&new_sandbox.id)?;
        tracing::info!(sandbox = %new_sandbox.id, %template, worker = %located.sandbox.worker, "created");
        Ok(located)
    }

    pub(super) async fn fork(&self, context: &RequestContext, request: Fork) -> Answer<Children> {
        let room = request.room_request()?;
        let Fork { source, snapshot, children, lifetime, placement } = request;
        check_lifetime(lifetime)?;
        self.decide_in_turn(context, &room, |plan| {
            plan.fork(&source, snapshot, &children, lifetime, placement)
        })
        .await?;
        let child = |new_sandbox: &NewSandbox| {
            let catalog = self.replica.catalog();
            let id = &new_sandbox.id;
            let child = catalog.is_created(new_sandbox, None).and_then(|_| catalog.located(id))?;
            drop(catalog);
            tracing::info!(sandbox = %id, ?source, worker = %child.sandbox.worker, "forked");
            Ok(child)
        };
        Ok(children.iter().map(child).collect())
    }

    pub(super) async fn replace(
        &self,
        context: &RequestContext,
        request: Replace,
    ) -> Answer<Located> {
        let Replace { id, epoch, placement } = request;
        self.decide(context, |plan| plan.replace(&id, epoch, placement)).await?;
        let located = self.replica.catalog().located(&id)?;
        tracing::info!(sandbox = %id, worker = %located.sandbox.worker, "placed again");
        Ok(located)
    }

    pub(super) async fn mark_unconfirmed(
        &self,
        context: &RequestContext,
        MarkUnconfirmed { id, epoch }: MarkUnconfirmed,
    ) -> Answer<IsMarked> {
        self.write_mark(context, Command::MarkUnconfirmed { id, epoch }).await
    }

    pub(super) async fn confirm_run(
        &self,
        context: &RequestContext,
        ConfirmRun { id, epoch }: ConfirmRun,
    ) -> Answer<()> {
        self.write_mark(context, Command::ConfirmRun { id, epoch }).await.map(drop)
    }

    /// Commits a change to a run's mark. Answers false if the region's level has no marks.
    async fn write_mark(&self, context: &RequestContext, change: Command) -> Answer<bool> {
        self.leading()?;
        if self.replica.catalog().level() < DOUBTFUL_STARTS_LEVEL {
            return Ok(false);
        }
        self.write(context, change).await.map(|()| true)
    }

    pub(super) async fn resume(
        &self,
        context: &RequestContext,
        request: Resume,
    ) -> Answer<Located> {
        let room = request.room_request();
        let Resume { id, token, request, lifetime, contents, size, placement, max_run } = request;
        check_lifetime(lifetime)?;
        self.renew_token(context, &id, token).await?;
        self.decide_in_turn(context, &room, |plan| {
            let lifetime = plan.catalog.cut_lifetime(&id, lifetime, max_run, plan.now);
            plan.resume(&id, request, contents, size, lifetime, placement)
        })
        .await?;
        let located = self.replica.catalog().located(&id)?;
        if located.sandbox.last_request == request {
            tracing::info!(sandbox = %id, worker = %located.sandbox.worker, "resumed");
        }
        Ok(located)
    }

    pub(super) async fn rollback(
        &self,
        context: &RequestContext,
        request: Rollback,
    ) -> Answer<Located> {
        let Rollback { id, token, request, to, lifetime } = request;
        check_lifetime(lifetime)?;
        self.renew_token(context, &id, token).await?;
        self.decide(context, |plan| plan.rollback(&id, request, to.as_ref(), lifetime)).await?;
        let located = self.replica.catalog().located(&id)?;
        tracing::info!(sandbox = %id, snapshot = %located.sandbox.snapshot, "rolled back");
        Ok(located)
    }

    /// Gives a paused sandbox the caller's token. Otherwise a sandbox that was paused under another
    /// `token_secret`, as in a restored region, would run and let nobody in.
    async fn renew_token(
        &self,
        context: &RequestContext,
        id: &SandboxId,
        token: TokenDigest,
    ) -> Answer<()> {
        let is_stale =
            self.replica.catalog().sandbox(id).is_ok_and(|it| it.is_paused() && it.token != token);
        match is_stale {
            true => self.write(context, Command::SetToken { id: id.clone(), token }).await,
            false => Ok(()),
        }
    }
}
