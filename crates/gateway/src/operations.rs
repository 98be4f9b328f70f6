//! What a client can do, in no protocol's terms.
//!
//! An operation of several steps goes on if its caller stops waiting, unless it is waiting for room.
//! One that meets a pause in progress waits for the outcome. Each tells the location cache what it
//! has changed.

mod captures;
mod create;
mod error;
mod families;
mod idle;
mod locks;
mod network;
mod restarts;
mod room;
mod secrets;
mod start;
mod stories;
mod templates;
mod volumes;

use std::sync::Arc;
use std::time::Duration;

use forkyard_catalog::{EndReason, Filter, Rejection, State};
use forkyard_model::limits::DEFAULT_LIFETIME;
use forkyard_model::{Actor, Policy, SandboxId, Scope, Setting, Spec, TeamName, TokenDigest};
use forkyard_rpc::control::{
    End, Events, Get, List, ListEvents, Located, Page, SetPolicy, SetTimeout, TeamStatus,
};
use forkyard_rpc::{ControlError, Leader, trace};
use forkyard_store::{Location, Store};
use tokio::sync::OnceCell;
use tokio_util::sync::CancellationToken;

use crate::caller::Caller;
use crate::locations::{LocationCache, SandboxLocation};
use crate::sealing::Sealing;
use crate::tokens::{TokenKey, TokenOwner};
use crate::workers::Workers;
pub use captures::{NewSnapshot, ProvisionalCheckpoint};
pub use create::{CreateOptions, Forked, Idempotency, NewChild, NewFork};
use error::failed_write;
pub use error::{OperationError, Outcome};

pub use families::Lineage;
use idle::UseCounts;
use locks::SandboxLocks;
pub use network::NewNetwork;
pub use secrets::NewSecret;
pub use start::Started;
pub use stories::TeamScope;

/// How long a request waits for a snapshot to reach the store.
const UPLOAD_WITHIN: Duration = forkyard_store::LONGEST_UPLOAD;
/// How long a read waits for a pause.
const SETTLE_WITHIN: Duration = Duration::from_secs(5);

/// A handle on the operations. The gateway's own handle reaches any sandbox, and serves requests that
/// have shown that sandbox's token. A handle from `acting_for` reaches one team's things alone.
#[derive(Clone)]
pub struct Operations {
    control: Leader,
    team: TeamName,
    token_owner: TokenOwner,
    may_name_secrets: bool,
    pub sealing: Arc<Sealing>,
    tokens: TokenKey,
    locations: Arc<LocationCache>,
    max_lifetime: Option<Duration>,
    wait_for_room: Duration,
    /// Cancelled when the caller of the detached work that has this handle stops waiting.
    hung_up: CancellationToken,
    workers: Workers,
    locks: Arc<SandboxLocks>,
    uses: Arc<UseCounts>,
    /// The store, which is opened at first use because its prefix is the region's id.
    store: Option<Arc<(Location, OnceCell<Store>)>>,
}

impl Operations {
    pub fn new(
        control: Leader,
        sealing: Arc<Sealing>,
        tokens: TokenKey,
        locations: Arc<LocationCache>,
        max_lifetime: Option<Duration>,
        wait_for_room: Duration,
        store: Option<Location>,
    ) -> Self {
        let workers = Workers(control.clone());
        let store = store.map(|location| Arc::new((location, OnceCell::new())));
        Self {
            control,
            team: TeamName::default(),
            token_owner: TokenOwner::Unnamed,
            may_name_secrets: false,
            sealing,
            tokens,
            locations,
            max_lifetime,
            wait_for_room,
            hung_up: CancellationToken::new(),
            workers,
            locks: Arc::default(),
            uses: Arc::default(),
            store,
        }
    }

    pub fn acting_for(&self, caller: &Caller) -> Arc<Self> {
        let Caller { team, key, token_owner, .. } = caller;
        let may_name_secrets = caller.may(Scope::Secrets);
        let control = self.control.acting_for(Some(Actor { key: *key, team: Some(team.clone()) }));
        Arc::new(Self {
            control,
            team: team.clone(),
            token_owner: *token_owner,
            may_name_secrets,
            ..self.clone()
        })
    }

    /// A handle for a request that has shown one of that team's signed tokens, and so names no key.
    pub fn for_team(&self, team: TeamName) -> Arc<Self> {
        Arc::new(Self { team, ..self.clone() })
    }

    pub async fn get(&self, id: SandboxId) -> Outcome<Located> {
        Ok(self.control.get(Get { id }).await?)
    }

    /// As `get`, but a pause in progress has a moment to finish first.
    pub async fn get_settled(&self, id: SandboxId) -> Outcome<Located> {
        let located = self.get(id.clone()).await?;
        if !matches!(located.sandbox.state, State::Pausing { .. }) {
            return Ok(located);
        }
        match tokio::time::timeout(SETTLE_WITHIN, self.control.settled(Get { id })).await {
            Ok(settled) => Ok(settled?.unwrap_or(located)),
            Err(_) => Ok(located),
        }
    }

    /// Waits for a sandbox that is being moved to have its new run, or to be left paused.
    pub async fn await_move(&self, id: SandboxId) -> Outcome<Located> {
        let began = tokio::time::Instant::now();
        while began.elapsed() < UPLOAD_WITHIN {
            if let Some(located) = self.control.settled(Get { id: id.clone() }).await? {
                return self.join_start(located).await.map(|started| started.located);
            }
        }
        Err(OperationError::SlowUpload(id))
    }

