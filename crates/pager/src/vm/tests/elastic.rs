//! Memory and disk are given back, and nothing is lost by it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use forkyard_model::{LayerId, SnapshotId};
use forkyard_snapshot_format::{Chunk, PAGE_BYTES, Page};
use forkyard_sys::pagemap::Pagemap;
use rand::rngs::StdRng;
use rand::{Rng, RngExt, SeedableRng};
use rangemap::RangeSet;

use super::guest::{DISK_BYTES, Guest, MEMORY_BYTES, Region};
use super::{RUNTIME, block_on, eventually};
use crate::layer::{Layer, Prefer, SpillSpace};

const PAGES: Page = (MEMORY_BYTES / PAGE_BYTES) as Page;

fn noise(length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    StdRng::seed_from_u64(1).fill_bytes(&mut bytes);
    bytes
}

fn private_pages(guest: &Guest) -> usize {
    let pagemap = Pagemap::of(std::process::id() as i32).unwrap();
    pagemap.private(guest.vmm.ram.0 as u64, 0..PAGES).unwrap().into_iter().flatten().count()
}

#[test]
fn a_shrunk_guest_has_nothing_in_memory_and_loses_nothing() {
    let region = Region::new();
    let mut root = region.boot();
    root.write(0, &noise(MEMORY_BYTES / 2));
    let captured = root.capture();
    let mut guest = region.child(0, &captured);
    root.check_and_close();
    // Scattered pages, over a layer and over zeros, and one long run.
    (0..MEMORY_BYTES).step_by(3 * PAGE_BYTES).for_each(|at| guest.write(at, &[7]));
    guest.write(MEMORY_BYTES / 4, &[8; 100 * PAGE_BYTES]);
    for round in 0..3 {
        guest.shrink(0..PAGES);
        region.evict(0, Prefer::QuickReturn);
        assert_eq!((private_pages(&guest), region.hosts[0].memory_bytes()), (0, 0));
        guest.write(round * 300 * PAGE_BYTES + 5, &[9]);
        guest.check_memory(0..MEMORY_BYTES);
    }
    guest.shrink(0..PAGES);
    region.evict(0, Prefer::QuickReturn);
    let spilled = guest.capture();
    block_on(region.hosts[0].publish(spilled.id)).unwrap();
    [region.child(1, &spilled), region.child(0, &captured), guest]
        .into_iter()
        .for_each(Guest::check_and_close);
    [captured, spilled].iter().for_each(|it| region.release(it));
    region.assert_empty();
}

#[test]
fn a_guest_that_is_shrunk_and_evicted_as_it_runs_loses_no_write() {
    let region = Region::new();
    let mut guest = region.boot();
    let ram = guest.vmm.ram;
    let done = AtomicBool::new(false);
    let write = || {
        let mut random = StdRng::seed_from_u64(1);
        let mut written = vec![0; MEMORY_BYTES];
        while !done.load(Ordering::Relaxed) {
            let first = random.random_range(0..MEMORY_BYTES);
            let pages = [1, 40][random.random_range(0..2)];
            for at in (first..MEMORY_BYTES).step_by(PAGE_BYTES).take(pages) {
                assert_eq!(ram.read(at..at + 1), [written[at]]);
                written[at] = random.random();
                ram.write(at, &written[at..=at]);
            }
        }
        written
    };
    let written = std::thread::scope(|scope| {
        let writer = scope.spawn(write);
        let evictor = scope.spawn(|| {
            while !done.load(Ordering::Relaxed) {
                region.evict(0, Prefer::QuickRelief);
            }
        });
        let shrinker = scope.spawn(|| (0..40).for_each(|_| guest.shrink(0..PAGES))).join();
        done.store(true, Ordering::Relaxed);
        shrinker.and(evictor.join()).and(writer.join()).unwrap()
    });
    guest.expected.memory = written;
    region.child(0, &guest.capture()).check_and_close();
    guest.check_and_close();
}

#[test]
fn pages_freed_during_a_capture_stay_in_it_and_leave_the_next() {
    let _runtime = RUNTIME.enter();
    let region = Region::new();
    let mut parent = region.boot();
    parent.write(0, &noise(MEMORY_BYTES));
    parent.write_disk(0, &noise(DISK_BYTES));
    let first = parent.next_snapshot();
    let (_, copy) = parent.vm.clone().capture_blocking(first.id, first.id.0.to_vec()).unwrap();
    parent.free(0..MEMORY_BYTES / 2);
    copy();
    parent.free(MEMORY_BYTES / 2..MEMORY_BYTES - PAGE_BYTES);
    parent.discard(100..DISK_BYTES / 2);
    parent.write_disk(DISK_BYTES / 2, &vec![0; DISK_BYTES / 2]);
    assert_eq!(private_pages(&parent), 0);
    region.child(0, &first).check_and_close();

    region.release(&first);
    parent.vm.forget_freed();
    eventually("one page is left", || region.hosts[0].memory_bytes() == PAGE_BYTES as u64);
    let second = parent.capture();
    let image = block_on(region.hosts[0].get_or_load(second.id)).unwrap().image.clone();
    assert_eq!([&image.memory, &image.disk].map(|it| it.layers().values().sum::<usize>()), [1, 1]);
    [region.child(0, &second), parent].into_iter().for_each(Guest::check_and_close);
}

