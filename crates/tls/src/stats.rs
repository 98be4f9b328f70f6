//! The metrics of handshakes and of certificates' expiry.

use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use tokio::sync::watch;
use tokio::time::sleep;

const HANDSHAKES: &str = "forkyard_tls_handshakes_total";
const EXPIRY: &str = "forkyard_certificate_expiry_timestamp_seconds";
const WARN_EVERY: Duration = Duration::from_secs(6 * 3600);
const WARN_WITHIN: Duration = Duration::from_secs(21 * 86_400);

pub fn describe_handshakes(kind: &'static str) {
    metrics::describe_counter!(HANDSHAKES, "TLS handshakes that others began with this node.");
    for outcome in ["accepted", "failed"] {
        metrics::counter!(HANDSHAKES, "certificate" => kind, "outcome" => outcome).increment(0);
    }
}

pub fn count_handshake(kind: &'static str, is_accepted: bool) {
    let outcome = if is_accepted { "accepted" } else { "failed" };
    metrics::counter!(HANDSHAKES, "certificate" => kind, "outcome" => outcome).increment(1);
}

/// Keeps a metric of when a certificate expires, and warns once that is near.
pub async fn report_expiry<T>(
    kind: &'static str,
    mut followed: watch::Receiver<Arc<T>>,
    expires: fn(&T) -> SystemTime,
) {
    metrics::describe_gauge!(
        EXPIRY,
        "When the node's certificate expires, or the gateway's site's."
    );
    loop {
        let at = expires(&followed.borrow_and_update());
        let seconds = at.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64();
        metrics::gauge!(EXPIRY, "certificate" => kind).set(seconds);
        if at < SystemTime::now() + WARN_WITHIN {
            let at = humantime::format_rfc3339_seconds(at);
            tracing::warn!("the {kind} certificate is valid only until {at}; renew it");
        }
        tokio::select! {
            Ok(()) = followed.changed() => {}
            () = sleep(WARN_EVERY) => {}
        }
    }
}
