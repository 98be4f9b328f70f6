//! Makes sandboxes: one from a template or a kept snapshot, or many by a fork.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use forkyard_catalog::{NewSandbox, Rejection, Source};
use forkyard_gateway_core::{Discard, Visibility, why_ended};
use forkyard_model::limits::{MAX_FORK_BYTES, MAX_FORK_WIDTH};
use forkyard_model::{
    InvalidSpec, Placement, Policy, SandboxId, Sealed, Setting, Size, SnapshotId, SnapshotName,
    Spec, VolumeName, check_env,
};
use forkyard_rpc::control::{Create, Fork, Located};
use forkyard_rpc::trace::carried;
use futures::stream::{BoxStream, FuturesUnordered, StreamExt};

use super::room::Ordered;
use super::{NewNetwork, OperationError, Operations, Outcome, Started, failed_write};
use crate::stats;

#[derive(Clone)]
pub struct CreateOptions {
    /// The name of a template, or the name or id of a kept snapshot.
    pub template: SnapshotName,
    pub metadata: BTreeMap<String, String>,
    pub env: BTreeMap<String, String>,
    pub policy: Policy,
    pub network: NewNetwork,
    /// Each volume's name, and its path.
    pub mounts: Vec<(VolumeName, String)>,
    pub size: Size,
    pub lifetime: Duration,
    pub placement: Placement,
    pub idempotency: Option<Idempotency>,
}

/// Two creates with the same API key and the same idempotency key are one create.
#[derive(Clone)]
pub struct Idempotency {
    pub api_key: Vec<u8>,
    pub key: Vec<u8>,
}

pub struct NewFork {
    pub source: Source,
    pub children: Vec<NewChild>,
    /// The settings that override the source's policy in every child.
    pub settings: Vec<Setting>,
    /// The network policy that replaces the source's in every child.
    pub network: Option<NewNetwork>,
    pub lifetime: Duration,
    pub placement: Placement,
}

/// The metadata and variables that override the source's in one child.
#[derive(Clone, Default)]
pub struct NewChild {
    pub metadata: BTreeMap<String, String>,
    pub env: BTreeMap<String, String>,
}

impl NewChild {
    /// `count` children that differ in nothing.
    pub fn identical(count: usize) -> Outcome<Vec<Self>> {
        check_width(count)?;
        Ok(vec![Self::default(); count])
    }
}

/// Each child's place in the request and its outcome, in the order that they become ready.
pub type Forked = BoxStream<'static, (usize, Outcome<Started>)>;

impl Operations {
    /// Answers when the sandbox is ready. A repeat by idempotency key may find it paused.
    pub async fn create(self: &Arc<Self>, new: CreateOptions) -> Outcome<Started> {
        let asked = Instant::now();
        self.check_lifetime(new.lifetime)?;
        let made_by = new.idempotency.as_ref().map(|_| self.tokens.digest_of(&new.arguments()));
        let CreateOptions { template, metadata, policy, size, lifetime, placement, .. } = new;
        let env = self.seal_env(&new.env)?;
        let network = self.seal_network(new.network)?;
        let spec = Spec { metadata, env, policy, network, mounts: self.mounts(new.mounts).await? };
        self.check_spec(&spec)?;
        let id = match new.idempotency {
            Some(Idempotency { api_key, key }) => self.tokens.id_for(&api_key, &key),
            None => SandboxId::from_entropy(rand::random()),
        };
        let new_sandbox = self.new_sandbox(id);
        let spec = Arc::new(spec);
        let create = Create { new_sandbox, template, spec, size, lifetime, placement, made_by };
        self.detached(|this| async move {
            if made_by.is_some() {
                return this.create_once(create, asked).await;
            }
            let ids = vec![create.new_sandbox.id.clone()];
            let order =
                || async { this.control.create(create.clone()).await.map_err(failed_write) };
            let ordered = this.when_room(create.room_request(), asked, order).await;
            let located = this.keep_or_discard(ids, ordered)?;
            let started = this.own_start(located, placement, Visibility::OwnerOnly).await?;
            stats::started(stats::Kind::Create, &started.located, started.timings, asked.elapsed());
            Ok(started)
        })
        .await
    }

    /// Creates a sandbox under an idempotency key. The client can find the sandbox by asking again, so
    /// a lost answer from control discards nothing.
    async fn create_once(&self, create: Create, asked: Instant) -> Outcome<Started> {
        let id = create.new_sandbox.id.clone();
        let placement = create.placement;
        let guard = self.locks.lock(&id).await;
        let is_repeat = match self.get(id).await {
            Ok(_) => true,
            Err(error) => match error.rejection().cloned() {
                Some(Rejection::UnknownSandbox(_)) => false,
                Some(Rejection::Ended { id, reason }) => {
                    return Err(OperationError::KeySpent { id, reason });
                }
                _ => return Err(error),
            },
        };
        let order = || async { Ok(self.control.create(create.clone()).await?) };
        let located = self.when_room(create.room_request(), asked, order).await?.answer;
        if is_repeat {
            drop(guard);
            return self.join_start(located).await;
        }
        let started = self.own_start(located, placement, Visibility::AnyClient).await?;
        stats::started(stats::Kind::Create, &started.located, started.timings, asked.elapsed());
        Ok(started)
    }

