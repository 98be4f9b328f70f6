//! Follows one worker's assignment.

use std::sync::Arc;

use forkyard_catalog::Assignment;

use crate::control::{AssignmentUpdate, Caller, Poll};
use crate::{ControlError, Leader};

pub struct Assignments {
    leader: Leader,
    poll: Poll,
    current: Arc<Assignment>,
}

impl Assignments {
    pub fn new(leader: Leader, caller: Caller) -> Self {
        Self { leader, poll: Poll::first(caller), current: Arc::default() }
    }

    /// Waits for an assignment that is newer than the last. After an error, the call can be made
    /// again.
    pub async fn next(&mut self) -> Result<Arc<Assignment>, ControlError> {
        loop {
            if let Some(AssignmentUpdate { update, tag }) =
                self.leader.poll(self.poll.clone()).await?
                && update.assignment.revision > self.poll.after
            {
                self.current = Arc::new(self.current.updated(update));
                self.poll.after = self.current.revision;
                self.poll.tag = Some(tag);
                return Ok(self.current.clone());
            }
        }
    }
}
