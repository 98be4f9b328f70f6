//! The tests' guests. This process acts as their VMM, and plain arrays say what each should
//! contain.

#![allow(unsafe_code)]

use std::fs::File;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;
use std::thread::JoinHandle;

use forkyard_model::{Contents, Shape, SnapshotId};
use forkyard_rpc::WorkerChannels;
use forkyard_rpc::pager::Source;
use forkyard_snapshot_format::{PAGE_BYTES, Page};
use forkyard_store::{Cache, Location, Store};
use forkyard_sys::mapping::{self, Listener, VmmMemory};
use forkyard_tls::Authority;
use parking_lot::Mutex;
use rangemap::RangeSet;
use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap, munmap};
use rustix::process::{Resource, getrlimit, setrlimit};
use tempfile::TempDir;

use super::lender::Lender;
use super::{RUNTIME, block_on, eventually};
use crate::layer::{Prefer, Space, SpillSpace};
use crate::memory::MemoryKind;
use crate::snapshots::LocalSnapshots;
use crate::vm::{MAX_COPYING, Vm};

pub const SHAPE: Shape = Shape { vcpus: 1, memory_mib: 4, disk_mib: 2 };
pub const MEMORY_BYTES: usize = (SHAPE.memory_mib as usize) << 20;
pub const DISK_BYTES: usize = (SHAPE.disk_mib as usize) << 20;

/// Two hosts that share a store.
pub struct Region {
    pub hosts: [Arc<LocalSnapshots>; 2],
    pub lenders: [Arc<Lender>; 2],
    pub spill: Arc<SpillSpace>,
    pub dir: TempDir,
}

impl Region {
    pub fn new() -> Self {
        let mut files = getrlimit(Resource::Nofile);
        files.current = files.maximum;
        setrlimit(Resource::Nofile, files).unwrap();
        let dir = TempDir::new().unwrap();
        let store = Store::open(&Location::Folder(dir.path().join("store")), "region").unwrap();
        let authority = Authority::create_or_open(&dir.path().join("certs")).unwrap();
        let credentials =
            block_on(async { authority.credentials(&"worker:lender".parse().unwrap()).unwrap() });
        let hosts = ["a", "b"].map(|host| {
            let cache = Arc::new(Cache::open(&dir.path().join(host), 8 << 20).unwrap());
            let lenders = WorkerChannels::new(&credentials);
            block_on(async {
                let spill = SpillSpace::new(dir.path().to_owned(), u64::MAX, 0);
                // One host acts as if it were short of memory.
                spill.is_wanted.store(host == "b", std::sync::atomic::Ordering::Relaxed);
                LocalSnapshots::start(
                    store.clone(),
                    cache,
                    lenders,
                    dir.path().to_owned(),
                    spill,
                    0,
                )
            })
        });
        let lenders = hosts.clone().map(|host| block_on(Lender::start(host, &credentials)));
        let spill = SpillSpace::new(dir.path().to_owned(), u64::MAX, 0).into();
        Self { hosts, lenders, spill, dir }
    }

    /// A guest whose memory and disk are zeros.
    pub fn boot(&self) -> Guest {
        let disk = tempfile::NamedTempFile::new_in(&self.dir).unwrap();
        disk.as_file().set_len(DISK_BYTES as u64).unwrap();
        let expected = ExpectedState { memory: vec![0; MEMORY_BYTES], disk: vec![0; DISK_BYTES] };
        self.start(0, Source::Boot { disk: disk.path().to_owned() }, expected).0
    }

    pub fn child(&self, host: usize, of: &TestSnapshot) -> Guest {
        let (guest, devices) = self.start(host, Source::Snapshot(of.id), of.expected.clone());
        assert_eq!(devices, of.id.0);
        guest
    }

    /// A child on the other host, whether the snapshot is in the store or not.
    pub fn borrower(&self, of: &TestSnapshot) -> Guest {
        let lender = self.lenders[of.host].address.clone();
        block_on(self.hosts[1 - of.host].borrow(of.id, lender)).unwrap();
        self.child(1 - of.host, of)
    }

