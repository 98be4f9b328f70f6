//! Tests in which this process acts as a VMM that maps its own memory and writes out its own
//! changes.

#![allow(unsafe_code)]

use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::fs::{FileExt, symlink};
use std::os::unix::net::UnixStream;
use std::ptr::null_mut;
use std::sync::Arc;

use forkyard_model::{Contents, SnapshotId};
use forkyard_rpc::pager::Source;
use forkyard_snapshot_format::PAGE_BYTES;
use forkyard_sys::mapping::{self, CHANGES_FILE, Listener, MEMORY_FILE};
use forkyard_sys::userfault::{Report, Userfault};
use rustix::ioctl::{Opcode, Updater, ioctl, opcode};
use rustix::mm::{MapFlags, ProtFlags, UserfaultfdFlags, mmap, mmap_anonymous, userfaultfd};
use tempfile::TempDir;

use super::block_on;
use super::guest::{ExpectedState, MEMORY_BYTES, Ram, Region, SHAPE, TestSnapshot, assert_same};
use crate::error::Error;
use crate::memory::MemoryKind;
use crate::vm::Vm;

const ACCESS: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);
const HALF: usize = MEMORY_BYTES / 2;

struct External {
    vm: Arc<Vm>,
    jail: TempDir,
    host: usize,
    expected: ExpectedState,
}

impl External {
    fn start(region: &Region, host: usize, from: &TestSnapshot, as_file: bool) -> Self {
        let jail = TempDir::new_in("/dev/shm").unwrap();
        let listener = Listener::bind_stream(&jail.path().join("socket")).unwrap();
        let vm = Arc::new(Vm::new(region.hosts[host].clone(), SHAPE, listener).unwrap());
        let kind = MemoryKind::External { jail: File::open(&jail).unwrap().into() };
        vm.brake.attach(std::process::id() as i32).unwrap();
        block_on(vm.attach(kind)).unwrap();
        block_on(vm.bind(Source::Snapshot(from.id), as_file)).unwrap();
        Self { vm, jail, host, expected: from.expected.clone() }
    }

    fn report(&mut self, page: usize, bytes: &[u8]) {
        let path = self.jail.path().join(CHANGES_FILE);
        let file = File::options().write(true).create(true).truncate(false).open(path).unwrap();
        file.set_len(MEMORY_BYTES as u64).unwrap();
        file.write_all_at(bytes, (page * PAGE_BYTES) as u64).unwrap();
        self.expected.memory[page * PAGE_BYTES..][..bytes.len()].copy_from_slice(bytes);
    }

    /// Maps anonymous memory, and gives the pager a userfaultfd for it that reports removals, as
    /// Firecracker's does. The guest's first half lies above its second.
    fn serve_halves(&self) -> (Ram, Userfault) {
        const UFFDIO_API: Opcode = opcode::read_write::<[u64; 3]>(0xAA, 0x3F);
        const EVENT_REMOVE: u64 = 1 << 3;
        // SAFETY: the kernel picks an unused address.
        let start = unsafe { mmap_anonymous(null_mut(), MEMORY_BYTES, ACCESS, MapFlags::PRIVATE) };
        let start = start.unwrap() as usize;
        // SAFETY: the descriptor is used for the new mapping alone.
        let userfault =
            unsafe { userfaultfd(UserfaultfdFlags::CLOEXEC | UserfaultfdFlags::NONBLOCK) };
        let userfault = Userfault::from(userfault.unwrap());
        // SAFETY: the request takes a version, the wanted features, and room for its answer.
        unsafe { ioctl(&userfault, Updater::<UFFDIO_API, _>::new(&mut [0xAA, EVENT_REMOVE, 0])) }
            .unwrap();
        userfault.register(start as u64..(start + MEMORY_BYTES) as u64, Report::Anonymous).unwrap();
        let layout = serde_json::json!([
            {"base_host_virt_addr": start + HALF, "size": HALF, "offset": 0},
            {"base_host_virt_addr": start, "size": HALF, "offset": HALF},
        ]);
        let socket = UnixStream::connect(self.jail.path().join("socket")).unwrap().into();
        mapping::send(&socket, layout.to_string().as_bytes(), Some(userfault.as_fd())).unwrap();
        (Ram(start), userfault)
    }

    fn capture(&self) -> Result<TestSnapshot, Error> {
        let id = SnapshotId(rand::random());
        block_on(self.vm.prepare_capture(Contents::Everything))?;
        block_on(self.vm.clone().take_capture(id, id.0.to_vec()))?;
        Ok(TestSnapshot { id, host: self.host, expected: self.expected.clone() })
    }
}

/// A stored snapshot with a pattern in its first three quarters.
fn stored(region: &Region) -> TestSnapshot {
    let mut root = region.boot();
    root.write(0, &Vec::from_iter((0..MEMORY_BYTES / 4 * 3).map(|at| (at / 1000) as u8)));
    let captured = root.capture();
    block_on(region.hosts[0].publish(captured.id)).unwrap();
    root.check_and_close();
    captured
}

#[test]
fn its_file_stays_as_it_was_and_its_captures_add_up() {
    let region = Region::new();
    let origin = stored(&region);
    let mut parent = External::start(&region, 1, &origin, true);
    // A page of zeros is a change like any other.
    parent.report(3, &[0; 2 * PAGE_BYTES]);
    parent.report(1023, &[7; PAGE_BYTES]);
    let first = parent.capture().unwrap();
    parent.report(4, &[8; 40 * PAGE_BYTES]);
    let second = parent.capture().unwrap();
    for captured in [&first, &second] {
        region.child(1, captured).check_and_close();
    }
    region.borrower(&second).check_and_close();

    [&origin, &first, &second].into_iter().for_each(|captured| region.release(captured));
    block_on(region.hosts[1].trim()).unwrap();
    let file = block_on(parent.vm.read_memory(0, MEMORY_BYTES).unwrap().0.finish()).unwrap();
    assert_same("the file", 0, &file, &origin.expected.memory);
    block_on(parent.vm.close());
}

