//! Bounds what a sandbox's checkpoints take of its host, which placement does not reserve.

use forkyard_model::Shape;
use forkyard_model::limits::MAX_CHECKPOINT_SIZES;
use forkyard_rpc::pager::ChangedBytes;

pub const TOO_LARGE: &str = "the sandbox's checkpoints grew too large, so the oldest was dropped";

/// How many of a sandbox's oldest checkpoints must be dropped. `totals` has, for each checkpoint
/// from the oldest on, all the bytes that had changed up to it.
///
/// A checkpoint costs at most what was overwritten after it. So the newest costs nothing, and is
/// always kept.
pub fn excess(shape: Shape, totals: &[ChangedBytes]) -> usize {
    let last = totals.last().copied().unwrap_or_default();
    let over =
        |then: u64, now: u64, own: u64| now.saturating_sub(then) > own * MAX_CHECKPOINT_SIZES;
    totals.partition_point(|then| {
        over(then.memory_bytes, last.memory_bytes, shape.memory_bytes())
            || over(then.disk_bytes, last.disk_bytes, shape.disk_bytes())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_newest_are_kept_while_what_lies_between_them_fits() {
        let shape = Shape { vcpus: 1, memory_mib: 2, disk_mib: 8 };
        let dropped = |count: u64, memory_mib: u64, disk_mib: u64| {
            let total = |n: u64| ChangedBytes {
                memory_bytes: (n * memory_mib) << 20,
                disk_bytes: (n * disk_mib) << 20,
            };
            excess(shape, &(1..=count).map(total).collect::<Vec<_>>())
        };
        assert_eq!([dropped(0, 2, 8), dropped(5, 2, 8)], [0, 0]);
        assert_eq!([dropped(7, 2, 0), dropped(6, 0, 8)], [2, 1]);
    }
}
