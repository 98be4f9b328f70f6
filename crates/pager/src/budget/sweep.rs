//! Evicts from the layers the pages that no guest needs.
//!
//! A guest needs a layer's page unless it has a private page in its place, or the page is cold.
//! The pages of a snapshot that is in demand are needed too. The rest are *loose*: those that only
//! checkpoints use, for instance, or that a resumed guest has overwritten. Some loose pages stay,
//! since they make a rollback or the next fork quick, but never so many that guests take more
//! than their sizes.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use forkyard_snapshot_format::Page;
use rangemap::RangeSet;

use super::{Budget, Guest};
use crate::image::Extents;
use crate::layer::{Prefer, Space};
use crate::memory::Backing;

/// Each guest that is not shrunk lets loose pages take up to one in this many parts of its size.
const LOOSE_ONE_IN: u64 = 8;

/// The loose pages of an older layer are evicted in any case.
const LOOSE_FOR: Duration = Duration::from_secs(60);

/// How much a sweep evicts, from the least to the most.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Depth {
    SomeLoose,
    AllLoose,
    /// Of the snapshots in demand, only the working sets stay.
    Templates,
}

/// Pages, by the serial of their layer.
type Pages = HashMap<u64, RangeSet<Page>>;

fn add(pages: &mut Pages, extents: &Extents) {
    for (range, layer) in extents.iter() {
        pages.entry(layer.serial()).or_default().insert(range);
    }
}

impl Budget {
    /// Evicts loose pages, and brings the accounts up to date. The layers with serials in `at_once`
    /// keep no loose page. Returns how many bytes it freed.
    pub(super) fn sweep(&self, depth: Depth, at_once: &HashSet<u64>) -> u64 {
        let mut layers = self.snapshots.layers();
        layers.retain(|layer| layer.space() == Space::Memory);
        let mut needed = Pages::new();
        let mut allowed = 0u64;
        let mut backings = Vec::new();
        for guest in self.guests() {
            guest.vm.forget_freed();
            let Backing { mut extents, cold } = guest.vm.backing();
            let mut backing = Pages::new();
            add(&mut backing, &extents);
            cold.into_iter().for_each(|range| extents.remove(range));
            add(&mut needed, &extents);
            allowed += guest.loose_allowance(&extents);
            backings.push((guest, backing));
        }
        for snapshot in self.snapshots.all().iter().filter(|it| it.is_in_demand()) {
            let memory = &snapshot.image.memory;
            match depth {
                Depth::Templates => {
                    let hot = snapshot.working_set.chunks().into_iter();
                    let hot = hot.flat_map(|chunk| memory.within(chunk.pages()));
                    add(&mut needed, &hot.map(|(range, layer)| (range, layer.clone())).collect());
                }
                _ => add(&mut needed, memory),
            }
        }

        let prefer =
            if depth == Depth::SomeLoose { Prefer::QuickReturn } else { Prefer::QuickRelief };
        let mut spilled_bytes = 0;
        let mut freed = 0;
        // The newest layers are the likeliest to be used again.
        layers.sort_by(|a, b| b.cmp(a));
        for layer in &layers {
            let needed = needed.remove(&layer.serial()).unwrap_or_default();
            let loose = layer.loose_bytes(&needed);
            let may_stay = depth == Depth::SomeLoose
                && layer.age() < LOOSE_FOR
                && !at_once.contains(&layer.serial());
            match allowed.checked_sub(loose) {
                Some(left) if may_stay || loose == 0 => allowed = left,
                _ => freed += layer.evict(&needed, &self.snapshots.spill, prefer),
            }
            if let Err(error) = layer.compact_spill_file(&self.snapshots.spill) {
                tracing::warn!(%error, "cannot rewrite a spill file");
            }
            spilled_bytes += layer.spilled_bytes();
        }
        self.status.lock().spilled_bytes = spilled_bytes;

        let layers: HashMap<_, _> = layers.iter().map(|layer| (layer.serial(), layer)).collect();
        for (guest, backing) in backings {
            let found =
                backing.iter().filter_map(|(serial, it)| Some(layers.get(serial)?.whereabouts(it)));
            let found: Vec<_> = found.collect();
            let mut account = guest.account.lock();
            account.shared_bytes = found.iter().map(|it| it.resident_bytes).sum();
            account.spilled_bytes = found.iter().map(|it| it.spilled_bytes).sum();
        }
        freed
    }
}

impl Guest {
    /// How many bytes of loose pages may stay on this guest's account, if it needs `extents`.
    fn loose_allowance(&self, extents: &Extents) -> u64 {
        let account = self.account.lock();
        let size = self.vm.shape.memory_bytes();
        let in_layers = extents.layers().values().sum::<usize>() as u64 * forkyard_sys::PAGE_BYTES;
        let unused = size.saturating_sub(account.resident.private_bytes + in_layers);
        if account.idleness.is_shrunk() { 0 } else { unused.min(size / LOOSE_ONE_IN) }
    }
}
