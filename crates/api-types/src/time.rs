//! The form that times have in every answer.

use std::fmt;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use forkyard_model::UnixMillis;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// A time in RFC 3339's form.
#[derive(Clone, Copy, Serialize, Deserialize, ToSchema)]
#[schema(value_type = String, format = DateTime)]
pub struct Time(Timestamp);

impl Time {
    /// The latest time that an answer gives. It is late enough to stand for never, and early enough
    /// for a client to add to.
    const LAST: UnixMillis = UnixMillis(253_370_764_800_000);

    pub fn of(time: UnixMillis) -> Self {
        let millis = time.min(Self::LAST).0.cast_signed();
        Self(Timestamp::from_millisecond(millis).unwrap_or(Timestamp::MAX))
    }

    pub fn unless_never(time: UnixMillis) -> Option<Self> {
        (time != UnixMillis::NEVER).then(|| Self::of(time))
    }
}

impl From<Time> for SystemTime {
    fn from(Time(timestamp): Time) -> Self {
        UNIX_EPOCH + Duration::from_millis(timestamp.as_millisecond().try_into().unwrap_or(0))
    }
}

impl fmt::Display for Time {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