    fn start(&self, host: usize, source: Source, expected: ExpectedState) -> (Guest, Vec<u8>) {
        let (vm, socket) = self.open(host);
        let vmm = Vmm::start(socket, || block_on(vm.attach(MemoryKind::Mapped)).unwrap());
        let devices = block_on(vm.bind(source, false)).unwrap();
        (Guest { vm, vmm, host, expected }, devices)
    }

    pub fn open(&self, host: usize) -> (Arc<Vm>, PathBuf) {
        let socket = self.dir.path().join(rand::random::<u64>().to_string());
        let listener = Listener::bind(&socket).unwrap();
        (Arc::new(Vm::new(self.hosts[host].clone(), SHAPE, listener).unwrap()), socket)
    }

    pub fn release(&self, snapshot: &TestSnapshot) {
        block_on(async { self.hosts.iter().for_each(|host| host.release(snapshot.id)) });
    }

    /// Evicts every page that can be, whoever needs it.
    pub fn evict(&self, host: usize, prefer: Prefer) {
        for layer in self.hosts[host].layers().iter().filter(|it| it.space() == Space::Memory) {
            layer.evict(&RangeSet::new(), &self.spill, prefer);
            layer.compact_spill_file(&self.spill).unwrap();
        }
    }

    /// Waits until no layer is left, in memory or as an open file.
    pub fn assert_empty(&self) {
        eventually("every layer is freed", || {
            let files = std::fs::read_dir("/proc/self/fd").unwrap();
            let mut files = files.filter_map(|file| file.ok()?.path().read_link().ok());
            !files.any(|file| file.starts_with(&self.dir))
                && self.hosts.iter().all(|host| host.memory_bytes() == 0)
        });
    }
}

/// A guest's memory. It is never borrowed, because the pager remaps it at any time.
#[derive(Clone, Copy)]
pub struct Ram(pub usize);

impl Ram {
    fn at(self, range: &Range<usize>) -> *mut u8 {
        assert!(range.start <= range.end && range.end <= MEMORY_BYTES);
        (self.0 + range.start) as *mut u8
    }

    pub fn read(self, range: Range<usize>) -> Vec<u8> {
        let mut bytes = vec![0; range.len()];
        // SAFETY: the range is inside the mapping, which lasts until its VMM is ended.
        unsafe { self.at(&range).copy_to_nonoverlapping(bytes.as_mut_ptr(), bytes.len()) };
        bytes
    }

    pub fn write(self, offset: usize, bytes: &[u8]) {
        let at = self.at(&(offset..offset + bytes.len()));
        // SAFETY: as in `read`.
        unsafe { at.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
    }

    /// Drops pages behind the pager's back.
    pub fn lose(self, range: Range<usize>) {
        // SAFETY: as in `read`, and the mapping contains no Rust value.
        unsafe { madvise(self.at(&range).cast(), range.len(), Advice::LinuxDontNeed) }.unwrap();
    }
}

pub struct Vmm {
    pub ram: Ram,
    memory: &'static VmmMemory,
    mapper: JoinHandle<std::io::Result<()>>,
}

impl Vmm {
    pub fn start(socket: PathBuf, attach: impl FnOnce()) -> Self {
        // `serve` finds the placeholder by name, so a process can have only one at a time.
        static ATTACHING: Mutex<()> = Mutex::new(());
        let _alone = ATTACHING.lock();
        let placeholder = socket.with_file_name(mapping::PLACEHOLDER);
        let file = File::create_new(&placeholder).unwrap();
        let anywhere = std::ptr::null_mut();
        // SAFETY: the kernel picks an unused address.
        let address =
            unsafe { mmap(anywhere, MEMORY_BYTES, ProtFlags::READ, MapFlags::SHARED, &file, 0) };
        let memory: &VmmMemory = Box::leak(Box::default());
        let mapper = std::thread::spawn(move || memory.serve(&socket));
        attach();
        std::fs::remove_file(placeholder).unwrap();
        Self { ram: Ram(address.unwrap() as usize), memory, mapper }
    }

