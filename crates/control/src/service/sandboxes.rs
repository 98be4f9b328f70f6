//! The calls that read, adjust and end sandboxes.

use std::ops::ControlFlow::{Break, Continue};
use std::time::Duration;

use forkyard_catalog::{Catalog, Command, Cursor, Rejection};
use forkyard_model::InvalidSpec;
use forkyard_model::limits::{FOREVER, MAX_LIFETIME, MAX_LIST_PAGE};
use forkyard_rpc::control::*;

use crate::context::RequestContext;
use crate::node::{Node, now};

impl Node {
    pub(super) async fn set_timeout(
        &self,
        context: &RequestContext,
        request: SetTimeout,
    ) -> Answer<Located> {
        let SetTimeout { id, lifetime, only_later, max_run } = request;
        // A lifetime of zero is allowed here, and makes the sandbox time out at once.
        check_lifetime(lifetime.max(Duration::from_secs(1)))?;
        let now = now();
        let deadline = now + self.replica.catalog().cut_lifetime(&id, lifetime, max_run, now);
        self.write(context, Command::SetDeadline { id: id.clone(), deadline, only_later }).await?;
        Ok(self.replica.catalog().located(&id)?)
    }

    pub(super) async fn set_policy(
        &self,
        context: &RequestContext,
        request: SetPolicy,
    ) -> Answer<Located> {
        let SetPolicy { id, settings } = request;
        self.write(context, Command::SetPolicy { id: id.clone(), settings }).await?;
        Ok(self.replica.catalog().located(&id)?)
    }

    pub(super) async fn set_network(
        &self,
        context: &RequestContext,
        request: SetNetwork,
    ) -> Answer<Located> {
        let SetNetwork { id, request, network } = request;
        self.write(context, Command::SetNetwork { id: id.clone(), request, network }).await?;
        Ok(self.replica.catalog().located(&id)?)
    }

    pub(super) async fn end(
        &self,
        context: &RequestContext,
        End { id, epoch, reason }: End,
    ) -> Answer<()> {
        self.write(context, Command::End { id, epoch, reason: reason.shortened(), now: now() })
            .await
    }

    pub(super) async fn get(&self, _: &RequestContext, Get { id }: Get) -> Answer<Located> {
        self.read(|catalog| catalog.located(&id)).await
    }

    pub(super) async fn settled(
        &self,
        _: &RequestContext,
        Get { id }: Get,
    ) -> Answer<Option<Located>> {
        self.wait_for(|catalog| {
            let is_settled = catalog.sandbox(&id)?.is_settled();
            is_settled.then(|| catalog.located(&id)).transpose()
        })
        .await
    }

    pub(super) async fn locate(&self, context: &RequestContext, request: Get) -> Answer<Located> {
        let known = self.replica.catalog().located(&request.id);
        match known {
            // An end is final, but a sandbox that this node has not heard of may be new.
            Err(Rejection::UnknownSandbox(_)) => self.get(context, request).await,
            known => Ok(known?),
        }
    }

    pub(super) async fn list(
        &self,
        _: &RequestContext,
        List { mut filter, limit }: List,
    ) -> Answer<Page> {
        check_page(limit)?;
        // One more than a page shows whether another page follows.
        let mut found = Vec::new();
        self.scan(|catalog| {
            let batch = catalog.list(&filter, limit + 1 - found.len());
            found.extend(batch.rows.iter().map(|sandbox| catalog.located(&sandbox.id)));
            filter.after = batch.resume_after;
            if filter.after.is_some() { Continue(()) } else { Break(()) }
        })
        .await?;
        let has_more = found.len() > limit;
        let sandboxes: Vec<_> = found.into_iter().take(limit).collect::<Result<_, _>>()?;
        let last = sandboxes.last().filter(|_| has_more).map(|last| &last.sandbox);
        let next = last.map(|last| Cursor { started_at: last.started_at, id: last.id.clone() });
        Ok(Page { sandboxes, next })
    }

    /// Answers from this node's own catalog, and so needs no quorum.
    pub(super) async fn node_addresses(&self, _: &RequestContext, (): ()) -> Answer<NodeAddresses> {
        let catalog = self.replica.catalog();
        let workers = catalog.workers().map(|worker| &worker.offer.addresses);
        let workers = workers.flat_map(|at| [&at.rpc, &at.proxy]);
        Ok(workers.chain(catalog.controls().values().flatten()).cloned().collect())
    }

    pub(super) async fn region(&self, _: &RequestContext, (): ()) -> Answer<Region> {
        let names = |catalog: &Catalog| Ok(catalog.templates().map(|t| t.name.clone()).collect());
        Ok(Region { templates: self.read(names).await?, cluster: self.cluster()? })
    }
}

pub(super) fn check_lifetime(lifetime: Duration) -> Result<(), Rejection> {
    if lifetime.is_zero() || (lifetime > MAX_LIFETIME && lifetime != FOREVER) {
        let seconds = lifetime.as_secs().try_into().unwrap_or(i64::MAX);
        return Err(InvalidSpec::Lifetime(seconds).into());
    }
    Ok(())
}

pub(super) fn check_page(limit: usize) -> Result<(), Rejection> {
    match limit {
        1..=MAX_LIST_PAGE => Ok(()),
        _ => {
            Err(Rejection::Invalid(format!("a page has 1 to {MAX_LIST_PAGE} entries, not {limit}")))
        }
    }
}
