//! Finds the data in a sparse file.

use std::fs::File;
use std::io;
use std::ops::Range;

use forkyard_snapshot_format::{PAGE_BYTES, Page, offset_of};
use rustix::fs::{SeekFrom, seek};
use rustix::io::Errno;

/// Returns the runs of pages that are not holes, among the first `pages` of `file`.
pub fn written_pages(file: &File, pages: Page) -> io::Result<Vec<Range<Page>>> {
    let page = |offset: u64| (offset / PAGE_BYTES as u64).min(pages.into()) as Page;
    let mut runs = Vec::new();
    let mut end = 0;
    while end < pages {
        let start = match seek(file, SeekFrom::Data(offset_of(end))) {
            Err(Errno::NXIO) => break,
            start => start?,
        };
        // The file's writer may be hostile, and may be changing it meanwhile.
        let hole = seek(file, SeekFrom::Hole(start))?.max(start + 1);
        end = page(hole.next_multiple_of(PAGE_BYTES as u64));
        runs.extend(Some(page(start)..end).filter(|run| !run.is_empty()));
    }
    Ok(runs)
}
