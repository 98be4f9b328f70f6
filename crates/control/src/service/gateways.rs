//! The calls about sandboxes.

use std::time::{Duration, SystemTime};

use forkyard_catalog::{Catalog, Command, Cursor, Newborn, Rejection};
use forkyard_model::limits::{MAX_LIFETIME, MAX_LIST_PAGE};
use forkyard_model::{InvalidSpec, SandboxId, UnixMillis};
use forkyard_rpc::control::*;

use crate::node::Node;

impl Node {
    pub(super) async fn create(&self, request: Create) -> Answer<Located> {
        let Create { newborn, template, spec, lifetime, placement } = request;
        spec.check().map_err(invalid)?;
        check_lifetime(lifetime)?;
        self.decide(|planner| {
            if planner.catalog.is_born(&newborn.id, newborn.token)? {
                return Ok(None);
            }
            planner.create(newborn.clone(), &template, spec.clone(), lifetime, placement).map(Some)
        })
        .await?;
        let located = located(&self.replica.catalog(), &newborn.id)?;
        tracing::info!(sandbox = %newborn.id, %template, worker = %located.sandbox.worker, "created");
        Ok(located)
    }

    pub(super) async fn fork(&self, request: Fork) -> Answer<Children> {
        let Fork { parent, snapshot, children, lifetime, placement } = request;
        check_lifetime(lifetime)?;
        self.decide(|planner| match children.first() {
            Some(first) if planner.catalog.has_forked(snapshot, &first.id) => Ok(None),
            _ => planner.fork(&parent, snapshot, children.clone(), lifetime, placement).map(Some),
        })
        .await?;
        let child = |Newborn { id, token }: &Newborn| {
            let catalog = self.replica.catalog();
            let child = catalog.is_born(id, *token).and_then(|_| located(&catalog, id))?;
            drop(catalog);
            tracing::info!(sandbox = %id, %parent, worker = %child.sandbox.worker, "forked");
            Ok(child)
        };
        Ok(children.iter().map(child).collect())
    }

    pub(super) async fn replace(&self, request: Replace) -> Answer<Located> {
        let Replace { id, epoch, placement } = request;
        self.decide(|planner| {
            if planner.catalog.sandbox(&id)?.epoch > epoch {
                return Ok(None);
            }
            planner.replace(&id, epoch, placement).map(Some)
        })
        .await?;
        let located = located(&self.replica.catalog(), &id)?;
        tracing::info!(sandbox = %id, worker = %located.sandbox.worker, "placed again");
        Ok(located)
    }

    pub(super) async fn set_timeout(&self, request: SetTimeout) -> Answer<Located> {
        let SetTimeout { id, lifetime, only_later } = request;
        check_lifetime(lifetime)?;
        self.leading()?;
        let deadline = UnixMillis::from(SystemTime::now()) + lifetime;
        self.commit(Command::SetDeadline { id: id.clone(), deadline, only_later }).await?;
        Ok(located(&self.replica.catalog(), &id)?)
    }

    pub(super) async fn end(&self, End { id, epoch, reason }: End) -> Answer<()> {
        self.leading()?;
        self.commit(Command::End { id, epoch, reason: reason.shortened() }).await
    }

    pub(super) async fn get(&self, Get { id }: Get) -> Answer<Located> {
        self.read(|catalog| located(catalog, &id)).await
    }

    pub(super) async fn locate(&self, request: Get) -> Answer<Located> {
        let known = located(&self.replica.catalog(), &request.id);
        match known {
            // An end is final, but a sandbox that this node has not heard of may be new.
            Err(Rejection::UnknownSandbox(_)) => self.get(request).await,
            known => Ok(known?),
        }
    }

    pub(super) async fn list(&self, List { filter, limit }: List) -> Answer<Page> {
        if !(1..=MAX_LIST_PAGE).contains(&limit) {
            let cause = format!("a page has 1 to {MAX_LIST_PAGE} sandboxes, not {limit}");
            return Err(Rejection::Invalid(cause).into());
        }
        self.read(|catalog| {
            let mut found = catalog.list(&filter);
            let page: Vec<_> = found.by_ref().take(limit).collect();
            let last = found.next().and(page.last());
            let sandboxes = page.iter().map(|sandbox| located(catalog, &sandbox.id));
            Ok(Page {
                sandboxes: sandboxes.collect::<Result<_, _>>()?,
                next: last.map(|last| Cursor { started_at: last.started_at, id: last.id.clone() }),
            })
        })
        .await
    }

    pub(super) async fn region(&self, (): ()) -> Answer<Region> {
        let names = |catalog: &Catalog| Ok(catalog.templates().map(|t| t.name.clone()).collect());
        Ok(Region { templates: self.read(names).await?, cluster: self.cluster()? })
    }
}

fn located(catalog: &Catalog, id: &SandboxId) -> Result<Located, Rejection> {
    let sandbox = catalog.sandbox(id)?;
    let worker = catalog.worker(&sandbox.worker);
    let worker = worker.ok_or_else(|| Rejection::WorkerSilent(sandbox.worker.clone()))?;
    let snapshot = catalog.snapshot(sandbox.snapshot);
    let snapshot = snapshot.ok_or(Rejection::OrderClosed(sandbox.snapshot))?;
    Ok(Located {
        sandbox: sandbox.clone(),
        addresses: worker.offer.addresses.clone(),
        worker_silent: worker.silent,
        revision: worker.revision,
        origin: snapshot.origin.clone(),
        durable: snapshot.pending.is_none(),
    })
}

fn check_lifetime(lifetime: Duration) -> Result<(), Rejection> {
    if lifetime.is_zero() || lifetime > MAX_LIFETIME {
        let seconds = lifetime.as_secs().try_into().unwrap_or(i64::MAX);
        return Err(invalid(InvalidSpec::Lifetime(seconds)));
    }
    Ok(())
}

fn invalid(cause: InvalidSpec) -> Rejection {
    Rejection::Invalid(cause.to_string())
}
