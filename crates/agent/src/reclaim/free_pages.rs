//! The kernel's reports of free memory to the host, through the balloon device.
//!
//! The kernel makes a pass 2 s after a large block is freed. One pass reports a sixteenth of the free
//! memory, or 256 MiB if that is more. Nothing can hurry a pass, so the agent can only wait for it.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::thread;
use std::time::{Duration, Instant};

use forkyard_agent_protocol::handshake::REPORTING_ORDER;

const ORDER: &str = "/sys/module/page_reporting/parameters/page_reporting_order";
const PAGE_FLAGS: &str = "/proc/kpageflags";

/// The kernel's largest free block has 2 to the power of this many pages.
const MAX_ORDER: u32 = 10;
const BLOCK_PAGES: u64 = 1 << MAX_ORDER;
const BLOCK_BYTES: u64 = BLOCK_PAGES * 4096;
/// A block is taken to be free if one page in this many is.
const SAMPLE_PAGES: usize = 64;

const FREE: u64 = 1 << 10;
/// The kernel marks the first page of a reported block with the flag that otherwise means up to date.
const REPORTED: u64 = 1 << 3;

const POLL_EVERY: Duration = Duration::from_millis(100);
/// With no progress for this long, no further pass is coming.
const MAX_STALL: Duration = Duration::from_secs(3);
/// This covers the passes that report all of a guest's memory.
const MAX_WAIT: Duration = Duration::from_secs(40);

pub fn configure() -> io::Result<()> {
    // Linux 6.1 overwrites the order when the driver loads, so the kernel's own parameter is no use.
    if let Ok(order) = std::env::var(REPORTING_ORDER)
        && are_reported()
    {
        fs::write(ORDER, order)?;
    }
    // Compaction in the background would move pages that sandboxes share, and wake an idle guest.
    fs::write("/proc/sys/vm/compaction_proactiveness", "0")
}

/// Whether the guest has a device that takes reports. Until one registers, the order is out of range.
pub fn are_reported() -> bool {
    let order = fs::read_to_string(ORDER).unwrap_or_default();
    order.trim().parse().is_ok_and(|order: u32| order <= MAX_ORDER)
}

/// The free memory that waits to be reported. Only the largest blocks are counted, since a pass takes
/// the smaller ones first.
pub fn unreported_bytes() -> io::Result<u64> {
    let file = File::open(PAGE_FLAGS)?;
    Ok(count_unreported(|page| {
        let mut flags = [0; 8];
        file.read_exact_at(&mut flags, page * 8).ok()?;
        Some(u64::from_ne_bytes(flags))
    }))
}

/// Waits until less than `bytes` is unreported, for as long as the kernel makes progress.
pub fn await_reports(bytes: u64) -> io::Result<()> {
    let started = Instant::now();
    let mut progressed = started;
    let mut least = unreported_bytes()?;
    while least >= bytes && progressed.elapsed() < MAX_STALL && started.elapsed() < MAX_WAIT {
        thread::sleep(POLL_EVERY);
        let left = unreported_bytes()?;
        if left < least {
            least = left;
            progressed = Instant::now();
        }
    }
    Ok(())
}

/// `flags_of` gives a page's flags, or `None` past the end of memory.
fn count_unreported(flags_of: impl Fn(u64) -> Option<u64>) -> u64 {
    let is_free = |page| flags_of(page).is_some_and(|flags| flags & FREE != 0);
    let starts = (0..).map(|block| block * BLOCK_PAGES);
    let blocks = starts.map_while(|start| Some((start, flags_of(start)?)));
    let unreported = blocks.filter(|&(start, flags)| {
        flags & (FREE | REPORTED) == FREE
            && (start..start + BLOCK_PAGES).step_by(SAMPLE_PAGES).all(is_free)
    });
    unreported.count() as u64 * BLOCK_BYTES
}

#[test]
fn only_whole_free_blocks_without_the_mark_are_unreported() {
    let mut pages = vec![FREE; 5 * BLOCK_PAGES as usize + 100];
    let unreported = |pages: &[u64]| count_unreported(|page| pages.get(page as usize).copied());
    assert_eq!(unreported(&pages), 20 << 20);
    pages[0] |= REPORTED;
    pages[1024] = 0;
    pages[2048 + 512..3072].fill(0);
    assert_eq!(unreported(&pages), 8 << 20);
}
