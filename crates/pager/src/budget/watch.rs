//! Brakes the guests that grow while there is no room.
//!
//! Once the room is gone, guests are living on the worker's reserve. Those over their shares wait
//! at once. The others may use half of the reserve before they wait too. A guest that is being
//! captured may use three quarters, since a pause is how it gets out.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::thread::Thread;
use std::time::{Duration, Instant};

use super::shares::{Holding, fair_fullness};
use super::{Budget, Guest, signed};
use crate::error::Error;
use crate::{outage, stats};

/// The watcher looks again before guests could take half of what is left, at this rate a processor.
const BYTES_A_SECOND: f64 = (2u64 << 30) as f64;
const SHORTEST_WAIT: Duration = Duration::from_millis(10);
const LONGEST_WAIT: Duration = Duration::from_secs(1);

/// An idle guest's kernel touches a few new pages now and then, which is no reason to stop it.
const SLACK_BYTES: u64 = 1 << 20;

impl Guest {
    pub(super) fn holding(&self) -> Holding {
        Holding { bytes: self.account.lock().held_bytes(), size: self.vm.shape.memory_bytes() }
    }

    /// Notes what the VMM has in memory, and returns whether it has grown since the room ran out.
    fn has_grown(&self) -> bool {
        let mut account = self.account.lock();
        let bytes = account.resident.total_bytes();
        let least = account.least_bytes.map_or(bytes, |least| least.min(bytes));
        account.least_bytes = Some(least);
        account.waiting_since.is_some() || bytes > least + SLACK_BYTES || self.vm.is_being_copied()
    }

    fn set_waiting(&self, waits: bool) {
        let since = &mut self.account.lock().waiting_since;
        if since.is_some() != waits {
            *since = waits.then(Instant::now);
            metrics::counter!(stats::MEMORY_WAITS).increment(waits.into());
        }
        self.vm.brake.apply(waits);
    }
}

impl Budget {
    pub(super) fn watch(&self, reclaimer: &Thread) {
        let processors = std::thread::available_parallelism().map_or(1, usize::from);
        let reserve = signed(self.limits.reserve_bytes);
        loop {
            let room = self.measure().room;
            let is_tight = room < self.margin();
            self.snapshots.spill.is_wanted.store(is_tight, Ordering::Relaxed);
            if is_tight {
                reclaimer.unpark();
            }
            let guests = self.guests();
            if room < 0 {
                self.brake(&guests, room.unsigned_abs());
            } else {
                for guest in guests {
                    guest.set_waiting(false);
                    guest.account.lock().least_bytes = None;
                }
            }
            let seconds = (room + reserve).max(0) as f64 / 2.0 / BYTES_A_SECOND / processors as f64;
            std::thread::sleep(Duration::from_secs_f64(seconds).clamp(SHORTEST_WAIT, LONGEST_WAIT));
        }
    }

    fn brake(&self, guests: &[Arc<Guest>], excess: u64) {
        let fair = fair_fullness(guests.iter().map(|it| it.holding()).collect(), excess);
        let quarter = self.limits.reserve_bytes / 4;
        for guest in guests {
            let allowed = if guest.vm.is_being_captured() {
                3 * quarter
            } else if guest.holding().fullness() <= fair {
                2 * quarter
            } else {
                0
            };
            guest.set_waiting(guest.has_grown() && excess > allowed);
        }
        let is_overdue = |guest: &Arc<Guest>| {
            guest.account.lock().waiting_since.is_some_and(|it| it.elapsed() > outage::LONGEST)
        };
        if guests.iter().any(is_overdue) {
            self.fail_the_fullest(guests);
        }
    }

    /// The fullest guest may not be one that waits, since it may have stopped growing. The others
    /// begin their waits anew, so that a host which other programs have filled loses few guests.
    fn fail_the_fullest(&self, guests: &[Arc<Guest>]) {
        let why = self.status.lock().shortage.unwrap_or("it cannot free any in time");
        let error = Error::Lost(format!(
            "its worker has been short of memory for {} minutes, and it was the furthest over its \
             share: {why}",
            outage::LONGEST.as_secs() / 60
        ));
        let fullest = guests.iter().max_by_key(|guest| guest.holding().fullness());
        fullest.inspect(|guest| guest.vm.failure.raise(&error));
        for guest in guests {
            guest.account.lock().waiting_since.iter_mut().for_each(|since| *since = Instant::now());
        }
    }
}
