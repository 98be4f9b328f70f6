//! What a capture contains, and what it costs, while its parent goes on running.

use std::os::unix::fs::MetadataExt;
use std::sync::atomic::{AtomicBool, Ordering};

use forkyard_model::Contents;
use forkyard_snapshot_format::PAGE_BYTES;
use parking_lot::{Mutex, MutexGuard};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use super::guest::{MEMORY_BYTES, Region};
use super::{RUNTIME, block_on, eventually};

#[test]
fn under_a_hot_writer_children_see_the_captured_instant_and_the_parent_loses_nothing() {
    let region = Region::new();
    let mut parent = region.boot();
    let ram = parent.vmm.ram;
    // The guest is stopped while this is locked.
    let written = Mutex::new(parent.expected.memory.clone());
    let done = AtomicBool::new(false);
    let write = |seed| {
        let mut random = StdRng::seed_from_u64(seed);
        while !done.load(Ordering::Relaxed) {
            let mut written = written.lock();
            for _ in 0..8 {
                let at = random.random_range(0..MEMORY_BYTES - 8);
                let word = random.random::<u64>();
                ram.write(at, &word.to_le_bytes());
                written[at..at + 8].copy_from_slice(&word.to_le_bytes());
            }
            MutexGuard::unlock_fair(written);
        }
    };
    std::thread::scope(|scope| {
        scope.spawn(|| write(1));
        let forks = scope.spawn(|| {
            for round in 0..40 {
                parent.await_copies();
                let mut stopped = written.lock();
                // Long runs of dirty pages, so that the remap races with the writer too.
                for at in (round..MEMORY_BYTES).step_by(PAGE_BYTES) {
                    stopped[at] = !stopped[at];
                    ram.write(at, &stopped[at..=at]);
                }
                parent.expected.memory.clone_from(&stopped);
                let captured = parent.capture();
                drop(stopped);
                region.child(0, &captured).check_and_close();
                region.release(&captured);
            }
        });
        let forked = forks.join();
        done.store(true, Ordering::Relaxed);
        forked.unwrap();
    });
    parent.expected.memory = written.into_inner();
    parent.check_and_close();
}

#[test]
fn a_capture_that_has_copied_nothing_can_be_forked_captured_trimmed_and_published() {
    let _runtime = RUNTIME.enter();
    let region = Region::new();
    let mut parent = region.boot();
    parent.write(0, &vec![1; MEMORY_BYTES]);
    let vm = parent.vm.clone();
    let first = parent.next_snapshot();
    let (_, copy) = vm.capture_blocking(first.id, first.id.0.to_vec()).unwrap();

    parent.write(5 * PAGE_BYTES, &[2; 40 * PAGE_BYTES]);
    let mut child = region.child(0, &first);
    child.check_memory(0..100 * PAGE_BYTES);
    child.write(90 * PAGE_BYTES + 1, &[3; 40 * PAGE_BYTES]);
    let second = child.capture();
    region.release(&first);
    block_on(region.hosts[0].publish(second.id)).unwrap();
    region.child(1, &second).check_and_close();

    copy();
    parent.check_and_close();
    child.check_and_close();
}

#[test]
fn a_second_capture_has_only_what_changed() {
    let region = Region::new();
    let mut parent = region.boot();
    // A run that is remapped, and one so short that it stays private.
    parent.write(0, &vec![1; MEMORY_BYTES - 3 * PAGE_BYTES]);
    parent.write(MEMORY_BYTES - 2 * PAGE_BYTES, &[1; 2 * PAGE_BYTES]);
    parent.write_disk(0, &[1; 64 * PAGE_BYTES]);
    let first = parent.capture();
    parent.await_copies();
    for mut guest in [region.child(0, &first), parent] {
        guest.check_memory(0..MEMORY_BYTES - 3 * PAGE_BYTES);
        guest.write(7 * PAGE_BYTES - 1, &[2; 2]);
        guest.write(MEMORY_BYTES - 1, &[2]);
        guest.write_disk(9 * PAGE_BYTES + 512, &[2; 512]);
        let second = guest.capture();
        let image = block_on(region.hosts[0].get_or_load(second.id)).unwrap().image.clone();
        let newest = [&image.memory, &image.disk].map(|all| all.layers().pop_last().unwrap().1);
        assert_eq!(newest, [3, 1]);
        guest.check_and_close();
    }
}

#[test]
fn a_parent_that_rewrites_the_same_memory_does_not_grow() {
    let region = Region::new();
    let mut parent = region.boot();
    for round in 1..40 {
        // Each layer keeps its last page in use.
        parent.write(0, &vec![round as u8; MEMORY_BYTES - round * PAGE_BYTES]);
        region.release(&parent.capture());
    }
    let bound = MEMORY_BYTES as u64;
    eventually("old layers are trimmed", || region.hosts[0].memory_bytes() <= bound);
    parent.check_and_close();
    region.assert_empty();
}

#[test]
fn a_layer_that_nothing_uses_is_freed_though_a_vmm_still_maps_it() {
    let _runtime = RUNTIME.enter();
    let region = Region::new();
    let mut parent = region.boot();
    parent.write(0, &vec![1; MEMORY_BYTES]);
    region.release(&parent.capture());
    parent.await_copies();
    let file = parent.vm.base.lock().memory.get(0).unwrap().read_only().unwrap();
    assert_eq!(file.metadata().unwrap().blocks() * 512, MEMORY_BYTES as u64);

    parent.write(0, &vec![2; MEMORY_BYTES]);
    let vm = parent.vm.clone();
    let second = parent.next_snapshot();
    let (_, copy) = vm.capture_blocking(second.id, Vec::new()).unwrap();
    // A page that is written again is not remapped, so it stays a mapping of the first layer.
    parent.write(0, &[3]);
    copy();
    eventually("the first layer is freed", || file.metadata().unwrap().blocks() == 0);
    parent.check_and_close();
}

#[test]
fn captures_overlap_and_each_has_its_own_instant() {
    let _runtime = RUNTIME.enter();
    let region = Region::new();
    let mut parent = region.boot();
    let vm = parent.vm.clone();
    let captures = [1, 2, 3].map(|round| {
        parent.write(round * 20 * PAGE_BYTES, &vec![round as u8; MEMORY_BYTES / (round + 1)]);
        block_on(vm.prepare_capture(Contents::Everything)).unwrap();
        // Pages that were protected ahead of the stop, and pages that were not.
        parent.write(round * 20 * PAGE_BYTES - 5000, &[round as u8 + 10; 10_000]);
        let captured = parent.next_snapshot();
        let (_, copy) = vm.clone().capture_blocking(captured.id, captured.id.0.to_vec()).unwrap();
        (captured, copy)
    });
    for (captured, copy) in captures.into_iter().rev() {
        parent.write(50 * PAGE_BYTES, &[9; 30 * PAGE_BYTES]);
        copy();
        region.child(0, &captured).check_and_close();
    }
    drop(vm);
    region.child(0, &parent.capture()).check_and_close();
    parent.check_and_close();
}

#[test]
fn a_scan_finds_each_of_many_scattered_pages() {
    let region = Region::new();
    let mut parent = region.boot();
    for stride in [2, 70] {
        (0..MEMORY_BYTES)
            .step_by(stride * PAGE_BYTES)
            .for_each(|at| parent.write(at, &[stride as u8]));
        region.child(0, &parent.capture()).check_and_close();
    }
    parent.check_and_close();
}
