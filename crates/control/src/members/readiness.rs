//! Whether this node has a leader, and keeps up with it.
//!
//! Raft goes on naming a leader that a node is cut off from, so this rests on the roll call.

use std::time::Duration;

use forkyard_rpc::operator::Report;
use tokio::time::Instant;

use super::OperatorService;
use crate::stats;

/// It outlasts an election, and a roll call that waits for an absent node.
const SEEN_WITHIN: Duration = Duration::from_secs(6);

/// The last word of a node that led a quorum, which may be this one.
#[derive(Clone, Copy)]
pub struct LeaderProgress {
    at: Instant,
    applied: u64,
    /// What this node lacked of the sighting before. Under load it always lacks some of the latest.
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