#[test]
fn with_no_room_to_spill_only_what_the_store_still_has_is_evicted() {
    let mut region = Region::new();
    region.spill = Arc::new(SpillSpace::new(region.dir.path().to_owned(), 0, 0));
    let mut guest = region.boot();
    guest.write(0, &noise(MEMORY_BYTES));
    let captured = guest.capture();
    guest.await_copies();
    let left = || {
        region.evict(0, Prefer::QuickReturn);
        region.hosts[0].memory_bytes() as usize
    };
    assert_eq!(left(), MEMORY_BYTES);
    block_on(region.hosts[0].publish(captured.id)).unwrap();
    assert_eq!(left(), 0);
    guest.check_memory(0..MEMORY_BYTES);
    let layer = guest.vm.base.lock().memory.get(0).unwrap().clone();
    let wanted = Chunk::covering(0..PAGES).collect();
    assert!(layer.keep_local(wanted).is_empty());
    assert_eq!(left(), MEMORY_BYTES);
    guest.check_and_close();
}

#[test]
fn a_spill_file_has_no_plaintext_and_its_damage_is_noticed() {
    use std::os::unix::fs::FileExt;
    let region = Region::new();
    let mut guest = region.boot();
    let secret = noise(16 * PAGE_BYTES);
    guest.write(0, &secret);
    guest.shrink(0..PAGES);
    region.evict(0, Prefer::QuickReturn);
    let open = std::fs::read_dir("/proc/self/fd").unwrap().flatten().map(|entry| entry.path());
    let mut ours = open.filter(|path| path.read_link().is_ok_and(|it| it.starts_with(&region.dir)));
    let path =
        ours.find(|it| it.metadata().is_ok_and(|it| it.len() == secret.len() as u64)).unwrap();
    assert!(!std::fs::read(&path).unwrap().windows(16).any(|it| it == &secret[..16]));

    std::fs::File::options().write(true).open(path).unwrap().write_all_at(&[0; 8], 99).unwrap();
    let ram = guest.vmm.ram;
    std::thread::spawn(move || ram.read(0..1));
    assert!(block_on(guest.vm.failure.raised()).contains("a spilled chunk is damaged"));
}

#[test]
fn a_spill_file_shrinks_with_the_pages_in_use() {
    const LIMIT: u64 = 64 << 20;
    let mut region = Region::new();
    region.spill = Arc::new(SpillSpace::new(region.dir.path().to_owned(), LIMIT, 0));
    let mut guest = region.boot();
    guest.write(0, &noise(MEMORY_BYTES));
    guest.shrink(0..PAGES);
    let spill_file_bytes = || {
        block_on(region.hosts[0].trim()).unwrap();
        region.evict(0, Prefer::QuickReturn);
        (LIMIT - region.spill.room_bytes()) as usize
    };
    assert_eq!(spill_file_bytes(), MEMORY_BYTES);
    for chunk in (0..MEMORY_BYTES).step_by(16 * PAGE_BYTES) {
        guest.free(chunk + PAGE_BYTES..chunk + 16 * PAGE_BYTES);
    }
    block_on(async { guest.vm.forget_freed() });
    eventually("one page of each chunk is left", || spill_file_bytes() == MEMORY_BYTES / 16);
    guest.check_and_close();
}

#[test]
fn a_merged_page_of_zeros_comes_back_from_the_store() {
    let region = Region::new();
    let host = &region.hosts[1];
    let layer = Arc::new(Layer::memory(PAGES).unwrap());
    layer.write(0, &[[0; PAGE_BYTES], [1; PAGE_BYTES]].concat()).unwrap();
    let id = LayerId { snapshot: SnapshotId(rand::random()), part: 0 };
    block_on(layer.upload(id, &Default::default(), &host.store, &host.cache)).unwrap();
    assert_eq!(
        layer.evict(&RangeSet::new(), &region.spill, Prefer::QuickRelief),
        2 * PAGE_BYTES as u64
    );
    block_on(layer.fetch(&Chunk::covering(0..1).collect())).unwrap();
    assert!(layer.keep_local(Chunk::covering(0..2).collect()).is_empty());
}

#[test]
fn a_copy_that_must_free_all_leaves_no_scattered_page_in_the_vmm() {
    let region = Region::new();
    region.hosts[0].spill.is_wanted.store(true, Ordering::Relaxed);
    let mut guest = region.boot();
    (0..MEMORY_BYTES).step_by(2 * PAGE_BYTES).for_each(|at| guest.write(at, &[7]));
    let captured = guest.capture();
    guest.await_copies();
    assert_eq!(private_pages(&guest), 0);
    [region.child(0, &captured), guest].into_iter().for_each(Guest::check_and_close);
}
