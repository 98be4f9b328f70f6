//! What a client can do with sandboxes, in no protocol's terms.

mod start;

use std::sync::Arc;
use std::time::{Duration, Instant};

use forkyard_catalog::{EndReason, Filter, Newborn, Rejection};
use forkyard_model::limits::MAX_FORK_WIDTH;
use forkyard_model::{
    InvalidSpec, Placement, SandboxId, Shape, SnapshotId, Spec, TemplateName, TokenDigest,
};
use forkyard_rpc::control::{Create, End, Fork, Get, List, Located, Page, SetTimeout};
use forkyard_rpc::{ControlError, Leader};
use futures::future::join_all;

use crate::keys::TokenKey;
use crate::measure;
use crate::routes::Routes;
pub use start::Started;
use start::Supervisor;

#[derive(Debug, thiserror::Error)]
pub enum OperationError {
    #[error(transparent)]
    Invalid(#[from] InvalidSpec),
    #[error(
        "{field} is {asked}, but a sandbox has the size of its template, here {fixed}; leave \
         {field} out"
    )]
    OtherSize { field: &'static str, asked: u32, fixed: u32 },
    /// Nothing has changed.
    #[error(transparent)]
    Control(#[from] ControlError),
    #[error("{0}; the request may still take effect")]
    Undecided(ControlError),
    #[error("sandbox {id} did not start: {reason}")]
    NotStarted { id: SandboxId, reason: String },
    #[error("the gateway dropped the request ({0}); list the sandboxes to see what it made")]
    Interrupted(#[from] tokio::task::JoinError),
}

pub type Outcome<T> = Result<T, OperationError>;

/// The size that a client insists on, if any.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Default)]
pub struct Size {
    pub vcpus: Option<u32>,
    pub memory_mib: Option<u32>,
}

impl Size {
    pub fn check(self, shape: Shape) -> Outcome<()> {
        let check = |field, asked: Option<u32>, fixed| match asked {
            Some(asked) if asked != fixed => Err(OperationError::OtherSize { field, asked, fixed }),
            _ => Ok(()),
        };
        check("cpuCount", self.vcpus, shape.vcpus)?;
        check("memoryMB", self.memory_mib, shape.memory_mib)
    }
}

pub struct NewSandbox {
    pub template: TemplateName,
    pub spec: Spec,
    pub size: Size,
    pub lifetime: Duration,
    pub placement: Placement,
}

pub struct Operations {
    control: Leader,
    tokens: TokenKey,
    routes: Arc<Routes>,
    supervisor: Supervisor,
}

impl Operations {
    pub fn new(control: Leader, tokens: TokenKey, routes: Arc<Routes>) -> Self {
        let supervisor = Supervisor::new(control.clone(), routes.clone());
        Self { control, tokens, routes, supervisor }
    }

    /// Answers when the sandbox is ready. The work goes on if the caller stops waiting.
    pub async fn create(self: Arc<Self>, new: NewSandbox) -> Outcome<Started> {
        let asked = Instant::now();
        let NewSandbox { template, spec, size, lifetime, placement } = new;
        spec.check()?;
        let work = async move {
            let newborn = self.newborn();
            let ids = vec![newborn.id.clone()];
            let create = Create { newborn, template, spec: Arc::new(spec), lifetime, placement };
            let located = self.control.create(create).await.map_err(|e| self.unborn(ids, e))?;
            // Placement chooses among a template's builds, so the shape is known only now.
            if let Err(error) = size.check(located.sandbox.shape) {
                self.supervisor.discard(&located.sandbox.id, &error.to_string()).await;
                return Err(error);
            }
            let started = self.supervisor.see_started(located, placement).await?;
            measure::created(asked.elapsed());
            Ok(started)
        };
        tokio::spawn(work).await?
    }

    /// Answers when every child is ready or has failed. The work goes on if the caller stops waiting.
    pub async fn fork(
        self: Arc<Self>,
        parent: SandboxId,
        count: usize,
        lifetime: Duration,
        placement: Placement,
    ) -> Outcome<Vec<Outcome<Started>>> {
        let asked = Instant::now();
        if !(1..=MAX_FORK_WIDTH).contains(&count) {
            return Err(ControlError::Rejected(Rejection::ForkWidth(count)).into());
        }
        let work = async move {
            let children: Vec<_> = (0..count).map(|_| self.newborn()).collect();
            let ids = children.iter().map(|child| child.id.clone()).collect();
            let snapshot = SnapshotId(rand::random());
            let fork = Fork { parent, snapshot, children, lifetime, placement };
            let children = self.control.fork(fork).await.map_err(|e| self.unborn(ids, e))?;
            let children = children.into_iter().map(|child| self.child(child, placement, asked));
            Ok(join_all(children).await)
        };
        tokio::spawn(work).await?
    }

    async fn child(
        &self,
        child: Result<Located, Rejection>,
        placement: Placement,
        asked: Instant,
    ) -> Outcome<Started> {
        let located = child.map_err(|rejection| match rejection {
            Rejection::Ended { id, reason } => start::not_started(id, reason),
            rejection => ControlError::Rejected(rejection).into(),
        })?;
        let started = self.supervisor.see_started(located, placement).await?;
        let at_home = started.located.sandbox.worker == started.located.origin;
        let landed = if at_home { Placement::SameHost } else { Placement::OtherHost };
        measure::forked(landed, asked.elapsed());
        Ok(started)
    }

    pub async fn get(&self, id: SandboxId) -> Outcome<Located> {
        Ok(self.control.get(Get { id }).await?)
    }

    pub async fn list(&self, filter: Filter, limit: usize) -> Outcome<Page> {
        Ok(self.control.list(List { filter, limit }).await?)
    }

    pub async fn kill(&self, id: SandboxId) -> Outcome<()> {
        let reason = EndReason::Killed { request: rand::random() };
        match self.control.end(End { id: id.clone(), epoch: None, reason: reason.clone() }).await {
            Ok(()) => {
                tracing::info!(sandbox = %id, "killed");
                self.routes.ended(&id, reason);
                Ok(())
            }
            Err(error) => {
                if let ControlError::Rejected(Rejection::Ended { reason, .. }) = &error {
                    self.routes.ended(&id, reason.clone());
                }
                Err(failed_write(error))
            }
        }
    }

    /// Ends the sandbox `lifetime` from now; with `only_later`, never sooner than it would have.
    pub async fn set_timeout(
        &self,
        id: SandboxId,
        lifetime: Duration,
        only_later: bool,
    ) -> Outcome<Located> {
        let request = SetTimeout { id, lifetime, only_later };
        self.control.set_timeout(request).await.map_err(failed_write)
    }

    /// Succeeds if a control node leads a quorum.
    pub async fn ping(&self) -> Outcome<()> {
        Ok(self.control.region(()).await.map(drop)?)
    }

    pub fn token_of(&self, id: &SandboxId) -> String {
        self.tokens.token_of(id)
    }

    fn newborn(&self) -> Newborn {
        let id = SandboxId::from_entropy(rand::random());
        Newborn { token: TokenDigest::of(self.token_of(&id).as_bytes()), id }
    }

    /// A commit that was not confirmed may yet apply, and make sandboxes that nobody knows of.
    fn unborn(&self, ids: Vec<SandboxId>, error: ControlError) -> OperationError {
        match error {
            ControlError::Rejected(Rejection::Ended { id, reason }) if ids.contains(&id) => {
                start::not_started(id, reason)
            }
            ControlError::Unavailable { .. } => {
                self.supervisor.discard_later(ids, "its request got no answer from control");
                OperationError::Undecided(error)
            }
            error => error.into(),
        }
    }
}

fn failed_write(error: ControlError) -> OperationError {
    match error {
        ControlError::Unavailable { .. } => OperationError::Undecided(error),
        error => error.into(),
    }
}
