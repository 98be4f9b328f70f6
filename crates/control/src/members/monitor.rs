//! Asks the other control nodes each second whether this node is still in its region, and how far
//! the leader has come.

use std::time::Duration;

use super::OperatorService;
use crate::Error;

const CHECK_EVERY: Duration = Duration::from_secs(1);

impl OperatorService {
    /// Returns once this node finds that it has been removed. Raft tells a removed node nothing,
    /// and the node would go on locating sandboxes in a catalog that no longer changes.
    pub async fn until_removed(&self) -> Error {
        loop {
            tokio::time::sleep(CHECK_EVERY).await;
            if self.node.leading().is_err() {
                let reports: Vec<_> = self.member_reports().await.into_values().flatten().collect();
                if reports.iter().any(|report| report.removed.contains(&self.id())) {
                    return Error::Removed(self.id());
                }
                self.record_leader_progress(reports.iter().find(|report| report.leads));
                continue;
            }
            self.record_leader_progress(Some(&self.brief_report()));
            if self.membership().get_joint_config().len() > 1
                && let Ok(_changing) = self.changing.try_lock()
            {
                _ = self.finish_joint_change().await;
            }
        }
    }
}