    pub async fn list(&self, filter: Filter, limit: usize) -> Outcome<Page> {
        self.list_any(Filter { team: Some(self.team.clone()), ..filter }, limit).await
    }

    /// Lists any team's sandboxes. Control takes a filter with no team only from the gateway's own handle.
    pub async fn list_any(&self, filter: Filter, limit: usize) -> Outcome<Page> {
        Ok(self.control.list(List { filter, limit }).await?)
    }

    /// Ends a sandbox in any state.
    pub async fn kill(self: &Arc<Self>, id: SandboxId) -> Outcome<()> {
        self.detached(|this| async move {
            let reason = EndReason::Killed { request: rand::random() };
            let end = End { id: id.clone(), epoch: None, reason: reason.clone() };
            match this.control.end(end).await {
                Ok(()) => {
                    tracing::info!(sandbox = %id, "killed");
                    this.locations.ended(&id, reason);
                    Ok(())
                }
                Err(error) => {
                    if let ControlError::Rejected(Rejection::Ended { reason, .. }) = &error {
                        this.locations.ended(&id, reason.clone());
                    }
                    Err(failed_write(error))
                }
            }
        })
        .await
    }

    /// Moves the deadline to `lifetime` from now, sooner or later than it was.
    pub async fn set_timeout(
        self: &Arc<Self>,
        id: SandboxId,
        lifetime: Duration,
    ) -> Outcome<Located> {
        self.check_lifetime(lifetime)?;
        self.detached(|this| async move {
            let request = this.timeout_request(id, lifetime, false);
            this.when_settled(|| this.control.set_timeout(request.clone())).await
        })
        .await
    }

    pub async fn set_policy(
        self: &Arc<Self>,
        id: SandboxId,
        settings: Vec<Setting>,
    ) -> Outcome<Located> {
        self.check_spec(&Spec { policy: Policy::default().with(&settings), ..Spec::default() })?;
        self.detached(|this| async move {
            let request = SetPolicy { id, settings };
            let located = this.when_settled(|| this.control.set_policy(request.clone())).await?;
            this.locations.learn(&located);
            Ok(located)
        })
        .await
    }

    pub async fn team(&self) -> Outcome<TeamStatus> {
        Ok(self.control.team(self.team.clone()).await?)
    }

    pub async fn events(&self, page: ListEvents) -> Outcome<Events> {
        Ok(self.control.events(ListEvents { team: Some(self.team.clone()), ..page }).await?)
    }

    /// Whether a location that was found without asking control is this team's.
    pub fn owns(&self, location: &SandboxLocation) -> bool {
        location.team == self.team
    }

    /// Succeeds if a control node leads a quorum.
    pub async fn ping(&self) -> Outcome<()> {
        Ok(self.control.region(()).await.map(drop)?)
    }

    pub fn tokens(&self) -> &TokenKey {
        &self.tokens
    }

    /// The token that opens the sandbox's commands and files, for as long as the caller's key works.
    pub fn token_of(&self, id: &SandboxId) -> String {
        self.tokens.access(id).token(self.token_owner)
    }

    fn token_digest_of(&self, id: &SandboxId) -> TokenDigest {
        TokenDigest::of(self.tokens.access(id).token(TokenOwner::Unnamed).as_bytes())
    }

    /// The token that opens the sandbox's private previews, and nothing else.
    pub fn traffic_token_of(&self, id: &SandboxId) -> String {
        self.tokens.traffic(id).token(self.token_owner)
    }

    /// The lifetime of a sandbox whose request names none.
    pub fn default_lifetime(&self) -> Duration {
        self.max_lifetime.map_or(DEFAULT_LIFETIME, |max| max.min(DEFAULT_LIFETIME))
    }

    fn timeout_request(&self, id: SandboxId, lifetime: Duration, only_later: bool) -> SetTimeout {
        SetTimeout { id, lifetime, only_later, max_run: self.max_lifetime }
    }

    fn check_lifetime(&self, lifetime: Duration) -> Outcome<()> {
        match self.max_lifetime {
            Some(max) if lifetime > max => Err(OperationError::OverMaxLifetime(max)),
            _ => Ok(()),
        }
    }

    fn check_spec(&self, spec: &Spec) -> Outcome<()> {
        spec.check()?;
        self.check_lifetime(spec.policy.idle.unwrap_or_default())
    }

    /// Does `work` to its end, even if this future is dropped. Only a wait for room ends early.
    pub async fn detached<T, F>(self: &Arc<Self>, work: impl FnOnce(Arc<Self>) -> F) -> Outcome<T>
    where
        T: Send + 'static,
        F: Future<Output = Outcome<T>> + Send + 'static,
    {
        let hung_up = self.hung_up.child_token();
        let waiting = hung_up.clone().drop_guard();
        let this = Arc::new(Self { hung_up, ..Self::clone(self) });
        let outcome = tokio::spawn(trace::carried(work(this))).await;
        waiting.disarm();
        outcome?
    }

    /// Makes a write, and repeats it after each pause that was in its way.
    async fn when_settled<T, F>(&self, write: impl Fn() -> F) -> Outcome<T>
    where
        F: Future<Output = Result<T, ControlError>>,
    {
        let began = tokio::time::Instant::now();
        loop {
            match write().await {
                Err(ControlError::Rejected(Rejection::Pausing(id)))
                    if began.elapsed() < UPLOAD_WITHIN =>
                {
                    self.control.settled(Get { id }).await?;
                }
                answer => return answer.map_err(failed_write),
            }
        }
    }
}
