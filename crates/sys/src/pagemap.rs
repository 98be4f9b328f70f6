//! Finds the pages that another process has written, from `/proc/PID/pagemap`.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;

use linux_raw_sys::general::{
    PAGE_IS_PRESENT, PAGE_IS_SWAPPED, PAGE_IS_WRITTEN, page_region, pm_scan_arg,
};
use rustix::ioctl::opcode;

use crate::PAGE_BYTES;

const PRESENT: u64 = 1 << 63;
const SWAPPED: u64 = 1 << 62;
const FILE_BACKED: u64 = 1 << 61;
const WRITE_PROTECTED: u64 = 1 << 57;

const ENTRY_BYTES: usize = 8;
const ENTRIES_A_READ: u32 = 8192;

const PAGEMAP_SCAN: u32 = opcode::read_write::<pm_scan_arg>(b'f', 16);
const REGIONS_A_SCAN: usize = 512;
/// Reading this many more entries costs about what another read does.
const GAP_PAGES: u32 = 64;

pub struct Pagemap(File);

impl Pagemap {
    pub fn of(pid: i32) -> io::Result<Self> {
        File::open(format!("/proc/{pid}/pagemap")).map(Self)
    }

    /// Stretches of `pages`, counted from `address`, outside of which no page is dirty.
    ///
    /// This reads page tables alone, and so is ten times as quick as [`Self::dirty`], which looks at
    /// each page too. Before Linux 6.7 it rules nothing out.
    pub fn unprotected(&self, address: u64, pages: u32) -> io::Result<Vec<Range<u32>>> {
        let mut stretches: Vec<Range<u32>> = Vec::new();
        let mut regions = [page_region { start: 0, end: 0, categories: 0 }; REGIONS_A_SCAN];
        let mut start = address;
        let end = address + u64::from(pages) * PAGE_BYTES;
        while start < end {
            let mut scan = pm_scan_arg {
                size: size_of::<pm_scan_arg>() as u64,
                flags: 0,
                start,
                end,
                walk_end: 0,
                vec: regions.as_mut_ptr() as u64,
                vec_len: REGIONS_A_SCAN as u64,
                max_pages: 0,
                category_inverted: 0,
                category_mask: PAGE_IS_WRITTEN.into(),
                category_anyof_mask: (PAGE_IS_PRESENT | PAGE_IS_SWAPPED).into(),
                return_mask: PAGE_IS_WRITTEN.into(),
            };
            // SAFETY: the request takes this structure, and writes at most `vec_len` regions.
            let found = unsafe { libc::ioctl(self.0.as_raw_fd(), PAGEMAP_SCAN.into(), &mut scan) };
            let Ok(found) = usize::try_from(found) else {
                let error = io::Error::last_os_error();
                let is_unknown = error.raw_os_error() == Some(libc::ENOTTY);
                return if is_unknown {
                    Ok(std::iter::once(0..pages).collect())
                } else {
                    Err(error)
                };
            };
            for region in &regions[..found] {
                let [first, past] =
                    [region.start, region.end].map(|at| ((at - address) / PAGE_BYTES) as u32);
                match stretches.last_mut() {
                    Some(last) if first <= last.end + GAP_PAGES => last.end = last.end.max(past),
                    _ => stretches.push(first..past),
                }
            }
            start = scan.walk_end;
        }
        Ok(stretches)
    }

    /// The runs of `pages`, counted from `address`, that are private to the process and that
    /// userfaultfd does not write-protect.
    pub fn dirty(&self, address: u64, pages: Range<u32>) -> io::Result<Vec<Range<u32>>> {
        self.runs(address, pages, |entry| {
            entry & (PRESENT | SWAPPED) != 0 && entry & (FILE_BACKED | WRITE_PROTECTED) == 0
        })
    }

    /// The runs of `pages` that are in memory, and private to the process.
    pub fn private(&self, address: u64, pages: Range<u32>) -> io::Result<Vec<Range<u32>>> {
        self.runs(address, pages, |entry| entry & (PRESENT | FILE_BACKED) == PRESENT)
    }

    /// The runs of `pages` that are in memory, private to the process, and write-protected.
    pub fn clean(&self, address: u64, pages: Range<u32>) -> io::Result<Vec<Range<u32>>> {
        self.runs(address, pages, |entry| {
            entry & (PRESENT | FILE_BACKED | WRITE_PROTECTED) == PRESENT | WRITE_PROTECTED
        })
    }

    /// The runs of `pages` that are neither in memory nor swapped out.
    pub fn absent(&self, address: u64, pages: Range<u32>) -> io::Result<Vec<Range<u32>>> {
        self.runs(address, pages, |entry| entry & (PRESENT | SWAPPED) == 0)
    }

    fn runs(
        &self,
        address: u64,
        pages: Range<u32>,
        is_wanted: impl Fn(u64) -> bool,
    ) -> io::Result<Vec<Range<u32>>> {
        let mut runs: Vec<Range<u32>> = Vec::new();
        let mut buffer = vec![0; pages.len().min(ENTRIES_A_READ as usize) * ENTRY_BYTES];
        for first in pages.clone().step_by(ENTRIES_A_READ as usize) {
            let count = ENTRIES_A_READ.min(pages.end - first) as usize;
            let entries = &mut buffer[..count * ENTRY_BYTES];
            let offset = (address / PAGE_BYTES + u64::from(first)) * ENTRY_BYTES as u64;
            self.0.read_exact_at(entries, offset)?;
            for (page, entry) in (first..).zip(entries.as_chunks().0) {
                if !is_wanted(u64::from_ne_bytes(*entry)) {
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