#[test]
fn its_changes_cannot_be_another_file_nor_be_altered_once_they_are_copied() {
    let region = Region::new();
    let mut parent = External::start(&region, 0, &stored(&region), true);
    let [changes, other] = [CHANGES_FILE, "other"].map(|name| parent.jail.path().join(name));
    parent.report(0, &[1; PAGE_BYTES]);
    std::fs::rename(&changes, &other).unwrap();
    symlink(&other, &changes).unwrap();
    assert!(parent.capture().is_err());

    std::fs::rename(&other, &changes).unwrap();
    let kept = File::options().write(true).open(&changes).unwrap();
    let captured = parent.capture().unwrap();
    block_on(parent.vm.close());
    kept.write_all_at(&[2; PAGE_BYTES], 0).unwrap();
    region.child(0, &captured).check_and_close();
}

#[test]
fn its_faults_are_answered_in_each_of_its_regions() {
    let region = Region::new();
    let origin = stored(&region);
    let child = External::start(&region, 1, &origin, false);
    let (ram, _userfault) = child.serve_halves();
    assert_same("memory", 0, &ram.read(HALF..MEMORY_BYTES), &origin.expected.memory);
    assert_same("memory", HALF, &ram.read(0..HALF), &origin.expected.memory);
    ram.write(5, &[9]);
    assert_eq!(ram.read(5..6), [9]);
    child.vm.failure.check().unwrap();
    block_on(child.vm.close());
}

#[test]
fn what_it_removes_is_zeros_and_leaves_its_snapshots() {
    let region = Region::new();
    let mut child = External::start(&region, 1, &stored(&region), false);
    let (ram, _userfault) = child.serve_halves();
    let at = |page: usize| (page * PAGE_BYTES + HALF) % MEMORY_BYTES;
    ram.write(at(3), &[7; PAGE_BYTES]);
    child.report(3, &[7; PAGE_BYTES]);
    let before = child.capture().unwrap();

    // This removes the last pages of the guest and its first 40, of which the sixth is used again.
    ram.lose(HALF - 8 * PAGE_BYTES..at(40));
    child.expected.memory[..40 * PAGE_BYTES].fill(0);
    ram.write(at(5), &[8; PAGE_BYTES]);
    child.report(5, &[8; PAGE_BYTES]);
    assert_same("memory", 0, &ram.read(HALF..MEMORY_BYTES), &child.expected.memory);
    let after = child.capture().unwrap();
    child.report(6, &[9; PAGE_BYTES]);
    let last = child.capture().unwrap();
    for captured in [&before, &after, &last] {
        region.child(1, captured).check_and_close();
    }
    block_on(child.vm.close());
}

#[test]
fn its_faults_are_answered_while_it_removes_other_pages() {
    const THREADS: usize = 32;
    let region = Region::new();
    let origin = stored(&region);
    let child = External::start(&region, 1, &origin, false);
    let (ram, _userfault) = child.serve_halves();
    let part = HALF / THREADS;
    let work = move |offset: usize| {
        for at in (offset..offset + part).step_by(PAGE_BYTES) {
            ram.write(HALF + at, &[1]);
        }
    };
    let threads =
        Vec::from_iter((0..THREADS).map(|nth| std::thread::spawn(move || work(nth * part))));
    while !threads.iter().all(|thread| thread.is_finished()) {
        ram.lose(0..PAGE_BYTES);
        assert_eq!(ram.read(0..1), [0]);
        child.vm.failure.check().unwrap();
    }
    let mut expected = origin.expected.memory;
    expected.iter_mut().step_by(PAGE_BYTES).for_each(|byte| *byte = 1);
    assert_same("memory", 0, &ram.read(HALF..MEMORY_BYTES), &expected);
    block_on(child.vm.close());
}

#[test]
fn what_it_maps_over_its_file_leaves_its_snapshots_unless_it_is_in_use() {
    let region = Region::new();
    let mut child = External::start(&region, 0, &stored(&region), true);
    let file = File::create_new(child.jail.path().join(MEMORY_FILE)).unwrap();
    file.set_len(MEMORY_BYTES as u64).unwrap();
    // SAFETY: the kernel picks an unused address.
    let start = unsafe { mmap(null_mut(), MEMORY_BYTES, ACCESS, MapFlags::PRIVATE, &file, 0) };
    let ram = Ram(start.unwrap() as usize);
    let free = |child: &mut External, bytes: std::ops::Range<usize>| {
        let flags = MapFlags::PRIVATE | MapFlags::FIXED;
        // SAFETY: the range lies within the guest's memory, which contains no Rust value.
        unsafe { mmap_anonymous((ram.0 + bytes.start) as _, bytes.len(), ACCESS, flags) }.unwrap();
        child.expected.memory[bytes].fill(0);
    };
    free(&mut child, 10 * PAGE_BYTES..50 * PAGE_BYTES);
    ram.write(20 * PAGE_BYTES, &[7; PAGE_BYTES]);
    child.report(20, &[7; PAGE_BYTES]);
    let first = child.capture().unwrap();
    child.report(0, &[8; PAGE_BYTES]);
    let unchanged = child.capture().unwrap();
    free(&mut child, 15 * PAGE_BYTES..60 * PAGE_BYTES);
    child.report(0, &[9; PAGE_BYTES]);
    let freed_again = child.capture().unwrap();
    for captured in [&first, &unchanged, &freed_again] {
        region.child(0, captured).check_and_close();
    }
    block_on(child.vm.close());
}
