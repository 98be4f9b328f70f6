//! Damage ends a run with a reason, and what fails leaves nothing behind.

use std::time::Duration;

use forkyard_snapshot_format::PAGE_BYTES;
use futures::FutureExt;

use super::guest::{MEMORY_BYTES, Region, Vmm};
use super::{RUNTIME, block_on, eventually};
use crate::memory::MemoryKind;

#[test]
fn a_damaged_layer_fails_the_vm_and_its_page_is_never_zeros() {
    let region = Region::new();
    let mut parent = region.boot();
    parent.write(0, &vec![1; MEMORY_BYTES]);
    parent.write_disk(0, &[1; PAGE_BYTES]);
    let captured = parent.capture();
    let layers = block_on(region.hosts[0].publish(captured.id)).unwrap();
    for layer in &layers {
        let path = region.dir.path().join(format!("store/region/layers/{}", layer.id));
        let mut object = std::fs::read(&path).unwrap();
        object[10] ^= 1;
        std::fs::write(path, object).unwrap();
    }
    parent.check_and_close();

    let child = region.child(1, &captured);
    child.check_memory(MEMORY_BYTES / 2..MEMORY_BYTES);
    let unread = block_on(child.vm.disk.read(0, 1).unwrap().0.finish()).unwrap_err();
    assert!(unread.to_string().contains(&layers[1].id.to_string()), "{unread}");
    assert!(block_on(child.vm.disk.write(1, &[2])).is_err());

    let ram = child.vmm.ram;
    let reader = std::thread::spawn(move || ram.read(0..1));
    let reason = block_on(child.vm.failure.raised());
    assert!(reason.contains(&format!("{} in the store is damaged", layers[0].id)), "{reason}");
    assert!(block_on(child.vm.clone().take_capture(child.next_snapshot().id, Vec::new())).is_err());
    // The page does not read as zeros even once the pager has gone. The reader waits until this
    // process ends.
    child.close().wait_for_hang_up();
    std::thread::sleep(Duration::from_millis(200));
    assert!(!reader.is_finished());
}

#[test]
fn what_a_failed_capture_had_is_in_the_next_one() {
    let _runtime = RUNTIME.enter();
    let region = Region::new();
    let mut root = region.boot();
    root.write(0, &vec![1; MEMORY_BYTES]);
    let mut parent = region.child(0, &root.capture());
    parent.write(0, &[2; 100 * PAGE_BYTES]);
    parent.write_disk(1, &[2; 3 * PAGE_BYTES]);
    let vm = parent.vm.clone();
    let failed = parent.next_snapshot();
    let (_, copy) = vm.capture_blocking(failed.id, failed.id.0.to_vec()).unwrap();
    parent.vmm.ram.lose(50 * PAGE_BYTES..51 * PAGE_BYTES);
    copy();

    let refusal = forkyard_rpc::chain(&block_on(region.hosts[0].publish(failed.id)).unwrap_err());
    assert!(refusal.contains("the parent's memory could not be copied"), "{refusal}");
    region.release(&failed);
    parent.write(50 * PAGE_BYTES, &[3; PAGE_BYTES]);
    let next = parent.capture();
    block_on(region.hosts[0].publish(next.id)).unwrap();
    for guest in [region.child(0, &next), region.child(1, &next), parent, root] {
        guest.check_and_close();
    }
}

#[test]
fn an_attach_that_is_abandoned_lets_go_of_the_vmm() {
    let _runtime = RUNTIME.enter();
    let region = Region::new();
    let (vm, socket) = region.open(0);
    assert!(vm.attach(MemoryKind::Mapped).now_or_never().is_none());
    block_on(vm.close());
    let placeholder = region.dir.path().join(forkyard_sys::mapping::PLACEHOLDER);
    let maps = || std::fs::read_to_string("/proc/self/maps").unwrap();
    let taken_over = || !maps().contains(placeholder.to_str().unwrap());
    Vmm::start(socket, || eventually("the memory is taken over", taken_over)).end();
}
