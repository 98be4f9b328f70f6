//! Builds a node's report on itself, the members and the workers.

use std::time::Duration;

use forkyard_catalog::{FORMAT_LEVEL, Leases, Planner, Worker};
use forkyard_rpc::control::{Answer, POLL_WAIT, WorkerStatus};
use forkyard_rpc::operator::{Digest, Member, Members, Report};
use openraft::LogIdOptionExt;
use openraft::async_runtime::WatchReceiver;
use tokio::task::spawn_blocking;
use tokio::time::{Instant, sleep_until};

use super::OperatorService;
use crate::node::now;
use crate::storage;

impl OperatorService {
    fn current_members(&self) -> Members {
        let membership = self.membership();
        let member = |(&id, _): (&u64, _)| Member {
            id,
            address: self.node.addresses.of(id),
            votes: membership.voter_ids().any(|voter| voter == id),
        };
        membership.nodes().map(member).collect()
    }

    pub(super) fn brief_report(&self) -> Report {
        let raft = self.node.raft.metrics().borrow_watched().clone();
        let members = self.current_members();
        let leads = self.node.leading().is_ok();
        let catalog = self.node.replica.catalog();
        let removed = catalog.controls().iter().filter(|(_, address)| address.is_none());
        Report {
            id: raft.id,
            cluster: catalog.cluster(),
            term: raft.current_term,
            leads: leads && raft.state.is_leader(),
            filling: self.filling.is_under_way(),
            members,
            removed: removed.map(|(id, _)| *id).collect(),
            last_index: raft.last_log_index,
            applied_index: raft.last_applied.index(),
            level: catalog.level(),
            supported_level: FORMAT_LEVEL,
            store: self.store.clone(),
            metrics: self.metrics,
            digest: None,
            workers: Vec::new(),
            gateways: Vec::new(),
        }
    }

    pub(super) fn workers(&self) -> Vec<WorkerStatus> {
        let catalog = &*self.node.replica.catalog();
        let leases = &Leases::default();
        let planner =
            Planner { catalog, leases, term_age: Duration::ZERO, now: now(), promises: None };
        let status = |worker: &Worker| WorkerStatus {
            offer: (*worker.offer).clone(),
            silent: worker.silent,
            draining: worker.draining.is_some(),
            refusing: None,
            lease_age: None,
            sandboxes: planner.runs_on(&worker.offer.name).count(),
            holds: catalog.holds_of(&worker.offer.name),
            reserved: catalog.reserved_on(&worker.offer.name),
            memory: None,
        };
        catalog.workers().map(status).collect()
    }

    /// Computes the catalog's digest. Commits wait while the rows are copied, but not while they
    /// are hashed.
    pub(super) async fn take_digest(&self) -> Option<Digest> {
        let mut last = self.digest.lock().await;
        let known = last.map(|digest| digest.index);
        let copied = self.node.raft.with_state_machine(move |machine| {
            let index = machine.applied_index().filter(|index| Some(*index) != known);
            Box::pin(std::future::ready(index.map(|index| (index, machine.rows()))))
        });
        if let Some((index, rows)) = copied.await.ok()? {
            let bytes = spawn_blocking(move || storage::digest(&rows)).await.ok()?.ok()?;
            *last = Some(Digest { index, bytes });
        }
        *last
    }

    pub(super) async fn wait_for_other_members(&self, known: Members) -> Answer<Option<Members>> {
        let mut leadership = self.node.leadership.subscribe();
        let mut raft = self.node.raft.server_metrics();
        self.node.leading()?;
        let give_up = Instant::now() + POLL_WAIT;
        loop {
            let members = self.current_members();
            if members != known {
                return Ok(Some(members));
            }
            tokio::select! {
                Ok(()) = raft.changed() => {}
                _ = leadership.changed() => return Err(self.node.not_leader()),
                () = sleep_until(give_up) => return Ok(None),
            }
        }
    }
}
