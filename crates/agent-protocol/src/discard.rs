//! How a guest gives back disk space under a VMM whose disk has no discard request.
//!
//! Such a guest has a second drive, of one page. The agent writes a *list* of its disk's free pages
//! there, and the host drops those pages before the write completes. A list is [`MAGIC`], and then
//! pairs of little-endian `u32`s: the first page of a range, and the page after it.

use std::ops::Range;

/// Names the drive. It is given on the kernel's command line, which makes it a variable of the
/// agent's.
pub const DRIVE: &str = "FORKYARD_DISCARD_DRIVE";

pub const LIST_BYTES: usize = 4096;
pub const RANGES_A_LIST: usize = (LIST_BYTES - MAGIC.len()) / 8;

/// A program that takes the drive for a spare disk, and writes to it, must not erase the real one.
const MAGIC: &[u8; 16] = b"forkyard-discard";

/// Makes a list of the first [`RANGES_A_LIST`] of `ranges`.
pub fn encode(ranges: &[Range<u32>]) -> [u8; LIST_BYTES] {
    let numbers = ranges.iter().flat_map(|range| [range.start, range.end]);
    let mut bytes = MAGIC.iter().copied().chain(numbers.flat_map(u32::to_le_bytes));
    std::array::from_fn(|_| bytes.next().unwrap_or(0))
}

/// Returns a list's ranges, or `None` if `bytes` are not a list for a disk of `pages`.
pub fn decode(bytes: &[u8], pages: u32) -> Option<Vec<Range<u32>>> {
    let body = bytes.strip_prefix(MAGIC).filter(|_| bytes.len() == LIST_BYTES)?;
    let pairs = body.as_chunks::<4>().0.as_chunks::<2>().0.iter();
    let ranges = pairs.map(|[start, end]| u32::from_le_bytes(*start)..u32::from_le_bytes(*end));
    let check =
        |range: Range<u32>| (range.start < range.end && range.end <= pages).then_some(range);
    ranges.filter(|range| *range != (0..0)).map(check).collect()
}

#[test]
fn only_a_whole_list_of_ranges_within_the_disk_is_taken() {
    let full = Vec::from_iter((0..RANGES_A_LIST as u32).map(|at| 2 * at..2 * at + 1));
    assert_eq!(decode(&encode(&full), 1019), Some(full));
    let list = encode(&[0..3, 7..10]);
    assert_eq!(decode(&list, 10), Some(vec![0..3, 7..10]));
    assert_eq!(decode(&list, 9), None);
    assert_eq!(decode(&list[..512], 10), None);
    assert_eq!(decode(&[0; LIST_BYTES], 10), None);
    assert_eq!(decode(&encode(&[0..1, Range { start: 5, end: 4 }]), 10), None);
}
