//! Who a request is from, and which trace it belongs to.
//!
//! Every commit takes a [`RequestContext`] as an argument. So work that moves to another task
//! either takes its context along or does not compile.

use forkyard_catalog::{Attribution, Command, Proposal};
use forkyard_model::{Actor, Trace, UnixMillis};

#[derive(Clone)]
pub struct RequestContext {
    /// `None` if the calling node acts for itself.
    pub actor: Option<Actor>,
    pub trace: Option<Trace>,
}

impl RequestContext {
    /// The context of what the leader does unasked, which is neither audited nor traced.
    pub const INTERNAL: &Self = &Self { actor: None, trace: None };

    /// The same request, for a side effect that the audit log must not attribute to its actor.
    pub fn unaudited(&self) -> Self {
        Self { actor: None, trace: self.trace }
    }

    pub fn proposal(&self, command: Command, now: UnixMillis) -> Proposal {
        let audit = self.actor.clone().map(|actor| Attribution { actor, at: now });
        Proposal { audit, trace: self.trace, command }
    }
}
