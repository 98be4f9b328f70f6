//! Whether a worker that has joined its region could start a sandbox now.
//!
//! A worker that is draining, or short of memory, counts as ready: it is healthy, and control knows
//! why it is idle.

use std::sync::Arc;
use std::time::Duration;

use forkyard_catalog::Assignment;
use forkyard_model::TemplateName;
use forkyard_rpc::Health;
use tokio::sync::watch;
use tokio::time::timeout;

use crate::control::gate::SharedFence;
use crate::pager::Pager;

const ANSWER_WITHIN: Duration = Duration::from_secs(2);

pub fn report(
    health: &Health,
    fence: &SharedFence,
    pager: Pager,
    assignments: watch::Receiver<Arc<Assignment>>,
) {
    let lease = fence.gate();
    lease.set_fenced(true);
    health.set_probe(move || {
        let mut pager = pager.clone();
        let has_lease = lease.is_open();
        let has_base =
            assignments.borrow().templates.iter().any(|it| it.name == TemplateName::base());
        async move {
            let answers = matches!(timeout(ANSWER_WITHIN, pager.ping(())).await, Ok(Ok(_)));
            let reason = match (answers, has_lease, has_base) {
                (false, ..) => "its pager does not answer",
                (_, false, _) => "it has no lease, since no leader has renewed it",
                (.., false) => "the template `base` is not installed yet",
                _ => return Ok(()),
            };
            Err(reason.to_owned())
        }
    });
}
