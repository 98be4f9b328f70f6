//! Decides when the background thread trims the disk and drops the cache.
//!
//! Only the disk's traffic can make either necessary, so an idle guest reads one counter in each
//! period and does nothing else.

use std::time::Duration;

use super::disk::Traffic;

pub const PERIOD: Duration = Duration::from_secs(5);

/// A guest is idle once it has used less than this in each of `IDLE_PERIODS` periods. That is well
/// before the pager shrinks it.
const IDLE_CPU_TIME: Duration = Duration::from_millis(250);
const IDLE_PERIODS: u32 = 2;

#[derive(Default)]
pub struct Schedule {
    traffic: Traffic,
    was_written: bool,
    cache_may_have_grown: bool,
    cpu_time: Duration,
    idle_periods: u32,
}

pub struct Due {
    pub trim: bool,
    pub drop_cache: bool,
}

impl Schedule {
    /// Says what is due at the end of a period. Both arguments are totals since the boot.
    pub fn next(&mut self, traffic: Traffic, cpu_time: impl FnOnce() -> Duration) -> Due {
        let is_written = traffic.written_sectors != self.traffic.written_sectors;
        // Blocks become free just after the write that commits their deletion, so one trim may come
        // too early.
        let trim = is_written || self.was_written;
        self.was_written = is_written;
        self.cache_may_have_grown |= traffic != self.traffic;
        self.traffic = traffic;

        if self.cache_may_have_grown {
            let before = std::mem::replace(&mut self.cpu_time, cpu_time());
            let is_idle = self.cpu_time.saturating_sub(before) < IDLE_CPU_TIME;
            self.idle_periods = if is_idle { self.idle_periods + 1 } else { 0 };
        }
        let drop_cache = self.idle_periods == IDLE_PERIODS;
        if drop_cache {
            self.cache_may_have_grown = false;
            self.idle_periods = 0;
        }
        Due { trim, drop_cache }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Takes the sectors read, the sectors written and the seconds of work by the end of each
    /// period. Returns the periods that end with a trim, and those that end with a drop.
    fn work(periods: &[(u64, u64, u64)]) -> (Vec<usize>, Vec<usize>) {
        let mut schedule = Schedule::default();
        let mut trims = Vec::new();
        let mut drops = Vec::new();
        for (period, &(read_sectors, written_sectors, seconds)) in periods.iter().enumerate() {
            let traffic = Traffic { read_sectors, written_sectors };
            let due = schedule.next(traffic, || Duration::from_secs(seconds));
            trims.extend(due.trim.then_some(period));
            drops.extend(due.drop_cache.then_some(period));
        }
        (trims, drops)
    }

    #[test]
    fn a_guest_that_only_reads_is_never_trimmed_and_drops_its_cache_once() {
        assert_eq!(work(&[(9, 0, 1); 8]), (vec![], vec![2]));
    }

    #[test]
    fn a_busy_guest_keeps_its_cache_but_is_trimmed_twice_after_a_write() {
        let periods = [(9, 0, 1), (9, 8, 2), (9, 8, 2), (9, 8, 3), (9, 8, 3), (9, 8, 4)];
        assert_eq!(work(&periods), (vec![1, 2], vec![]));
    }

    #[test]
    fn a_guest_with_no_new_traffic_does_not_even_measure_its_load() {
        let due = Schedule::default().next(Traffic::default(), || panic!("it was measured"));
        assert!(!due.trim && !due.drop_cache);
    }
}
