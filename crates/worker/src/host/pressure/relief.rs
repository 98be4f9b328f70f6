//! Decides when a worker has been short of memory for long enough to have sandboxes moved off it,
//! and which it names to the leader.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::time::{Duration, Instant};

use forkyard_catalog::MAX_NAMED_TO_MOVE;
use forkyard_model::SandboxId;
use forkyard_rpc::pager::Usage;

use super::room::{Guest, Reading};

/// The strain at which sandboxes are named. Each measurement under pressure adds one, and each
/// without takes one away, so pressure that lifts for a moment still counts.
const STRAINED: u32 = 60;
/// Strain rises no higher, so moves stop within a few seconds of relief.
const MAX_STRAIN: u32 = STRAINED + 5;
/// A shortage keeps guests waiting, so it adds this much.
const SHORTAGE_STRAIN: u32 = 6;

/// How long one list stands. The leader moves only a few from each list, so the worker has this
/// long to see whether they were enough.
const ROUND: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct Relief {
    strain: u32,
    named: Vec<(SandboxId, u64)>,
    named_at: Option<Instant>,
}

impl Relief {
    /// Call this once for each measurement.
    pub fn sandboxes_to_move(&mut self, reading: &Reading, now: Instant) -> Vec<(SandboxId, u64)> {
        let Some(usage) = &reading.usage else { return Vec::new() };
        self.strain = match (&usage.shortage, usage.under_pressure) {
            (Some(_), _) => self.strain + SHORTAGE_STRAIN,
            (None, true) => self.strain + 1,
            (None, false) => self.strain.saturating_sub(1),
        }
        .min(MAX_STRAIN);
        if self.strain < STRAINED {
            return Vec::new();
        }
        if self.named_at.is_none_or(|at| now - at >= ROUND) {
            self.named = heaviest(&reading.guests, usage);
            self.named_at = Some(now);
            tracing::warn!(sandboxes = self.named.len(), "short of memory, so asking for moves");
        }
        self.named.clone()
    }
}

/// A move drops a sandbox's checkpoints, so one that has any is named last, and only in a shortage,
/// in which it might otherwise fail.
fn heaviest(guests: &[Guest], usage: &Usage) -> Vec<(SandboxId, u64)> {
    let vms: HashMap<_, _> = usage.vms.iter().map(|it| (it.vm, it)).collect();
    let movable = guests.iter().filter(|it| !it.has_checkpoints || usage.shortage.is_some());
    let weighed = movable.filter_map(|guest| {
        let vm = vms.get(&guest.vm?)?;
        // An idle guest has no use for its pages in layers, so moving it frees little.
        let in_layers = if vm.shrunk { 0 } else { vm.shared_bytes + vm.spilled_bytes };
        Some((guest, (vm.private_bytes + in_layers).min(guest.shape.memory_bytes())))
    });
    let mut weighed: Vec<_> = weighed.collect();
    weighed.sort_by_key(|(guest, bytes)| (guest.has_checkpoints, Reverse(*bytes)));
    let named = weighed.into_iter().take(MAX_NAMED_TO_MOVE);
    named.map(|(guest, bytes)| (guest.sandbox.clone(), bytes)).collect()
}

#[cfg(test)]
mod tests {
    use super::super::room::tests::{MIB, reading};
    use super::*;

    fn names(named: Vec<(SandboxId, u64)>) -> String {
        named.iter().map(|(sandbox, _)| sandbox.as_str()).collect()
    }

    /// How many measurements it takes until the worker starts, or stops, naming sandboxes.
    fn measurements_until(relief: &mut Relief, reading: &Reading, names_any: bool) -> Option<u32> {
        let now = Instant::now();
        (1..1000).find(|_| relief.sandboxes_to_move(reading, now).is_empty() != names_any)
    }

    #[test]
    fn only_a_worker_that_stays_short_names_sandboxes() {
        let calm = reading(&[500], |_| {});
        let pressed = reading(&[500], |usage| usage.under_pressure = true);
        let short = reading(&[500], |usage| usage.shortage = Some(String::new()));
        assert_eq!(measurements_until(&mut Relief::default(), &calm, true), None);
        assert_eq!(measurements_until(&mut Relief::default(), &short, true), Some(10));

        let mut relief = Relief::default();
        assert_eq!(measurements_until(&mut relief, &pressed, true), Some(60));
        assert_eq!(measurements_until(&mut relief, &pressed, false), None);
        assert_eq!(measurements_until(&mut relief, &calm, false), Some(6));
    }

    #[test]
    fn a_list_stands_for_a_round() {
        let mut relief = Relief { strain: MAX_STRAIN, ..Relief::default() };
        let now = Instant::now();
        let mut name = |private_mib: &[u64], after| {
            let pressed = reading(private_mib, |usage| usage.under_pressure = true);
            names(relief.sandboxes_to_move(&pressed, now + after))
        };
        assert_eq!(name(&[100, 200], Duration::ZERO), "s1s0");
        assert_eq!(name(&[100], ROUND / 2), "s1s0");
        assert_eq!(name(&[100], ROUND), "s0");
    }

    #[test]
    fn busy_guests_come_first_and_checkpoints_are_given_up_only_in_a_shortage() {
        let order = |shortage| {
            let mut reading = reading(&[40, 50, 300, 900], |usage| {
                usage.shortage = shortage;
                usage.vms[0].spilled_bytes = 600 * MIB;
                usage.vms[1].spilled_bytes = 900 * MIB;
                usage.vms[1].shrunk = true;
            });
            reading.guests[3].has_checkpoints = true;
            names(heaviest(&reading.guests, &reading.usage.unwrap()))
        };
        assert_eq!(order(None), "s0s2s1");
        assert_eq!(order(Some(String::new())), "s0s2s1s3");
    }
}
