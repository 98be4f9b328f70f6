//! Times, as every answer gives them.

use forkyard_model::UnixMillis;
use jiff::Timestamp;
use serde::Serialize;
use utoipa::ToSchema;

/// A time in RFC 3339's form.
#[derive(Serialize, ToSchema)]
#[schema(value_type = String, format = DateTime)]
pub struct Time(Timestamp);

impl Time {
    /// Late enough to stand for never, and early enough for a client to add to.
    const LAST: UnixMillis = UnixMillis(253_370_764_800_000);

    pub fn of(time: UnixMillis) -> Self {
        let millis = time.min(Self::LAST).0.cast_signed();
        Self(Timestamp::from_millisecond(millis).unwrap_or(Timestamp::MAX))
    }

    pub fn unless_never(time: UnixMillis) -> Option<Self> {
        (time != UnixMillis::NEVER).then(|| Self::of(time))
    }
}
