//! Keeps a node that began with no log from undoing what it has forgotten.
//!
//! Such a node is *filling*. Its folder may have been emptied, which loses its votes, and entries
//! that were committed because it had them. So until it is full:
//!
//! - It neither votes nor stands, or it could elect a node that lacks those entries.
//! - It follows only a leader that the other voters have not replaced, or it could give a quorum to
//!   one that it had helped to depose.
//!
//! The node is full once it has all that such a leader had committed, or once it has founded a
//! region. `raft.redb` records that it is filling, so a restart begins the wait again.

use std::collections::BTreeSet;
use std::io;
use std::sync::atomic::{AtomicBool, Ordering};

use forkyard_rpc::operator::{Detail, Report, ask};
use futures::future::join_all;
use parking_lot::Mutex;

use super::{ASK_WITHIN, Addresses, LogId, Raft, Vote, failed};
use crate::Error;
use crate::storage::Log;

pub struct Filling {
    raft: Raft,
    log: Log,
    state: Mutex<State>,
    /// The vote of the last leader that was found not to have been replaced.
    trusted: tokio::sync::Mutex<Option<Vote>>,
    has_heard_of_a_region: AtomicBool,
}

#[derive(Clone, Copy)]
enum State {
    Unheard,
    UpTo(u64),
    Full,
}

impl Filling {
    /// `raft` must have been started with its elections off.
    pub(super) fn new(raft: Raft, log: Log, is_under_way: bool) -> Self {
        raft.runtime_config().elect(!is_under_way);
        let state = Mutex::new(if is_under_way { State::Unheard } else { State::Full });
        Self { raft, log, state, trusted: Default::default(), has_heard_of_a_region: false.into() }
    }

    pub fn is_under_way(&self) -> bool {
        !matches!(*self.state.lock(), State::Full)
    }

    /// Whether a node of a region that has been founded has taken this one for a member.
    pub fn has_heard_of_a_region(&self) -> bool {
        self.has_heard_of_a_region.load(Ordering::Relaxed)
    }

    pub(super) fn hear_of_a_region(&self) {
        self.has_heard_of_a_region.store(true, Ordering::Relaxed);
    }

    /// Proposes the first members. Call it only on finding that none of them has a region's log,
    /// since this node then has nothing to forget.
    pub async fn found(&self, members: BTreeSet<u64>) -> Result<(), Error> {
        // In the other order, a crash could leave a region whose only node waits to be filled.
        self.log.set_filling(false).await.map_err(failed)?;
        match self.raft.initialize(members).await {
            Ok(()) => self.finish(),
            // Another founder leads already, and fills this one.
            Err(error) if error.api_error().is_some() => {}
            Err(error) => return Err(failed(error)),
        }
        Ok(())
    }

    /// Checks that this node may take entries from the leader that has `vote` and is at `address`.
    pub(super) async fn check_leader(
        &self,
        vote: Vote,
        address: Option<&str>,
        addresses: &Addresses,
    ) -> Result<(), String> {
        if !self.is_under_way() {
            return Ok(());
        }
        let mut trusted = self.trusted.lock().await;
        if trusted.is_some_and(|trusted| vote >= trusted) {
            return Ok(());
        }
        let report_of = async |id, told: Option<String>| {
            let channel = addresses.dial(&addresses.of(id).or(told)?)?;
            ask(channel, Detail::Brief, ASK_WITHIN).await.ok().filter(|report| report.id == id)
        };
        let own = *self.raft.node_id();
        let leader = vote.leader_id.node_id;
        // Neither a snapshot nor a message of the first release gives the leader's address. A
        // leader with no known address cannot be asked, and so is not trusted beyond this message.
        if address.is_some() || addresses.of(leader).is_some() {
            let report = report_of(leader, address.map(str::to_owned)).await;
            let report = report.ok_or("this node cannot reach the leader")?;
            let voters: Vec<_> = report.members.iter().filter(|member| member.votes).collect();
            if voters.iter().any(|voter| voter.id == own) {
                let others = voters.iter().filter(|voter| ![own, leader].contains(&voter.id));
                let others = join_all(others.map(|it| report_of(it.id, it.address.clone()))).await;
                let reports = others.iter().flatten().chain([&report]);
                if reports.filter(|it| follows(it, vote)).count() < voters_to_ask(voters.len()) {
                    return Err("this node's folder was empty, and too few of the other voters \
                                answer to show that its leader has not been replaced"
                        .into());
                }
            }
            *trusted = Some(vote);
        }
        Ok(())
    }

    /// Records an append from the leader that has `vote`, and ends the filling if the node has
    /// caught up. This node's log is synced up to the index `matched`.
    pub(super) async fn appended(
        &self,
        vote: Vote,
        matched: Option<u64>,
        committed: Option<LogId>,
    ) -> io::Result<()> {
        // Until a leader has committed an entry of its own, it may not know of all that is committed.
        let committed = committed.filter(|entry| entry.leader_id == vote.leader_id);
        let has_caught_up = {
            let mut state = self.state.lock();
            if let (State::Unheard, Some(committed)) = (*state, committed) {
                *state = State::UpTo(committed.index);
            }
            matches!(*state, State::UpTo(goal) if matched >= Some(goal))
        };
        if has_caught_up {
            self.log.set_filling(false).await?;
            self.finish();
            tracing::info!("caught up with the region");
        }
        Ok(())
    }

    fn finish(&self) {
        *self.state.lock() = State::Full;
        self.raft.runtime_config().elect(true);
    }
}

/// Whether the report is from a voter that has forgotten nothing and knows of no later leader.
fn follows(report: &Report, leader: Vote) -> bool {
    let is_rival = report.leads && report.id != leader.leader_id.node_id;
    !report.filling && !is_rival && report.term <= leader.leader_id.term
}

/// How many of the other voters must be asked, so that every quorum has one of them.
fn voters_to_ask(voters: usize) -> usize {
    voters.div_ceil(2)
}
