//! Logs failed handshakes, which anyone who reaches a port can cause at any rate.

use std::fmt::Display;
use std::io;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

const AT_MOST_EVERY: Duration = Duration::from_secs(10);

/// Logs a handshake in which one side refused the other. A connection that merely fails is routine,
/// and is not logged.
pub fn log_refusal(peer: impl Display, error: &io::Error) {
    static LAST: Mutex<Option<Instant>> = Mutex::new(None);
    if error.kind() != io::ErrorKind::PermissionDenied {
        return;
    }
    let mut last = LAST.lock();
    if last.is_none_or(|last| last.elapsed() >= AT_MOST_EVERY) {
        *last = Some(Instant::now());
        tracing::warn!(%peer, %error, "a handshake between nodes failed");
    }
}
