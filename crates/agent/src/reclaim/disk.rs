//! The root disk's free blocks.
//!
//! The agent trims rather than mounting with `discard`. A trim covers many small deletions with a
//! few requests, and it has finished when it returns, which a flush needs.

use std::fs::{self, File};
use std::io;

use super::discard_drive;

const STATISTICS: &str = "/sys/block/vda/stat";

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Traffic {
    pub read_sectors: u64,
    pub written_sectors: u64,
}

/// Discards the free blocks of each block group in which a deletion has been committed since the
/// last trim. It writes nothing. A guest that has a [`discard_drive`] uses that instead.
pub fn trim(is_flush: bool) -> io::Result<()> {
    discard_drive::pass_if_due(is_flush)
        .unwrap_or_else(|| forkyard_sys::guest::trim(&File::open("/")?))
}

pub fn traffic() -> io::Result<Traffic> {
    parse(&fs::read_to_string(STATISTICS)?).ok_or(io::ErrorKind::InvalidData.into())
}

fn parse(statistics: &str) -> Option<Traffic> {
    let field = |index| statistics.split_whitespace().nth(index)?.parse().ok();
    Some(Traffic { read_sectors: field(2)?, written_sectors: field(6)? })
}

#[test]
fn discards_are_not_traffic() {
    let statistics =
        "  700  12  61234  340  25  9  272  18  0  400  360  31  0  7340032  2  3  1\n";
    assert_eq!(parse(statistics), Some(Traffic { read_sectors: 61234, written_sectors: 272 }));
    assert_eq!(parse("700 12 61234"), None);
}
