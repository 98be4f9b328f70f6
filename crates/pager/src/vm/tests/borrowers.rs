//! Children that start on another host before their snapshot is in the store.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use forkyard_rpc::lender::Wanted;
use forkyard_snapshot_format::{Chunk, Manifest, PAGE_BYTES};

use super::guest::{DISK_BYTES, MEMORY_BYTES, Region};
use super::{RUNTIME, block_on, eventually};

#[test]
fn with_the_source_stalled_and_a_hot_writer_early_children_see_the_captured_instant() {
    let _runtime = RUNTIME.enter();
    let region = Region::new();
    let mut parent = region.boot();
    parent.write(0, &(0..MEMORY_BYTES).map(|at| (at % 251) as u8).collect::<Vec<_>>());
    parent.write_disk(0, &vec![1; DISK_BYTES]);
    // Nothing copies this capture or uploads it, so each page comes from the live parent.
    let vm = parent.vm.clone();
    let captured = parent.next_snapshot();
    let (_, copy) = vm.capture_blocking(captured.id, captured.id.0.to_vec()).unwrap();
    parent.write_disk(0, &vec![2; DISK_BYTES]);
    let stall = region.lenders[0].stall.blocking_write();
    let children = [region.child(0, &captured), region.borrower(&captured)];

    let done = AtomicBool::new(false);
    std::thread::scope(|scope| {
        // The writer goes the opposite way to the readers, so it is ahead of them in places and
        // behind in others.
        scope.spawn(|| {
            let pages = (0..MEMORY_BYTES).step_by(PAGE_BYTES).rev().cycle();
            for (at, count) in pages.zip(0_u64..).take_while(|_| !done.load(Ordering::Relaxed)) {
                parent.write(at, &count.to_le_bytes());
            }
        });
        let readers =
            children.each_ref().map(|it| scope.spawn(|| it.check_memory(0..MEMORY_BYTES)));
        std::thread::sleep(Duration::from_millis(10));
        let waited = !readers[1].is_finished();
        drop(stall);
        let read = readers.map(|reader| reader.join());
        done.store(true, Ordering::Relaxed);
        assert!(waited && read.iter().all(Result::is_ok));
    });
    assert!(!region.dir.path().join("store/region").exists());
    children.into_iter().for_each(|child| child.check_and_close());
    copy();
    parent.check_and_close();
}

#[test]
fn a_fault_that_waits_for_a_stalled_lender_is_answered_from_the_store_once_that_can() {
    let region = Region::new();
    let mut parent = region.boot();
    parent.write(0, &vec![1; MEMORY_BYTES]);
    let captured = parent.capture();
    let _stall = region.lenders[0].stall.blocking_write();
    let child = region.borrower(&captured);
    std::thread::scope(|scope| {
        scope.spawn(|| child.check_memory(0..MEMORY_BYTES));
        region.lenders[0].upload(captured.id);
    });
    child.check_and_close();
    parent.check_and_close();
}

#[test]
fn a_borrowers_own_snapshot_is_lent_on_at_once_and_stored_only_after_what_it_borrows() {
    let region = Region::new();
    let mut parent = region.boot();
    parent.write(0, &vec![1; MEMORY_BYTES]);
    let first = parent.capture();
    let mut child = region.borrower(&first);
    child.write(3 * PAGE_BYTES, &[2; 20 * PAGE_BYTES]);
    let second = child.capture();
    region.borrower(&second).check_and_close();

    let snapshots = region.hosts[1].clone();
    let published = RUNTIME.spawn(async move { snapshots.publish(second.id).await });
    std::thread::sleep(Duration::from_millis(100));
    assert!(!published.is_finished());
    region.lenders[0].upload(first.id);
    let owners = block_on(published).unwrap().unwrap().into_iter().map(|layer| layer.id.snapshot);
    assert_eq!(owners.filter(|owner| *owner == first.id).count(), 1);
    region.lenders[1].end_upload(second.id);

    for guest in [parent, child] {
        guest.check_and_close();
    }
    [&first, &second].into_iter().for_each(|captured| region.release(captured));
    region.assert_empty();
    region.child(0, &second).check_and_close();
}

#[test]
fn a_lender_that_gives_up_fails_its_borrowers_and_their_descendants() {
    let region = Region::new();
    let mut parent = region.boot();
    parent.write(0, &vec![1; MEMORY_BYTES]);
    let first = parent.capture();
    let child = region.borrower(&first);
    let second = child.capture();
    let grandchild = region.child(1, &second);
    region.lenders[0].end_upload(first.id);
    for guest in [child, grandchild] {
        let reason = block_on(guest.vm.failure.raised());
        assert!(reason.contains(&format!("lost snapshot {} before it was durable", first.id)));
        guest.close().end();
    }
    assert!(block_on(region.hosts[1].publish(second.id)).is_err());
    parent.check_and_close();
}

#[test]
fn a_lent_layer_keeps_every_chunk_until_it_is_stored() {
    let region = Region::new();
    let mut parent = region.boot();
    parent.write(0, &vec![1; MEMORY_BYTES]);
    let first = parent.capture();
    let child = region.borrower(&first);
    // The lender lets go of the first snapshot, and stores its layer for a later one that needs less.
    block_on(async { region.hosts[0].release(first.id) });
    parent.write(0, &vec![2; MEMORY_BYTES / 2]);
    let second = parent.capture();
    parent.await_copies();
    region.lenders[0].upload(second.id);
    eventually("it is trimmed", || {
        block_on(region.hosts[0].trim()).unwrap();
        region.hosts[0].memory_bytes() == MEMORY_BYTES as u64
    });
    child.check_and_close();
    parent.check_and_close();
}

#[test]
fn a_chunk_whose_pages_would_wrap_around_is_not_lent() {
    let region = Region::new();
    let mut parent = region.boot();
    parent.write(0, &[1; PAGE_BYTES]);
    let draft = block_on(region.hosts[0].draft(parent.capture().id)).unwrap();
    let alias = *Manifest::decode(&draft).unwrap().memory.get(0).unwrap();
    let lend = |chunk| block_on(region.hosts[0].frames(Wanted { alias, chunks: vec![chunk] }));
    assert!(lend(Chunk(1 << 28)).is_err());
    assert_eq!(lend(Chunk(0)).unwrap().len(), 1);
    parent.check_and_close();
}

#[test]
fn a_host_that_has_forgotten_a_snapshot_finds_out_whether_it_was_stored() {
    let region = Region::new();
    let mut parent = region.boot();
    parent.write(0, &[1; PAGE_BYTES]);
    let captured = parent.capture();
    assert!(block_on(region.hosts[1].publish_with_retries(captured.id)).is_err());
    let layers = block_on(region.hosts[0].publish_with_retries(captured.id)).unwrap();
    assert_eq!(block_on(region.hosts[1].publish_with_retries(captured.id)).unwrap(), layers);
    parent.check_and_close();
}
