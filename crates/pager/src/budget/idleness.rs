//! Decides when a guest has been idle for long enough to be shrunk.
//!
//! It goes by the VMM's processor time and memory, and so needs no word from the guest, which may be
//! hostile or of an older release.

use std::time::{Duration, Instant};

/// A guest is idle while it uses under one in this many parts of a processor. An idle guest under
/// emulation uses about one in 150.
const BUSY_ONE_IN: u32 = 25;

/// A guest that takes this much more memory between two samples is not idle, however slow its host.
/// And a guest that has been shrunk is not shrunk again until it has grown by this much.
const GROWTH_BYTES: u64 = 8 << 20;

/// A guest that keeps taking its pages back, and yet is never busy, waits twice as long before each
/// shrink, this many times over.
const MAX_DOUBLINGS: u32 = 6;

#[derive(Clone, Copy)]
pub struct Sample {
    pub at: Instant,
    pub processor_time: Duration,
    pub resident_bytes: u64,
}

#[derive(Default)]
pub struct Idleness {
    last: Option<Sample>,
    /// When the guest was last busy, or was last shrunk.
    since: Option<Instant>,
    /// How often the guest has been shrunk since it was last busy.
    shrinks: u32,
    /// The least that the guest has had in memory since it was last shrunk.
    least_bytes: u64,
}

impl Idleness {
    pub fn observe(&mut self, now: Sample) {
        let is_busy = self.last.replace(now).is_none_or(|last| {
            let used = now.processor_time.saturating_sub(last.processor_time);
            used * BUSY_ONE_IN > now.at - last.at
                || now.resident_bytes > last.resident_bytes + GROWTH_BYTES
        });
        self.least_bytes = self.least_bytes.min(now.resident_bytes);
        if is_busy {
            self.since = Some(now.at);
            self.shrinks = 0;
        }
    }

    /// How long the guest had been idle at its last sample.
    pub fn time(&self) -> Duration {
        self.last.zip(self.since).map_or(Duration::ZERO, |(last, since)| last.at - since)
    }

    /// Whether a guest that now has `resident_bytes` has grown since it was last shrunk.
    pub fn has_grown_to(&self, resident_bytes: u64) -> bool {
        resident_bytes > self.least_bytes + GROWTH_BYTES
    }

    pub fn is_due(&self, shrink_after: Duration) -> bool {
        let has_grown = self.last.is_some_and(|it| self.has_grown_to(it.resident_bytes));
        let wait = shrink_after * (1 << self.shrinks.saturating_sub(1).min(MAX_DOUBLINGS));
        self.time() >= wait && (has_grown || !self.is_shrunk())
    }

    /// `now` is taken after the shrink, since the VMM spends processor time on dropping its pages.
    pub fn count_shrink(&mut self, now: Sample) {
        self.last = Some(now);
        self.since = Some(now.at);
        self.shrinks += 1;
        self.least_bytes = now.resident_bytes;
    }

    pub fn is_shrunk(&self) -> bool {
        self.shrinks > 0
    }
}

#[test]
fn a_guest_is_shrunk_once_idle_and_ever_more_seldom_if_it_only_creeps_back() {
    // Returns the seconds at which a guest is shrunk, given its milliseconds and KiB each second.
    let shrinks = |work: fn(u64) -> (u64, u64)| {
        let mut now =
            Sample { at: Instant::now(), processor_time: Duration::ZERO, resident_bytes: 0 };
        let mut idleness = Idleness::default();
        let is_shrunk = |second: &u64| {
            let (millis, kib) = work(*second);
            now.at += Duration::from_secs(1);
            now.processor_time += Duration::from_millis(millis);
            now.resident_bytes += kib << 10;
            idleness.observe(now);
            let is_due = idleness.is_due(Duration::from_secs(10));
            if is_due {
                now.resident_bytes = 0;
                idleness.count_shrink(now);
            }
            is_due
        };
        (0..100).filter(is_shrunk).collect::<Vec<_>>()
    };
    assert_eq!(shrinks(|_| (6, 0)), [10]);
    assert_eq!(shrinks(|_| (500, 0)), [0; 0]);
    assert_eq!(shrinks(|_| (6, 9000)), [0; 0]);
    assert_eq!(shrinks(|second| (if second == 50 { 500 } else { 6 }, 0)), [10, 60]);
    assert_eq!(shrinks(|_| (6, 2000)), [10, 20, 40, 80]);
}