    /// Answers once the children are committed, all or none.
    pub async fn fork(self: &Arc<Self>, new: NewFork) -> Outcome<Forked> {
        let asked = Instant::now();
        let NewFork { source, children, settings, network, lifetime, placement } = new;
        check_width(children.len())?;
        self.check_lifetime(lifetime)?;
        let network = network.map(|new| self.seal_network(new)).transpose()?;
        // Control would refuse so large a policy too, but only after it was sent once for each child.
        let bytes = network.as_ref().map_or(0, |network| network.bytes()) * children.len();
        if bytes > MAX_FORK_BYTES {
            let field = "the network policy, counted for each child,";
            return Err(InvalidSpec::TooLarge { field, bytes, limit: MAX_FORK_BYTES }.into());
        }
        let new_sandbox = |NewChild { metadata, env }| {
            let env = self.seal_env(&env)?;
            let policy = Policy::default().with(&settings);
            let spec = Spec { metadata, env, policy, ..Spec::default() };
            self.check_spec(&spec)?;
            let Spec { metadata, env, .. } = spec;
            let settings = settings.clone();
            let id = SandboxId::from_entropy(rand::random());
            Ok(NewSandbox {
                metadata,
                env,
                settings,
                network: network.clone(),
                ..self.new_sandbox(id)
            })
        };
        let children = children.into_iter().map(new_sandbox).collect::<Outcome<Vec<_>>>()?;
        let ids = children.iter().map(|child| child.id.clone()).collect();
        let snapshot = SnapshotId(rand::random());
        let fork = Fork { source, snapshot, children, lifetime, placement };
        self.detached(|this| async move {
            let order = || this.when_settled(|| this.control.fork(fork.clone()));
            let ordered = this.when_room(fork.room_request()?, asked, order).await;
            let children = this.keep_or_discard(ids, ordered)?;
            let outcomes = children.into_iter().enumerate().map(|(index, child)| {
                let start =
                    tokio::spawn(carried(this.clone().start_child(child, placement, asked)));
                async move { (index, start.await.unwrap_or_else(|error| Err(error.into()))) }
            });
            Ok(outcomes.collect::<FuturesUnordered<_>>().boxed())
        })
        .await
    }

    async fn start_child(
        self: Arc<Self>,
        child: Result<Located, Rejection>,
        placement: Placement,
        asked: Instant,
    ) -> Outcome<Started> {
        let located = child.map_err(|rejection| match rejection {
            Rejection::Ended { id, reason } => {
                OperationError::NotStarted { id, reason: why_ended(reason) }
            }
            rejection => rejection.into(),
        })?;
        let started = self.own_start(located, placement, Visibility::OwnerOnly).await?;
        stats::started(stats::Kind::Fork, &started.located, started.timings, asked.elapsed());
        Ok(started)
    }

    fn new_sandbox(&self, id: SandboxId) -> NewSandbox {
        let token = self.token_digest_of(&id);
        NewSandbox::new(id, self.team.clone(), token)
    }

    fn seal_env(&self, env: &BTreeMap<String, String>) -> Outcome<BTreeMap<String, Sealed>> {
        check_env(env)?;
        Ok(self.sealing.keys.seal_env(&self.team, env)?)
    }

    /// Returns control's answer to the request that was to make `ids`, if a client will be told of
    /// those sandboxes.
    fn keep_or_discard<T>(&self, ids: Vec<SandboxId>, ordered: Outcome<Ordered<T>>) -> Outcome<T> {
        match (ordered, ids.first().cloned()) {
            (Ok(Ordered { is_unwanted: true, .. }), Some(id)) => {
                let reason = "its client hung up while it waited for room".to_owned();
                self.discard_later(Discard::new(ids, reason.clone()));
                Err(OperationError::NotStarted { id, reason })
            }
            (Ok(ordered), _) => Ok(ordered.answer),
            (Err(error), _) => Err(self.discard_if_undecided(ids, error)),
        }
    }

    /// Handles the failure of the commit that was to make `ids`. A commit that was not confirmed may
    /// yet apply, and make sandboxes that no client knows of, so those are discarded.
    fn discard_if_undecided(&self, ids: Vec<SandboxId>, error: OperationError) -> OperationError {
        match error.rejection() {
            Some(Rejection::Ended { id, reason }) if ids.contains(id) => {
                return OperationError::NotStarted {
                    id: id.clone(),
                    reason: why_ended(reason.clone()),
                };
            }
            None if matches!(error, OperationError::Undecided(_)) => {
                let reason = "its request got no answer from control".to_owned();
                self.discard_later(Discard::new(ids, reason));
            }
            _ => {}
        }
        error
    }
}

impl CreateOptions {
    /// The bytes that tell a repeat of this request from another use of its idempotency key. They are
    /// taken before sealing, which never gives the same bytes twice.
    fn arguments(&self) -> Vec<u8> {
        let Self {
            template,
            metadata,
            env,
            policy,
            network,
            mounts,
            size,
            lifetime,
            placement,
            idempotency: _,
        } = self;
        let spec = (metadata, env, policy, &network.reach, &network.rules, mounts);
        serde_json::json!([template, spec, size, lifetime.as_secs(), placement]).to_string().into()
    }
}

fn check_width(count: usize) -> Outcome<()> {
    match count {
        1..=MAX_FORK_WIDTH => Ok(()),
        _ => Err(Rejection::ForkWidth(count).into()),
    }
}
