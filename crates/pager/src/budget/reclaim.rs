//! Makes room: from idle guests in any case, and from the fullest ones under pressure.

use std::cmp::Reverse;
use std::collections::HashSet;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use forkyard_snapshot_format::Page;
use tokio::runtime::Handle;

use super::idleness::Sample;
use super::sweep::Depth;
use super::{Budget, Guest};
use crate::error::Error;
use crate::stats;

const TICK: Duration = Duration::from_millis(500);

/// A sweep is due when the memory in use has changed by this much, or after [`UPKEEP_EVERY`].
const SWEEP_AFTER_BYTES: u64 = 8 << 20;
/// Without pressure, sweeps take at most one in this many parts of a processor.
const SWEEPS_ONE_IN: u32 = 20;
const UPKEEP_EVERY: Duration = Duration::from_secs(10);

/// Idleness is sampled this many times in `shrink_after`, within these bounds.
const SAMPLES: u32 = 6;
const SAMPLE_EVERY: Range<Duration> = Duration::from_secs(1)..Duration::from_secs(5);

/// Idle guests are shrunk for this long at most before their pages are evicted.
const LONGEST_ROUND: Duration = Duration::from_secs(2);

/// Pressure takes a busy guest's memory one of this many parts at a time.
const PARTS: u32 = 4;

/// Less than this is no progress, and with less room than this the spill files count as full.
const LITTLE_BYTES: u64 = 4 << 20;

/// How long the worker counts as under pressure after it has taken memory from a busy guest.
pub const PRESSURE_LASTS: Duration = Duration::from_secs(5);

pub struct Reclaimer {
    budget: Arc<Budget>,
    next_sample: Instant,
    next_upkeep: Instant,
    earliest_sweep: Instant,
    used_at_sweep: u64,
}

impl Guest {
    fn sample(&self) -> Sample {
        Sample {
            at: Instant::now(),
            processor_time: self.vm.brake.processor_time(),
            resident_bytes: self.vm.brake.resident().total_bytes(),
        }
    }
}

fn warn(guest: &Guest, error: &Error) {
    tracing::warn!(vm = %guest.id, error = forkyard_rpc::chain(error), "cannot shrink a guest");
}

impl Reclaimer {
    pub fn new(budget: Arc<Budget>) -> Self {
        let now = Instant::now();
        Self { budget, next_sample: now, next_upkeep: now, earliest_sweep: now, used_at_sweep: 0 }
    }

    pub fn run(mut self, runtime: &Handle) {
        let _in_runtime = runtime.enter();
        loop {
            self.sample();
            let reading = self.budget.measure();
            if reading.room < self.budget.margin() {
                // The watcher wakes this thread at each look, so a round that fails must sleep.
                if !self.relieve() {
                    std::thread::sleep(TICK);
                }
                self.upkeep();
                continue;
            }
            self.budget.status.lock().shortage = None;
            let shrunk_layers = self.shrink_idle_guests();
            let began = Instant::now();
            let has_changed = reading.used.abs_diff(self.used_at_sweep) > SWEEP_AFTER_BYTES;
            let is_due = self.upkeep() || has_changed && began >= self.earliest_sweep;
            if is_due || !shrunk_layers.is_empty() {
                // The time that eviction takes is no reason to let loose pages pile up.
                if self.budget.sweep(Depth::SomeLoose, &shrunk_layers) < LITTLE_BYTES {
                    self.earliest_sweep = began + began.elapsed() * SWEEPS_ONE_IN;
                }
                self.used_at_sweep = self.budget.measure().used;
            }
            std::thread::park_timeout(TICK);
        }
    }

    fn sample(&mut self) {
        if Instant::now() >= self.next_sample {
            let every = self.budget.limits.shrink_after.map_or(Duration::MAX, |it| it / SAMPLES);
            self.next_sample = Instant::now() + every.clamp(SAMPLE_EVERY.start, SAMPLE_EVERY.end);
            for guest in self.budget.guests() {
                let sample = guest.sample();
                let mut account = guest.account.lock();
                match account.waiting_since {
                    None => account.idleness.observe(sample),
                    Some(_) => account.idleness = Default::default(),
                }
            }
        }
    }

    /// Gives back the page cache that is not in use, if it is time to. Returns whether it was.
    fn upkeep(&mut self) -> bool {
        let is_due = Instant::now() >= self.next_upkeep;
        if is_due {
            self.next_upkeep = Instant::now() + UPKEEP_EVERY;
            self.budget.snapshots.cache.age_page_cache();
            self.budget.snapshots.layers().iter().for_each(|layer| layer.age_page_cache());
            self.budget.guests().iter().for_each(|guest| guest.vm.disk.age_page_cache());
        }
        is_due
    }

