//! How a store that is down is waited for.

use std::time::Duration;

use backon::ExponentialBuilder;

/// How long a guest is kept waiting. Failing it loses its state, so this outlasts a restart of the
/// store.
pub const LONGEST: Duration = Duration::from_secs(15 * 60);

/// The delays between attempts. They never run out, so the caller must give up.
pub fn backoff() -> ExponentialBuilder {
    ExponentialBuilder::new().with_max_delay(Duration::from_secs(5)).without_max_times()
}
