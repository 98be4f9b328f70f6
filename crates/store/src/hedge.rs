//! Asks a second time for a small read that is late, since a guest stands still until it comes.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use crate::stats;

/// A larger read is late for want of bandwidth, which a second would only take more of.
const MAX_HEDGED_BYTES: u64 = 256 << 10;

/// A read is late after this many times the usual wait, and never before `LEAST_DELAY`.
const LATE_FACTOR: u32 = 3;
const LEAST_DELAY: Duration = Duration::from_millis(20);

/// Each read earns a tenth of a hedge, so a store that is slow for everyone gets a tenth more load.
const READS_A_HEDGE: u32 = 10;
const MAX_CREDIT: u32 = 10 * READS_A_HEDGE;

pub(crate) struct Hedge(Mutex<State>);

struct State {
    /// A moving average of the time that a read takes. It starts at what S3 takes for a small one.
    usual: Duration,
    credit: u32,
}

impl Default for Hedge {
    fn default() -> Self {
        Self(Mutex::new(State { usual: Duration::from_millis(100), credit: MAX_CREDIT }))
    }
}

impl Hedge {
    /// Returns the first answer to arrive, or the first attempt's failure.
    pub async fn read<T, E, F>(&self, bytes: u64, attempt: impl Fn() -> F) -> Result<T, E>
    where
        F: Future<Output = Result<T, E>>,
    {
        if bytes > MAX_HEDGED_BYTES {
            return attempt().await;
        }
        let began = Instant::now();
        let delay = LEAST_DELAY.max(self.0.lock().usual * LATE_FACTOR);
        let second = async {
            sleep(delay).await;
            self.spend()?;
            metrics::counter!(stats::HEDGED_READS).increment(1);
            attempt().await.ok()
        };
        let answer = tokio::select! {
            biased;
            answer = attempt() => answer?,
            Some(answer) = second => answer,
        };
        let mut state = self.0.lock();
        // One outage must not pass for the usual wait.
        state.usual = (state.usual * 7 + began.elapsed().min(delay)) / 8;
        state.credit = MAX_CREDIT.min(state.credit + 1);
        Ok(answer)
    }

    fn spend(&self) -> Option<()> {
        let mut state = self.0.lock();
        state.credit = state.credit.checked_sub(READS_A_HEDGE)?;
        Some(())
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    /// How long a read takes whose attempts take `millis`, or fail at zero, and how many it makes.
    async fn timed(hedge: &Hedge, bytes: u64, millis: [u64; 2]) -> (u128, usize) {
        let began = Instant::now();
        let attempts = Cell::new(0);
        let attempt = async || {
            let millis = millis[attempts.replace(attempts.get() + 1)];
            sleep(Duration::from_millis(millis)).await;
            if millis == 0 { Err(()) } else { Ok(()) }
        };
        hedge.read(bytes, attempt).await.unwrap();
        (began.elapsed().as_millis(), attempts.get())
    }

    #[tokio::test(start_paused = true)]
    async fn only_a_small_late_read_is_asked_for_again() {
        assert_eq!(timed(&Hedge::default(), 4096, [100, 100]).await, (100, 1));
        assert_eq!(timed(&Hedge::default(), 4096, [9000, 100]).await, (400, 2));
        assert_eq!(timed(&Hedge::default(), 4096, [9000, 0]).await, (9000, 2));
        assert_eq!(timed(&Hedge::default(), 1 << 20, [9000, 100]).await, (9000, 1));
    }

    #[tokio::test(start_paused = true)]
    async fn a_store_that_is_often_late_gets_a_tenth_more_requests() {
        let hedge = Hedge::default();
        let mut attempts = 0;
        for read in 0..1000 {
            attempts += timed(&hedge, 4096, [if read % 3 == 0 { 9000 } else { 10 }, 10]).await.1;
        }
        assert!((1090..=1110).contains(&attempts), "{attempts}");
    }
}
