//! Decides whether this node is ready: it has a leader, and keeps up with it.
//!
//! Raft goes on naming a leader that a node is cut off from, so readiness rests on the members'
//! reports instead.

use std::time::Duration;

use forkyard_rpc::operator::Report;
use tokio::time::Instant;

use super::OperatorService;
use crate::stats;

/// How recent the leader's last report must be. This outlasts an election, and a round of reports
/// that waits for an absent node.
const SEEN_WITHIN: Duration = Duration::from_secs(6);

/// What the last node that led a quorum reported. That node may be this one.
#[derive(Clone, Copy)]
pub struct LeaderProgress {
    at: Instant,
    applied: u64,
    /// How many entries this node lacked of the report before. The latest report is no measure,
    /// since under load a follower always lacks some of that.
    lag: u64,
}

impl OperatorService {
    pub(super) fn record_leader_progress(&self, leader: Option<&Report>) {
        let own = self.brief_report().applied_index.unwrap_or(0);
        let mut leader_progress = self.leader_progress.lock();
        if let Some(leader) = leader {
            let applied = leader.applied_index.unwrap_or(0);
            let lag = leader_progress.map_or(applied, |before| before.applied).saturating_sub(own);
            *leader_progress = Some(LeaderProgress { at: Instant::now(), applied, lag });
            stats::set_lag(lag);
        }
    }

    pub(super) fn readiness(&self) -> Result<(), String> {
        if self.node.leading().is_ok() {
            return Ok(());
        }
        if self.filling.is_under_way() {
            return Err("it began with an empty folder, and no leader has filled it yet".into());
        }
        match self
            .leader_progress
            .lock()
            .filter(|leader_progress| leader_progress.at.elapsed() < SEEN_WITHIN)
        {
            None => Err("it reaches no node that leads a quorum".into()),
            Some(LeaderProgress { lag: 0, .. }) => Ok(()),
            Some(LeaderProgress { lag, .. }) => {
                Err(format!("it is {lag} entries behind the leader"))
            }
        }
    }
}
