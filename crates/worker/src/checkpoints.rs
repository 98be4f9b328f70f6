//! Bounds what a sandbox's checkpoints take of its host, which placement does not reserve.

use forkyard_model::Shape;
use forkyard_model::limits::MAX_CHECKPOINT_SIZES;
use forkyard_rpc::pager::Sealed;

pub const TOO_LARGE: &str = "the sandbox's checkpoints grew too large, so the oldest was dropped";

/// How many of the oldest must go, given what had changed before each, oldest first.
///
/// A checkpoint costs at most what was overwritten between it and the next. So the last is free,
/// and is always kept.
pub fn excess(shape: Shape, changes: &[Sealed]) -> usize {
    let allowed = |mib: u32| (u64::from(mib) << 20) * MAX_CHECKPOINT_SIZES;
    let (mut memory_bytes, mut disk_bytes) = (0, 0);
    let too_much = changes.iter().rposition(|changed| {
        memory_bytes += changed.memory_bytes;
        disk_bytes += changed.disk_bytes;
        memory_bytes > allowed(shape.memory_mib) || disk_bytes > allowed(shape.disk_mib)
    });
    too_much.unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_newest_are_kept_while_what_lies_between_them_fits() {
        let shape = Shape { vcpus: 1, memory_mib: 2, disk_mib: 8 };
        let changed =
            |memory: u64, disk: u64| Sealed { memory_bytes: memory << 20, disk_bytes: disk << 20 };
        assert_eq!(excess(shape, &[]), 0);
        assert_eq!(excess(shape, &[changed(2, 8); 5]), 0);
        assert_eq!(excess(shape, &[changed(2, 0); 7]), 2);
        assert_eq!(excess(shape, &[changed(0, 8); 6]), 1);
    }
}
