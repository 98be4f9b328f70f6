//! Finds the pages that another process has written, from `/proc/PID/pagemap`.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use crate::PAGE_BYTES;

const PRESENT: u64 = 1 << 63;
const SWAPPED: u64 = 1 << 62;
const FILE_BACKED: u64 = 1 << 61;
const WRITE_PROTECTED: u64 = 1 << 57;

const ENTRY_BYTES: usize = 8;
const ENTRIES_A_READ: u32 = 8192;

pub struct Pagemap(File);

impl Pagemap {
    pub fn of(pid: i32) -> io::Result<Self> {
        File::open(format!("/proc/{pid}/pagemap")).map(Self)
    }

    /// The runs of pages, counted from `address`, that the process holds privately and that
    /// userfaultfd does not write-protect.
    pub fn dirty(&self, address: u64, pages: u32) -> io::Result<Vec<Range<u32>>> {
        let mut runs: Vec<Range<u32>> = Vec::new();
        let mut buffer = vec![0; ENTRIES_A_READ as usize * ENTRY_BYTES];
        for first in (0..pages).step_by(ENTRIES_A_READ as usize) {
            let entries = &mut buffer[..ENTRIES_A_READ.min(pages - first) as usize * ENTRY_BYTES];
            let offset = (address / PAGE_BYTES + u64::from(first)) * ENTRY_BYTES as u64;
            self.0.read_exact_at(entries, offset)?;
            for (page, entry) in (first..).zip(entries.as_chunks().0) {
                let entry = u64::from_ne_bytes(*entry);
                if entry & (PRESENT | SWAPPED) == 0 || entry & (FILE_BACKED | WRITE_PROTECTED) != 0
                {
                    continue;
                }
                match runs.last_mut() {
                    Some(run) if run.end == page => run.end += 1,
                    _ => runs.push(page..page + 1),
                }
            }
        }
        Ok(runs)
    }
}
