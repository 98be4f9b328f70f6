//! How long a request to a bucket is retried. Callers that must not fail ask again.

use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBuilder};
use object_store::{BackoffConfig, RetryConfig};
use tokio::time::{Instant, sleep, timeout};

use crate::{Error, Location, stats};

/// Errors, throttling and short answers are retried for this long.
const ERRORS_FOR: Duration = Duration::from_secs(10);

/// A request that stalls is sent again at least once, and then until this has passed.
const STALLS_FOR: Duration = Duration::from_secs(20);

/// An attempt has stalled after this long, and more for its size. Each stall doubles it, so that a
/// store that is only slow still gets to answer.
const FIRST_TIMEOUT: Duration = Duration::from_secs(5);
const TIMEOUT_PER_MIB: Duration = Duration::from_secs(2);

/// `object_store`'s own limit on one request.
const MAX_TIMEOUT: Duration = Duration::from_secs(30);

const FIRST_DELAY: Duration = Duration::from_millis(50);
const MAX_DELAY: Duration = Duration::from_secs(1);

/// Makes `attempt`, which moves about `bytes`, until it is answered or the bounds above are passed.
pub(crate) async fn with_retries<T, F>(
    location: &Location,
    bytes: u64,
    attempt: impl Fn() -> F,
) -> Result<T, Error>
where
    F: Future<Output = Result<T, Error>>,
{
    // A disk does not recover in a moment, and a call that it delays cannot be taken back.
    if location.is_folder() {
        return attempt().await;
    }
    let mut delays = delays();
    let mut limit = MAX_TIMEOUT.min(FIRST_TIMEOUT + TIMEOUT_PER_MIB * (bytes >> 20) as u32);
    let began = Instant::now();
    let mut stalls = 0;
    loop {
        let sent = Instant::now();
        let error = match timeout(limit, attempt()).await {
            Ok(Err(error)) if error.is_retryable() => error,
            Ok(answer) => return answer,
            Err(_) => Error::unavailable(location, format!("it did not answer in {limit:?}")),
        };
        let again = if sent.elapsed() >= limit {
            stalls += 1;
            limit = MAX_TIMEOUT.min(limit * 2);
            stalls == 1 || began.elapsed() < STALLS_FOR
        } else {
            began.elapsed() < ERRORS_FOR
        };
        if !again {
            return Err(error);
        }
        metrics::counter!(stats::RETRIES).increment(1);
        sleep(delays.next().unwrap_or(MAX_DELAY)).await;
    }
}

/// Retries a request that may rightly take very long, and whose transport ends it if it stalls. Its
/// first failure is always followed by another attempt, however late it comes.
pub(crate) async fn upload_with_retries<T, F>(attempt: impl Fn() -> F) -> Result<T, Error>
where
    F: Future<Output = Result<T, Error>>,
{
    let mut delays = delays();
    let mut first_failure = None;
    loop {
        match attempt().await {
            Err(error)
                if error.is_retryable()
                    && first_failure.get_or_insert_with(Instant::now).elapsed() < ERRORS_FOR => {}
            outcome => return outcome,
        }
        metrics::counter!(stats::RETRIES).increment(1);
        sleep(delays.next().unwrap_or(MAX_DELAY)).await;
    }
}

fn delays() -> impl Iterator<Item = Duration> {
    let delays = ExponentialBuilder::new().with_min_delay(FIRST_DELAY).with_max_delay(MAX_DELAY);
    delays.with_jitter().without_max_times().build()
}

/// The settings of the client that [`with_retries`] drives.
pub(crate) fn never() -> RetryConfig {
    RetryConfig { max_retries: 0, ..RetryConfig::default() }
}

/// The settings for requests that only `object_store` can repeat, such as a listing's pages. The
/// count ends a run of errors in about [`ERRORS_FOR`], and the time allows for one stall.
pub(crate) fn by_client() -> RetryConfig {
    let backoff = BackoffConfig { init_backoff: MAX_DELAY / 4, max_backoff: MAX_DELAY, base: 4. };
    RetryConfig { backoff, max_retries: 12, retry_timeout: MAX_TIMEOUT + ERRORS_FOR }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    /// The seconds and attempts that go by before a request is given up.
    async fn given_up(bytes: u64, fails_after: Duration) -> (u64, u32) {
        let location = "s3://bucket".parse().unwrap();
        let began = Instant::now();
        let attempts = Cell::new(0);
        let attempt = async || {
            attempts.set(attempts.get() + 1);
            sleep(fails_after).await;
            Err::<(), _>(Error::unavailable(&location, "no"))
        };
        assert!(with_retries(&location, bytes, attempt).await.unwrap_err().is_transient());
        (began.elapsed().as_secs(), attempts.get())
    }

    #[tokio::test(start_paused = true)]
    async fn errors_and_stalls_are_retried_within_their_bounds() {
        let (seconds, attempts) = given_up(0, Duration::ZERO).await;
        assert!((10..=12).contains(&seconds) && attempts < 20, "{seconds} s, {attempts}");
        let for_ever = Duration::from_secs(3600);
        assert_eq!(given_up(0, for_ever).await, (35, 3));
        assert_eq!(given_up(16 << 20, for_ever).await, (60, 2));
    }

    #[tokio::test(start_paused = true)]
    async fn an_upload_that_fails_after_an_hour_is_sent_again() {
        let attempts = Cell::new(0);
        let attempt = async || {
            sleep(Duration::from_secs(3600)).await;
            match attempts.replace(attempts.get() + 1) {
                0 => Err(Error::unavailable("store", "no")),
                _ => Ok(()),
            }
        };
        upload_with_retries(attempt).await.unwrap();
    }
}