    /// The pager hangs up only when its fault thread and every task have let go of the memory.
    pub fn wait_for_hang_up(&self) {
        eventually("the pager lets go of the VMM", || self.mapper.is_finished());
    }

    pub fn end(self) {
        self.wait_for_hang_up();
        // SAFETY: the pager has gone, and the tests use no `Ram` after its VMM.
        unsafe { munmap(self.ram.0 as *mut _, MEMORY_BYTES) }.unwrap();
    }
}

#[derive(Clone)]
pub struct ExpectedState {
    pub memory: Vec<u8>,
    pub disk: Vec<u8>,
}

pub struct TestSnapshot {
    pub id: SnapshotId,
    pub host: usize,
    pub expected: ExpectedState,
}

pub struct Guest {
    pub vm: Arc<Vm>,
    pub vmm: Vmm,
    pub host: usize,
    pub expected: ExpectedState,
}

impl Guest {
    pub fn write(&mut self, offset: usize, bytes: &[u8]) {
        self.vmm.ram.write(offset, bytes);
        self.expected.memory[offset..][..bytes.len()].copy_from_slice(bytes);
    }

    /// Reports the whole pages in `bytes` as free.
    pub fn free(&mut self, bytes: Range<usize>) {
        let start = bytes.start / PAGE_BYTES * PAGE_BYTES;
        let end = bytes.end.next_multiple_of(PAGE_BYTES);
        let address = |offset| (self.vmm.ram.0 + offset) as u64;
        self.vmm.memory.free(address(start)..address(end)).unwrap().unwrap();
        self.expected.memory[start..end].fill(0);
    }

    pub fn shrink(&self, pages: Range<Page>) {
        let _runtime = RUNTIME.enter();
        self.vm.shrink(pages, true).unwrap();
    }

    pub fn discard(&mut self, bytes: Range<usize>) {
        block_on(self.vm.disk.discard(bytes.start as u64..bytes.end as u64)).unwrap();
        self.expected.disk[bytes].fill(0);
    }

    pub fn write_disk(&mut self, offset: usize, bytes: &[u8]) {
        block_on(self.vm.disk.write(offset as u64, bytes)).unwrap();
        self.expected.disk[offset..][..bytes.len()].copy_from_slice(bytes);
    }

    #[track_caller]
    pub fn check_memory(&self, range: Range<usize>) {
        assert_same("memory", range.start, &self.vmm.ram.read(range), &self.expected.memory);
    }

    #[track_caller]
    pub fn check_disk(&self, range: Range<usize>) {
        let (read, skip) = self.vm.disk.read(range.start as u64, range.len()).unwrap();
        let pages = block_on(read.finish()).unwrap();
        assert_same("disk", range.start, &pages[skip..][..range.len()], &self.expected.disk);
    }

    /// The capture is still copying when this returns.
    pub fn capture(&self) -> TestSnapshot {
        let captured = self.next_snapshot();
        block_on(self.vm.prepare_capture(Contents::Everything)).unwrap();
        block_on(self.vm.clone().take_capture(captured.id, captured.id.0.to_vec())).unwrap();
        captured
    }

    pub fn next_snapshot(&self) -> TestSnapshot {
        TestSnapshot {
            id: SnapshotId(rand::random()),
            host: self.host,
            expected: self.expected.clone(),
        }
    }

    pub fn await_copies(&self) {
        block_on(self.vm.await_copies(MAX_COPYING));
    }

    #[track_caller]
    pub fn check_and_close(self) {
        self.check_memory(0..MEMORY_BYTES);
        self.check_disk(0..DISK_BYTES);
        self.vm.failure.check().unwrap();
        self.close().end();
    }

    pub fn close(self) -> Vmm {
        block_on(self.vm.close());
        self.vmm
    }
}

#[track_caller]
pub fn assert_same(space: &str, offset: usize, found: &[u8], whole: &[u8]) {
    let expected = &whole[offset..][..found.len()];
    if found != expected {
        let at = found.iter().zip(expected).position(|(a, b)| a != b).unwrap();
        panic!("{space} has {} at {:#x}, not {}", found[at], offset + at, expected[at]);
    }
}
