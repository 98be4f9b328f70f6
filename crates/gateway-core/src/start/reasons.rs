//! The texts that tell a client why its sandbox did not start.

use forkyard_catalog::{EndReason, Located, State};

use super::START_WITHIN;

/// The reason to give for a sandbox that ended before its run was ready.
pub fn why_ended(reason: EndReason) -> String {
    match reason {
        EndReason::Failed(reason) | EndReason::NotStarted(reason) => reason,
        EndReason::TimedOut => "its timeout passed first; give it a longer one".to_owned(),
        reason => reason.to_string(),
    }
}

pub(super) fn superseded(Located { sandbox, .. }: &Located) -> String {
    match (&sandbox.last_failure, sandbox.state) {
        (Some((snapshot, reason)), State::Paused { .. }) if *snapshot == sandbox.snapshot => {
            reason.clone()
        }
        _ => "it was paused or given a newer run first; connect to it again".to_owned(),
    }
}

pub(super) fn too_slow() -> String {
    format!(
        "it was not ready after {} seconds; check its worker's log and the object store",
        START_WITHIN.as_secs()
    )
}

pub(super) fn worker_lost(Located { sandbox, .. }: &Located, cause: &str) -> String {
    format!("its worker, {}, cannot be reached ({cause})", sandbox.worker)
}
