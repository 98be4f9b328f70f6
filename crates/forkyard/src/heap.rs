//! The allocator, and how its free memory goes back to the kernel.
//!
//! Each thread has a heap of its own, which the allocator trims only in the course of that thread's
//! later allocations. So a node that fell idle would keep the most that it ever had.

use std::cell::Cell;
use std::time::{Duration, Instant};

/// With the C library's allocator, a busy control node spends a tenth of its time allocating.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const TRIM_EVERY: Duration = Duration::from_secs(1);

/// A thread that waits for blocking work has no hook in which to trim, so its heap goes back only
/// when it ends. The threads take turns, so a longer wait would let a trickle of work keep them all.
pub const BLOCKING_THREAD_LINGERS: Duration = Duration::from_millis(250);

/// Hands the free parts of this thread's heap to [`give_back_periodically`].
pub fn trim_now_and_then() {
    thread_local!(static LAST_TRIM: Cell<Instant> = Instant::now().into());
    if LAST_TRIM.get().elapsed() > TRIM_EVERY {
        LAST_TRIM.set(Instant::now());
        mimalloc::collect(false);
    }
}

pub fn give_back_periodically() {
    loop {
        std::thread::sleep(TRIM_EVERY);
        mimalloc::collect(true);
    }
}
