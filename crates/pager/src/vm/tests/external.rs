//! Tests in which this process acts as a VMM that maps its own memory and writes out its own
//! changes.

#![allow(unsafe_code)]

use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::fs::{FileExt, symlink};
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use forkyard_model::{Contents, SnapshotId};
use forkyard_rpc::pager::Source;
use forkyard_snapshot_format::PAGE_BYTES;
use forkyard_sys::mapping::{self, CHANGES_FILE, Listener};
use forkyard_sys::userfault::{Report, Userfault};
use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous};
use tempfile::TempDir;

use super::block_on;
use super::guest::{ExpectedState, MEMORY_BYTES, Ram, Region, SHAPE, TestSnapshot, assert_same};
use crate::error::Error;
use crate::memory::MemoryKind;
use crate::vm::Vm;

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
    let access = ProtFlags::READ | ProtFlags::WRITE;
    let half = MEMORY_BYTES / 2;
    // SAFETY: the kernel picks an unused address.
    let start =
        unsafe { mmap_anonymous(std::ptr::null_mut(), 2 * half, access, MapFlags::PRIVATE) };
    let start = start.unwrap() as usize;
    let userfault = Userfault::open(Userfault::device().unwrap()).unwrap();
    userfault.register(start as u64..(start + 2 * half) as u64, Report::Anonymous).unwrap();
    // The guest's first half lies above its second.
    let layout = serde_json::json!([
        {"base_host_virt_addr": start + half, "size": half, "offset": 0},
        {"base_host_virt_addr": start, "size": half, "offset": half},
    ]);
    let socket = UnixStream::connect(child.jail.path().join("socket")).unwrap().into();
    mapping::send(&socket, layout.to_string().as_bytes(), Some(userfault.as_fd())).unwrap();

    let ram = Ram(start);
    assert_same("memory", 0, &ram.read(half..2 * half), &origin.expected.memory);
    assert_same("memory", half, &ram.read(0..half), &origin.expected.memory);
    ram.write(5, &[9]);
    assert_eq!(ram.read(5..6), [9]);
    child.vm.failure.check().unwrap();
    block_on(child.vm.close());
}
