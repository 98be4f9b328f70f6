//! The rate of the host's time-stamp counter, which an emulated guest reads directly.

use std::time::{Duration, Instant};

/// Measures the rate, which blocks for about 50 ms.
pub fn khz() -> u64 {
    let (first_ticks, first_time) = sample();
    std::thread::sleep(Duration::from_millis(50));
    let (last_ticks, last_time) = sample();
    let ticks = u128::from(last_ticks.wrapping_sub(first_ticks));
    (ticks * 1_000_000 / (last_time - first_time).as_nanos()) as u64
}

/// Reads the counter and the time together. Of many tries, it returns the one least disturbed by
/// preemption.
fn sample() -> (u64, Instant) {
    let read = || {
        let before = Instant::now();
        // SAFETY: every x86-64 processor has the instruction, and it touches no memory.
        let ticks = unsafe { std::arch::x86_64::_rdtsc() };
        (before.elapsed(), ticks, before)
    };
    let (_, ticks, time) = (0..16).fold(read(), |best, _| best.min(read()));
    (ticks, time)
}
