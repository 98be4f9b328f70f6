//! The fields for automatic snapshots and failover that Forkyard adds to E2B's bodies.

use std::time::Duration;

use forkyard_catalog::{Cause, Move};
use forkyard_model::{Policy, Setting};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::api::time::Time;

#[derive(Clone, Copy, Default, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Autosave {
    /// How often its memory and disk are saved to the store. Null is never.
    #[schema(minimum = 1, maximum = 86400)]
    every_seconds: Option<u64>,
    /// Start it again from its last save when its host is lost. It is frozen whenever its worker
    /// has no lease.
    failover: Option<bool>,
}

impl Autosave {
    pub fn of(policy: Policy) -> Self {
        let every_seconds = policy.autosave.map(|every| every.as_secs());
        Self { every_seconds, failover: Some(policy.failover) }
    }

    pub fn setting(self) -> Setting {
        let every = self.every_seconds.map(Duration::from_secs);
        Setting::Autosave { every, failover: self.failover == Some(true) }
    }
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct LastMove {
    /// `drain`, `failover`, or `lost` if it was left paused at its last save.
    cause: &'static str,
    /// The worker that it left.
    from: String,
    at: Time,
    /// What it did after this time is gone. Null for a drain, which loses nothing.
    #[schema(required)]
    restored_to: Option<Time>,
}

impl From<&Move> for LastMove {
    fn from(moved: &Move) -> Self {
        Self {
            cause: match moved.cause {
                Cause::Drain => "drain",
                Cause::Failover => "failover",
                Cause::Lost => "lost",
            },
            from: moved.from.to_string(),
            at: Time::of(moved.at),
            restored_to: moved.restored_to.map(Time::of),
        }
    }
}
