//! Certificates, signed requests to the store and sandboxes' timeouts all go by the wall clock.

use forkyard_store::Location;
use jiff::Timestamp;
use jiff::fmt::rfc2822::DateTimeParser;

use super::finding::Finding;

const REMEDY: &str = "Run a time service: apt-get install systemd-timesyncd, or chrony.";

const NOTABLE_SECONDS: i64 = 10;
/// S3 refuses a request that was signed further from its own time.
const FATAL_SECONDS: i64 = 15 * 60;

pub fn check_synchronised() -> Finding {
    match forkyard_sys::clock::is_synchronised() {
        Ok(true) => Finding::ok("clock", "a time service keeps it"),
        Ok(false) => Finding::warn("clock", "no time service keeps it", REMEDY),
        Err(error) => Finding::warn("clock", format!("cannot tell who keeps it: {error}"), REMEDY),
    }
}

/// Compares this host's clock with the store's. Returns `None` unless the store names a server, and
/// that server's answer has a date.
pub async fn compare_with_store(store: &Location, http: &reqwest::Client) -> Option<Finding> {
    let answer = http.head(store.endpoint()?).send().await.ok()?;
    let theirs = DateTimeParser::new().parse_timestamp(answer.headers().get("date")?).ok()?;
    let ahead = Timestamp::now().as_second() - theirs.as_second();
    let side = if ahead > 0 { "ahead of" } else { "behind" };
    let found = format!("{} s {side} the store's", ahead.abs());
    Some(match ahead.abs() {
        ..NOTABLE_SECONDS => Finding::ok("clock", "agrees with the store's"),
        NOTABLE_SECONDS..FATAL_SECONDS => Finding::warn("clock", found, REMEDY),
        _ => Finding::fail("clock", found, REMEDY),
    })
}
