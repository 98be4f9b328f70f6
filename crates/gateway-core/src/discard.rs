//! Ends sandboxes that no client was given, once control has a quorum again.
//!
//! One background task of the gateway owns each [`Discard`]. It is only in that gateway's memory:
//! after a crash, or after [`Discard::WITHIN`], the sandboxes that are left run until their timeouts.

use std::collections::VecDeque;
use std::time::Duration;

use forkyard_catalog::{EndReason, Rejection};
use forkyard_model::SandboxId;

use crate::CallError;

/// The sandboxes of one request that are still to be ended. One commit made all of them, or none.
#[derive(Debug, PartialEq, Eq)]
pub struct Discard {
    ids: VecDeque<SandboxId>,
    reason: String,
}

impl Discard {
    /// How long a driver keeps trying.
    pub const WITHIN: Duration = Duration::from_secs(600);

    pub fn new(ids: Vec<SandboxId>, reason: String) -> Self {
        Self { ids: ids.into(), reason }
    }

    /// The sandbox to end next, whatever its epoch, or `None` when the work is done.
    pub fn next_end(&self) -> Option<(SandboxId, EndReason)> {
        Some((self.ids.front()?.clone(), EndReason::NotStarted(self.reason.clone())))
    }

    /// Takes control's answer to the request from [`Self::next_end`].
    pub fn handle(&mut self, answer: Result<(), impl CallError>) {
        match answer {
            // A retry needs no delay, since the failed call has tried every node for some seconds.
            Err(error) if error.is_unavailable() => {}
            // Control answers so only at format level 1. From level 2 it records each id as ended, so
            // that a late commit cannot make the sandbox.
            Err(error) if matches!(error.rejection(), Some(Rejection::UnknownSandbox(_))) => {
                self.ids.clear();
            }
            _ => _ = self.ids.pop_front(),
        }
    }
}
