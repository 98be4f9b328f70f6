//! Gives the space of deleted files back to the host, in a guest whose disk has no discard request.
//!
//! A *pass* stops all writes to the root file system, and lists its free pages on the drive that
//! [`forkyard_agent_protocol::discard`] describes. The host drops them before any write goes on, so
//! none can have been used again. A snapshot that is taken during a pass contains the rest of it.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::{FileExt, OpenOptionsExt};

use forkyard_agent_protocol::discard::{DRIVE, LIST_BYTES, RANGES_A_LIST, encode};
use forkyard_sys::PAGE_BYTES;
use forkyard_sys::free_space::with_free_space;
use parking_lot::Mutex;
use rustix::fs::OFlags;

use super::disk;

/// A pass delays the guest's writes, so it is made only once this much may have been freed.
const WORTH_A_PASS_BYTES: u64 = 16 << 20;

/// In the background, a pass waits for a period in which less than this was written.
const QUIET_BYTES: u64 = 1 << 20;

const SECTOR_BYTES: u64 = 512;

static DISCARDER: Mutex<Option<Discarder>> = Mutex::new(None);

struct Discarder {
    root: File,
    drive: File,
    at_last_pass: Sample,
    at_last_call: Sample,
}

#[derive(Clone, Copy)]
struct Sample {
    /// All that has been written to the disk since the boot.
    written_bytes: u64,
    used_bytes: u64,
}

/// Direct I/O needs an aligned buffer.
#[repr(align(4096))]
struct List([u8; LIST_BYTES]);

/// Opens the drive, if the host has named one.
pub fn open() -> io::Result<()> {
    let Some(path) = std::env::var_os(DRIVE) else { return Ok(()) };
    // A cached list could reach the host after its pages had been used again.
    let direct = OFlags::DIRECT.bits() as i32;
    let drive = File::options().write(true).custom_flags(direct).open(path)?;
    let root = File::open("/")?;
    let now = Sample::of(&root)?;
    *DISCARDER.lock() = Some(Discarder { root, drive, at_last_pass: now, at_last_call: now });
    Ok(())
}

/// Makes a pass if one is due, and blocks meanwhile. Returns `None` if there is no drive.
pub fn pass_if_due(is_flush: bool) -> Option<io::Result<()>> {
    DISCARDER.lock().as_mut().map(|discarder| discarder.pass_if_due(is_flush))
}

impl Discarder {
    fn pass_if_due(&mut self, is_flush: bool) -> io::Result<()> {
        let now = Sample::of(&self.root)?;
        let before = std::mem::replace(&mut self.at_last_call, now);
        let is_quiet = now.written_bytes.saturating_sub(before.written_bytes) < QUIET_BYTES;
        if !(is_flush || is_quiet) || now.freed_since(self.at_last_pass) < WORTH_A_PASS_BYTES {
            return Ok(());
        }
        // Writers would otherwise wait for all that is cached to be written.
        rustix::fs::syncfs(&self.root)?;
        // A pass that fails is not tried again until as much more has been freed.
        self.at_last_pass = Sample::of(&self.root)?;
        with_free_space(&self.root, |free| {
            let pages = Vec::from_iter(free.into_iter().filter_map(whole_pages));
            let mut lists = pages.chunks(RANGES_A_LIST).map(|ranges| List(encode(ranges)));
            lists.try_for_each(|list| self.drive.write_all_at(&list.0, 0))
        })
    }
}

impl Sample {
    fn of(root: &File) -> io::Result<Self> {
        let space = rustix::fs::fstatvfs(root)?;
        let used_bytes = space.f_blocks.saturating_sub(space.f_bfree) * space.f_frsize;
        Ok(Self { written_bytes: disk::traffic()?.written_sectors * SECTOR_BYTES, used_bytes })
    }

    /// Estimates what has been freed, as all that was used or written and is not used now. That
    /// counts a file which came and went between the samples, but also one that was overwritten.
    fn freed_since(self, earlier: Self) -> u64 {
        let written = self.written_bytes.saturating_sub(earlier.written_bytes);
        (earlier.used_bytes + written).saturating_sub(self.used_bytes)
    }
}

/// The pages that lie wholly within `bytes`, if there are any.
fn whole_pages(bytes: Range<u64>) -> Option<Range<u32>> {
    let start = bytes.start.div_ceil(PAGE_BYTES).try_into().ok()?;
    let end = (bytes.end / PAGE_BYTES).try_into().ok()?;
    (start < end).then_some(start..end)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_page_that_is_partly_used_is_kept() {
        assert_eq!(whole_pages(4096..12288), Some(1..3));
        assert_eq!(whole_pages(1024..11264), Some(1..2));
        assert_eq!(whole_pages(1024..5120), None);
    }

    #[test]
    fn a_file_counts_as_freed_whenever_it_was_written() {
        let earlier = Sample { written_bytes: 50, used_bytes: 1000 };
        let freed =
            |written_bytes, used_bytes| Sample { written_bytes, used_bytes }.freed_since(earlier);
        assert_eq!(freed(50, 700), 300, "an old file was deleted");
        assert_eq!(freed(350, 1000), 300, "a new file was deleted");
        assert_eq!(freed(350, 1300), 0, "a new file was kept");
        assert_eq!(freed(50, 1300), 0, "a new file is only in the cache");
    }
}
