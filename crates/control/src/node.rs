//! Reads and writes through Raft, on behalf of requests and of the leader's own loops.
//!
//! Only the `leader` module sets the leadership. While there is one, the catalog has a cluster id
//! and every entry of earlier terms. The node may have been deposed all the same, so each of its
//! answers rests on a commit or a read-index check.

mod leadership;

use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use forkyard_catalog::{Catalog, Command, Planner, RecoveryStep, Rejection};
use forkyard_model::{ClusterId, UnixMillis};
use forkyard_rpc::control::{Answer, POLL_WAIT, Refusal};
use forkyard_store::Store;
use openraft::ReadPolicy;
use openraft::async_runtime::WatchReceiver;
use tokio::sync::watch;
use tokio::time::{Instant, sleep_until, timeout};

use crate::budget::Budget;
use crate::context::RequestContext;
use crate::raft::{Addresses, Raft};
use crate::raft_types::Membership;
use crate::replica::Replica;
use crate::stats;
use crate::store::{Failure, StoreAccess};
pub use leadership::Leadership;

/// How long a commit or a read-index check may take before the caller is sent elsewhere.
const QUORUM_WAIT: Duration = Duration::from_secs(2);

/// How long a restore's commit may take. Its entries are large, and the last applies a whole
/// backup.
const RESTORE_WAIT: Duration = Duration::from_secs(600);

/// How often a request is planned before it fails. Each plan that is overtaken finds one more
/// worker full.
const MAX_PLANS: usize = 8;

pub fn now() -> UnixMillis {
    SystemTime::now().into()
}

pub struct Node {
    pub raft: Raft,
    pub replica: Arc<Replica>,
    pub store: StoreAccess,
    pub budget: Budget,
    pub leadership: watch::Sender<Option<Arc<Leadership>>>,
    pub addresses: Arc<Addresses>,
}

impl Node {
    pub fn new(
        addresses: Arc<Addresses>,
        raft: Raft,
        replica: Arc<Replica>,
        store: StoreAccess,
        budget: Budget,
    ) -> Self {
        Self { raft, replica, store, budget, leadership: watch::Sender::new(None), addresses }
    }

    pub fn leading(&self) -> Answer<Arc<Leadership>> {
        self.leadership.borrow().clone().ok_or_else(|| self.not_leader())
    }

    pub async fn open_store(&self) -> Result<(ClusterId, Store), Failure> {
        self.leading()?;
        let cluster = self.replica.catalog().cluster().ok_or_else(|| self.not_leader())?;
        let store = self.store.open(cluster, || self.replica.catalog().encryption()).await?;
        Ok((cluster, store))
    }

    /// The latest membership in the log, whether or not it is committed.
    pub fn membership(&self) -> Membership {
        self.raft.server_metrics().borrow_watched().membership_config.membership().clone()
    }

    pub fn not_leader(&self) -> Refusal {
        let leader = self.raft.server_metrics().borrow_watched().current_leader;
        let other = leader.filter(|leader| leader != self.raft.node_id());
        Refusal::NotLeader { leader: other.and_then(|id| self.addresses.of(id)) }
    }

    /// Makes Raft's read-index check. Afterwards the catalog has all that was committed before the
    /// call.
    pub async fn confirm(&self) -> Answer<()> {
        match timeout(QUORUM_WAIT, self.raft.ensure_linearizable(ReadPolicy::ReadIndex)).await {
            Ok(Ok(_)) => Ok(()),
            _ => Err(self.not_leader()),
        }
    }

    pub async fn read<T>(&self, read: impl FnOnce(&Catalog) -> Result<T, Rejection>) -> Answer<T> {
        self.leading()?;
        self.confirm().await?;
        Ok(read(&self.replica.catalog())?)
    }

    /// Like `read`, for a query that works in batches. Commits may come between the batches.
    pub async fn scan<T>(&self, batch: impl FnMut(&Catalog) -> ControlFlow<T>) -> Answer<T> {
        self.leading()?;
        self.confirm().await?;
        Ok(self.replica.scan(batch).await)
    }

    /// Proposes a command, with the actor and the trace of `context`, and waits until it is
    /// applied. After `NotLeader`, the command may still be committed.
    pub async fn commit(&self, context: &RequestContext, command: Command) -> Answer<()> {
        let reserve = || self.budget.reserve(&self.replica.catalog(), &command);
        let _reserved = match reserve() {
            Ok(reserved) => reserved,
            // Room may have been freed by an entry that this node has yet to apply.
            Err(_) => {
                self.confirm().await?;
                reserve()?
            }
        };
        let is_restore = matches!(
            command,
            Command::Restore { .. }
                | Command::Recovery {
                    step: RecoveryStep::Stage(_) | RecoveryStep::Restore { .. },
                    ..
                }
        );
        let wait = if is_restore { RESTORE_WAIT } else { QUORUM_WAIT };
        let name = command.name();
        let proposal = context.proposal(command, now());
        let began = Instant::now();
        let Ok(Ok(written)) = timeout(wait, self.raft.client_write(proposal)).await else {
            stats::failed_to_commit();
            return Err(self.not_leader());
        };
        stats::committed(name, began.elapsed());
        Ok(written.data?)
    }

    /// Commits a command that needs no plan.
    pub async fn write(&self, context: &RequestContext, command: Command) -> Answer<()> {
        self.leading()?;
        self.commit(context, command).await
    }

    /// Waits until `read` finds something, and tries it again whenever a snapshot or a move
    /// changes. Returns `None` after `POLL_WAIT`.
    pub async fn wait_for<T>(
        &self,
        read: impl Fn(&Catalog) -> Result<Option<T>, Rejection>,
    ) -> Answer<Option<T>> {
        let mut leadership = self.leadership.subscribe();
        let mut snapshots = self.replica.watch_snapshots();
        self.leading()?;
        let give_up = Instant::now() + POLL_WAIT;
        while matches!(read(&self.replica.catalog()), Ok(None)) {
            tokio::select! {
                _ = snapshots.changed() => {}
                _ = leadership.changed() => return Err(self.not_leader()),
                () = sleep_until(give_up) => break,
            }
        }
        self.read(read).await
    }

    /// Commits the command that `plan` gives, or nothing if it finds the work done already.
    ///
    /// The first plan is made on the catalog as it is, since applying checks it again. So the
    /// common case costs one commit, and only an answer without one needs a read-index check.
    pub async fn decide(
        &self,
        context: &RequestContext,
        plan: impl Fn(Planner) -> Result<Option<Command>, Rejection>,
    ) -> Answer<()> {
        let mut plans = 0;
        loop {
            plans += 1;
            let planned = self.leading()?.plan(&self.replica.catalog(), &plan);
            match planned {
                Ok(Some(command)) => match self.commit(context, command).await {
                    Err(Refusal::Rejected(Rejection::Overtaken(_))) if plans < MAX_PLANS => {}
                    outcome => return outcome,
                },
                _ if plans == 1 => self.confirm().await?,
                Ok(None) => return Ok(()),
                Err(rejection) => return Err(rejection.into()),
            }
        }
    }
}