    /// Returns the serials of the shrunk guests' layers.
    fn shrink_idle_guests(&self) -> HashSet<u64> {
        let mut layers = HashSet::new();
        let Some(shrink_after) = self.budget.limits.shrink_after else { return layers };
        let began = Instant::now();
        for guest in self.budget.guests().iter().take_while(|_| began.elapsed() < LONGEST_ROUND) {
            let is_due = guest.account.lock().idleness.is_due(shrink_after);
            // On a crowded host, a busy guest may get too little processor time to show it.
            if is_due && !guest.vm.is_being_captured() && !guest.vm.brake.is_runnable() {
                layers.extend(self.shrink_whole(guest, "idle").1);
                layers.extend(guest.vm.layers());
            }
        }
        layers
    }

    /// Returns about how many bytes the guest gave up, and the layers that have its emulator's code.
    fn shrink_whole(&self, guest: &Guest, cause: &'static str) -> (u64, Vec<u64>) {
        let Some(taken) = self.shrink(guest, 0..guest.vm.pages(), cause) else {
            return Default::default();
        };
        let code =
            self.can_spill().then(|| guest.vm.shrink_emulator().inspect_err(|it| warn(guest, it)));
        let sample = guest.sample();
        guest.account.lock().idleness.count_shrink(sample);
        (taken, code.and_then(Result::ok).unwrap_or_default())
    }

    /// Pages that cannot be spilled would only move from a VMM into a layer.
    fn can_spill(&self) -> bool {
        self.budget.snapshots.spill.room_bytes() >= LITTLE_BYTES
    }

    /// Returns about how many bytes the guest gave up, or `None` if it cannot be shrunk just now.
    fn shrink(&self, guest: &Guest, within: Range<Page>, cause: &'static str) -> Option<u64> {
        let vm = &guest.vm;
        let taken = vm
            .shrink(within, self.can_spill())
            .inspect_err(|it| warn(guest, it))
            .unwrap_or(Some(0));
        metrics::counter!(stats::SHRINKS, "cause" => cause)
            .increment(taken.is_some_and(|it| it > 0).into());
        taken
    }

    /// Frees memory until there is the margin and half as much again, the cheapest first. Returns
    /// whether it got anywhere.
    fn relieve(&self) -> bool {
        let budget = &self.budget;
        let lacking = || (budget.margin() * 3 / 2 - budget.measure().room).max(0).unsigned_abs();
        let sweep = |depth| budget.sweep(depth, &HashSet::new());
        let mut freed = sweep(Depth::AllLoose);
        if lacking() > 0 && self.squeeze(lacking()) > 0 {
            freed += sweep(Depth::AllLoose);
        }
        if freed < LITTLE_BYTES && lacking() > 0 {
            freed += sweep(Depth::Templates);
        }
        let is_stuck = freed < LITTLE_BYTES;
        let why = match self.can_spill() {
            true => "none of what is in use can be spilled to disk",
            false => "the space for spilling it to disk is full",
        };
        let shortage = (is_stuck && budget.measure().room < 0).then_some(why);
        let before = std::mem::replace(&mut budget.status.lock().shortage, shortage);
        if let (None, Some(why)) = (before, shortage) {
            tracing::warn!(why, "short of memory, so guests that grow must wait");
        }
        !is_stuck
    }

    /// Shrinks guests until they have given up `wanted` bytes: first the idle ones, and then the
    /// fullest. Returns about how much they gave up.
    fn squeeze(&self, wanted: u64) -> u64 {
        let is_newly_idle = |guest: &Guest| {
            let idleness = &guest.account.lock().idleness;
            !idleness.time().is_zero() && !idleness.is_shrunk()
        };
        let mut guests = self.budget.guests();
        guests.sort_by_cached_key(|it| Reverse((is_newly_idle(it), it.holding().fullness())));
        let mut taken = 0;
        for guest in &guests {
            if taken < wanted && is_newly_idle(guest) {
                taken += self.shrink_whole(guest, "pressure").0;
                continue;
            }
            for _ in 0..PARTS {
                if taken < wanted {
                    taken += self.take_part(guest);
                }
            }
        }
        taken
    }

    fn take_part(&self, guest: &Guest) -> u64 {
        let mut account = guest.account.lock();
        // A guest that was shrunk may have woken since it was last sampled.
        if account.idleness.is_shrunk()
            && !account.idleness.has_grown_to(account.resident.total_bytes())
        {
            return 0;
        }
        account.parts_taken = (account.parts_taken + 1) % PARTS;
        let length = guest.vm.pages().div_ceil(PARTS);
        let start = account.parts_taken * length;
        drop(account);
        let part = start..guest.vm.pages().min(start + length);
        let taken = self.shrink(guest, part, "pressure").unwrap_or(0);
        if taken > 0 {
            self.budget.status.lock().squeezed_at = Some(Instant::now());
        }
        taken
    }
}
