//! Bounds how much of the host's disk and of the pager's time one VM's disk can take.

use std::num::NonZeroU32;

use governor::{DefaultDirectRateLimiter, Quota, RateLimiter};

/// A request costs a whole number of units of this size, so small requests are bounded by their
/// count.
const UNIT_BYTES: usize = 32 << 10;
const UNITS_A_MIB: NonZeroU32 = NonZeroU32::new((1 << 20) / UNIT_BYTES as u32).expect("not zero");

/// A rate limit that lets a second's worth of requests come in one burst.
pub struct Throttle(DefaultDirectRateLimiter);

/// The cost is capped at 1 MiB, which is the most that FUSE sends at a time.
fn cost(bytes: usize) -> NonZeroU32 {
    NonZeroU32::new(bytes.div_ceil(UNIT_BYTES) as u32).unwrap_or(NonZeroU32::MIN).min(UNITS_A_MIB)
}

impl Throttle {
    pub fn new(mib_per_second: NonZeroU32) -> Self {
        Self(RateLimiter::direct(Quota::per_second(mib_per_second.saturating_mul(UNITS_A_MIB))))
    }

    pub fn admits_at_once(&self, bytes: usize) -> bool {
        matches!(self.0.check_n(cost(bytes)), Ok(Ok(())))
    }

    pub async fn admit(&self, bytes: usize) {
        crate::stats::THROTTLED.increment(1);
        // No request costs more than a second's worth.
        _ = self.0.until_n_ready(cost(bytes)).await;
    }
}
