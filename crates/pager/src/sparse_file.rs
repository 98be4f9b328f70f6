use std::fs::File;
use std::io;
use std::ops::Range;

use forkyard_snapshot_format::{PAGE_BYTES, Page, offset_of};
use rustix::fs::{SeekFrom, seek};
use rustix::io::Errno;

/// The runs of the first `pages` of a sparse file that are not holes.
pub fn written_pages(file: &File, pages: Page) -> io::Result<Vec<Range<Page>>> {
    let page = |offset: u64| (offset / PAGE_BYTES as u64).min(pages.into()) as Page;
    let (mut runs, mut end) = (Vec::new(), 0);
    while end < pages {
        let start = match seek(file, SeekFrom::Data(offset_of(end))) {
            Err(Errno::NXIO) => break,
            start => start?,
        };
        // Its writer may be hostile, and changing it meanwhile.
        let hole = seek(file, SeekFrom::Hole(start))?.max(start + 1);
        end = page(hole.next_multiple_of(PAGE_BYTES as u64));
        runs.extend(Some(page(start)..end).filter(|run| !run.is_empty()));
    }
    Ok(runs)
}
