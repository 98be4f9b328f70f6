//! What a lineage keeps in the store, whatever its guest writes.

use std::collections::BTreeSet;
use std::sync::Arc;

use forkyard_model::{LayerId, LayerUse};
use forkyard_snapshot_format::{CHUNK_BYTES, PAGE_BYTES};
use forkyard_store::Name;

use super::guest::{DISK_BYTES, Guest, MEMORY_BYTES, Region, SHAPE, TestSnapshot};
use super::{block_on, eventually};
use crate::image::merge::Merge;
use crate::layer::{Prefer, Space};

const MIB: usize = 1 << 20;

fn noise(bytes: usize) -> Vec<u8> {
    let mut noise = vec![0; bytes];
    rand::fill(&mut noise[..]);
    noise
}

/// Rewrites memory and disk, except for the first `skipped` pages of each chunk.
fn rewrite(guest: &mut Guest, skipped: usize) {
    let skipped = skipped * PAGE_BYTES;
    let bytes = noise(MEMORY_BYTES);
    for chunk in (0..MEMORY_BYTES).step_by(CHUNK_BYTES) {
        let bytes = &bytes[chunk + skipped..chunk + CHUNK_BYTES];
        guest.write(chunk + skipped, bytes);
        if chunk < DISK_BYTES {
            guest.write_disk(chunk + skipped, bytes);
        }
    }
}

fn save(region: &Region, guest: &Guest) -> (TestSnapshot, Vec<LayerUse>) {
    guest.vm.plan_compaction(Some(Vec::new()));
    let snapshot = guest.capture();
    let layers = block_on(async {
        guest.vm.start_compaction(snapshot.id);
        region.hosts[guest.host].publish(snapshot.id).await
    });
    (snapshot, layers.unwrap())
}

#[track_caller]
fn assert_at_most_twice(layers: &[LayerUse], live_bytes: usize) {
    let stored: u64 = layers.iter().map(|layer| layer.stored_bytes).sum();
    assert!(stored as usize <= 2 * live_bytes + 4 * MIB, "{stored} for {live_bytes}");
}

fn ids(layers: &[LayerUse]) -> BTreeSet<LayerId> {
    layers.iter().map(|layer| layer.id).collect()
}

#[test]
fn saves_that_each_leave_a_page_of_every_chunk_stay_small_and_need_no_older_object() {
    let region = Region::new();
    let mut guest = region.boot();
    let mut stored = BTreeSet::new();
    for skipped in 0..16 {
        rewrite(&mut guest, skipped);
        let (snapshot, layers) = save(&region, &guest);
        assert_at_most_twice(&layers, MEMORY_BYTES + DISK_BYTES);
        guest.await_copies();
        region.release(&snapshot);
        eventually("the host uses only the last save's layers", || {
            // The VM may then map pages of a merged layer that only the store has.
            region.evict(0, Prefer::QuickRelief);
            ids(&block_on(async { region.hosts[0].in_use() }).only_layers) == ids(&layers)
        });
        let older = std::mem::replace(&mut stored, ids(&layers));
        let dead: Vec<_> = older.difference(&stored).copied().map(Name::Layer).collect();
        block_on(region.hosts[0].store.delete(&dead)).unwrap();
        region.hosts[0].cache.evict(&Vec::from_iter(older));
        region.evict(0, Prefer::QuickRelief);
        region.child(1, &snapshot).check_and_close();
    }
    guest.check_and_close();
}

#[test]
fn a_snapshot_leaves_out_the_waste_of_layers_that_checkpoints_still_use() {
    let region = Region::new();
    let mut guest = region.boot();
    let checkpoints = Vec::from_iter((0..12).map(|skipped| {
        rewrite(&mut guest, skipped);
        guest.capture()
    }));
    let (snapshot, layers) = save(&region, &guest);
    assert_at_most_twice(&layers, MEMORY_BYTES + DISK_BYTES);
    region.child(1, &snapshot).check_and_close();
    region.child(0, &checkpoints[3]).check_and_close();
    guest.check_and_close();
}

#[test]
fn the_very_next_snapshot_leaves_out_what_was_freed() {
    let region = Region::new();
    let mut guest = region.boot();
    guest.write(0, &noise(MEMORY_BYTES));
    save(&region, &guest);
    guest.await_copies();
    for chunk in (0..MEMORY_BYTES).step_by(CHUNK_BYTES) {
        guest.free(chunk + PAGE_BYTES..chunk + CHUNK_BYTES);
    }
    let (snapshot, layers) = save(&region, &guest);
    let [layer] = layers[..] else { panic!("{layers:?}") };
    assert!((layer.stored_bytes as usize) < MEMORY_BYTES / 15, "{layer:?}");
    region.child(1, &snapshot).check_and_close();
    guest.check_and_close();
}

#[test]
fn a_merge_that_is_cut_short_replaces_only_what_it_has_copied() {
    let region = Region::new();
    let mut guest = region.boot();
    rewrite(&mut guest, 3);
    guest.capture();
    let disk = guest.vm.disk.below_head();
    let old = disk.layers().into_keys().map(Arc::clone).collect();
    let merge = Merge::new(old, region.hosts[0].empty_layer(Space::Disk, SHAPE).unwrap());
    block_on(merge.copy(&disk, 1, &region.spill)).unwrap();
    guest.vm.disk.apply_merge(&merge);
    assert_eq!(Vec::from_iter(guest.vm.disk.below_head().layers().into_values()), [208, 208]);
    guest.check_and_close();
}
