//! Readings of the host's processors and disk.

use std::sync::LazyLock;

pub fn cores() -> usize {
    static CORES: LazyLock<usize> =
        LazyLock::new(|| std::thread::available_parallelism().map_or(1, Into::into));
    *CORES
}

/// The free space on the disk that has `path`. Space that cannot be measured is taken to be plenty.
pub fn free_disk_bytes(path: &str) -> u64 {
    rustix::fs::statvfs(path).map_or(u64::MAX, |disk| disk.f_bavail * disk.f_frsize)
}
