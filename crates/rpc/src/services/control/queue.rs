//! The call in which a request waits for room.

use std::time::Duration;

use forkyard_catalog::{Purpose, Rejection, RoomRequest};
use serde::{Deserialize, Serialize};

use super::{Create, Fork, Resume};

/// Waits in the leader's queue, and commits nothing. Dropping the call leaves the queue.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct AwaitTurn {
    pub request: RoomRequest,
    /// How long ago the client made the request, which keeps its place under a new leader.
    pub waited: Duration,
    /// How long the request may wait in all.
    pub patience: Duration,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Turn {
    /// The gateway is to make the request again, at once.
    Now,
    /// The request's refusal stands.
    Never,
}

/// The longest patience. A client of control waits a little longer for the answer to `await_turn`.
pub const MAX_PATIENCE: Duration = Duration::from_secs(110);

impl Create {
    pub fn room_request(&self) -> RoomRequest {
        let team = self.new_sandbox.team.clone();
        let purpose = Purpose::Create { team, template: self.template.clone(), size: self.size };
        RoomRequest { sandbox: self.new_sandbox.id.clone(), placement: self.placement, purpose }
    }
}

impl Fork {
    /// Fails for a fork that has no children.
    pub fn room_request(&self) -> Result<RoomRequest, Rejection> {
        let first = self.children.first().ok_or(Rejection::ForkWidth(0))?;
        let source = self.source.clone();
        let purpose =
            Purpose::Fork { team: first.team.clone(), source, children: self.children.len() };
        Ok(RoomRequest { sandbox: first.id.clone(), placement: self.placement, purpose })
    }
}

impl Resume {
    pub fn room_request(&self) -> RoomRequest {
        let purpose = Purpose::Resume { contents: self.contents, size: self.size };
        RoomRequest { sandbox: self.id.clone(), placement: self.placement, purpose }
    }
}
