//! The fields for automatic snapshots and failover that Forkyard adds to E2B's bodies.

use std::time::Duration;

use forkyard_api_types::{Autosave, LastMove, Time};
use forkyard_catalog::{Cause, Move};
use forkyard_model::{Policy, Setting};

pub fn describe(policy: Policy) -> Autosave {
    let every_seconds = policy.autosave.map(|every| every.as_secs());
    Autosave { every_seconds, failover: Some(policy.failover) }
}

pub fn setting(autosave: Autosave) -> Setting {
    let every = autosave.every_seconds.map(Duration::from_secs);
    Setting::Autosave { every, failover: autosave.failover == Some(true) }
}

pub fn describe_move(moved: &Move) -> LastMove {
    let cause = match moved.cause {
        Cause::Drain => "drain",
        Cause::Failover => "failover",
        Cause::Lost => "lost",
    };
    LastMove {
        cause: cause.into(),
        from: moved.from.to_string(),
        at: Time::of(moved.at),
        restored_to: moved.restored_to.map(Time::of),
    }
}
