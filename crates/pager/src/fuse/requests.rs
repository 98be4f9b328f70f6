//! Answers the kernel's requests. A file's handle is the id of the VM that opened it.

use std::ffi::OsStr;
use std::io;
use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use forkyard_agent_protocol::discard;
use forkyard_rpc::pager::VmId;
use forkyard_snapshot_format::{PAGE_BYTES, offset_of, pages_in};
use forkyard_sys::jail::signal_on_close;
use forkyard_sys::mapping::{DISCARDS_FILE, DISK_FILE, LIFELINE_FILE, MEMORY_FILE};
use fuser::{
    Errno, FileAttr, FileHandle, FileType, Filesystem, FopenFlags, Generation, INodeNo,
    KernelConfig, LockOwner, OpenAccMode, OpenFlags, ReplyAttr, ReplyData, ReplyEmpty, ReplyEntry,
    ReplyOpen, ReplyWrite, Request, WriteFlags,
};
use rangemap::RangeSet;
use rustix::fs::FallocateFlags;
use rustix::process::Signal;
use tokio::runtime::Handle;

use super::{Folder, Folders, Node};
use crate::error::Error;
use crate::image::PendingRead;

/// The kernel may cache attributes this long, since no name comes to mean another file and no size
/// changes.
const ATTRIBUTES_TTL: Duration = Duration::from_secs(24 * 3600);

/// The kernel reads memory in the background. With its usual dozen requests, guests that wait for
/// the store would delay all the others.
const BACKGROUND_READS: u16 = 4096;

const ROOT: u32 = 0;

const LIFELINE_CONTENTS: &[u8] = b"{}";

/// A list of discards moves no data but has many ranges, so it counts as the largest request.
const DISCARDS_COST_BYTES: usize = 1 << 20;

pub struct FuseServer {
    pub(super) folders: Folders,
    pub runtime: Handle,
}

impl FuseServer {
    fn folder(&self, id: VmId) -> Option<Arc<Folder>> {
        self.folders.read().get(&id).cloned()
    }

    /// Finds a VM that has `node`, and whose files `user` may open.
    fn owner(&self, node: Node, user: Option<u32>) -> Option<(VmId, Arc<Folder>)> {
        let may =
            |folder: &Folder| user.is_some_and(|u| u == ROOT || folder.user.get() == Some(&u));
        match node {
            Node::Root => None,
            Node::Folder(id) | Node::Disk(id) | Node::Discards(id) | Node::Lifeline(id) => {
                Some((id, self.folder(id).filter(|f| may(f))?))
            }
            Node::Memory(_) => (self.folders.read().iter())
                .find(|(_, folder)| folder.memory.get() == Some(&node) && may(folder))
                .map(|(id, folder)| (*id, folder.clone())),
        }
    }

    fn attributes(&self, node: Node) -> Option<FileAttr> {
        let (kind, perm, size) = match (node, self.owner(node, Some(ROOT))) {
            (Node::Root, _) | (Node::Folder(_), Some(_)) => (FileType::Directory, 0o111, 0),
            (Node::Disk(_) | Node::Discards(_), Some((_, it))) => {
                (FileType::RegularFile, 0o600, it.size(node))
            }
            (Node::Memory(_) | Node::Lifeline(_), Some((_, it))) => {
                (FileType::RegularFile, 0o400, it.size(node))
            }
            (_, None) => return None,
        };
        Some(FileAttr {
            ino: node.inode(),
            size,
            blocks: size / 512,
            atime: UNIX_EPOCH,
            mtime: UNIX_EPOCH,
            ctime: UNIX_EPOCH,
            crtime: UNIX_EPOCH,
            kind,
            perm,
            nlink: 1,
            uid: 0,
            gid: 0,
            rdev: 0,
            blksize: 4096,
            flags: 0,
        })
    }

    fn child(&self, parent: Node, name: &str) -> Option<Node> {
        match (parent, name) {
            (Node::Root, _) => Some(Node::Folder(VmId(name.parse().ok()?))),
            (Node::Folder(id), DISK_FILE) => Some(Node::Disk(id)),
            (Node::Folder(id), MEMORY_FILE) => self.folder(id)?.memory.get().copied(),
            (Node::Folder(id), DISCARDS_FILE) => Some(Node::Discards(id)),
            (Node::Folder(id), LIFELINE_FILE) => Some(Node::Lifeline(id)),
            _ => None,
        }
    }

    /// Only the first process to ask is tied. That is the VMM, before its user is known and before
    /// it has a guest.
    fn tie(&self, id: VmId, pid: u32) -> Result<(), Errno> {
        let folder =
            self.folder(id).filter(|it| it.lifeline.get().is_none()).ok_or(Errno::EACCES)?;
        let lifeline = signal_on_close(pid as i32, Signal::HUP)?;
        folder.lifeline.set(lifeline).map_err(|_| Errno::EACCES)
    }

    /// Discards the pages of the disk that a list names.
    fn discard(&self, folder: Arc<Folder>, node: Node, list: &[u8], reply: ReplyWrite) {
        let Some(ranges) = discard::decode(list, pages_in(folder.vm.shape.disk_mib)) else {
            return reply.error(Errno::EINVAL);
        };
        let must_wait = !folder.throttle.admits_at_once(DISCARDS_COST_BYTES);
        self.runtime.spawn(async move {
            let discard = async {
                for pages in RangeSet::from_iter(ranges) {
                    folder.vm.disk.discard(offset_of(pages.start)..offset_of(pages.end)).await?;
                }
                Ok(())
            };
            match folder.run_async((node, DISCARDS_COST_BYTES, must_wait), discard).await {
                Ok(()) => reply.written(discard::LIST_BYTES as u32),
                Err(errno) => reply.error(errno),
            }
        });
    }
}

impl Folder {
    fn size(&self, node: Node) -> u64 {
        match node {
            Node::Disk(_) => self.vm.shape.disk_bytes(),
            Node::Discards(_) => discard::LIST_BYTES as u64,
            Node::Lifeline(_) => LIFELINE_CONTENTS.len() as u64,
            _ => self.vm.shape.memory_bytes(),
        }
    }

    fn read(&self, node: Node, offset: u64, length: usize) -> Result<(PendingRead, usize), Error> {
        match node {
            Node::Disk(_) => self.vm.disk.read(offset, length),
            _ => self.vm.read_memory(offset, length),
        }
    }

    /// Handles a failed request. A lost disk read or write fails the VM, since its guest's state
    /// cannot be trusted any more. A read of memory fails the VM only if it is of one page: the
    /// kernel reads ahead, and after a failure asks again for the one page that is needed.
    fn fail(&self, node: Node, length: usize, error: &Error) -> Errno {
        if matches!(node, Node::Disk(_)) || length <= PAGE_BYTES {
            self.vm.failure.raise(error);
        }
        Errno::EIO
    }

    /// Runs `work` unless the VM ends first. With `must_wait`, it first waits for the throttle.
    async fn run_async<T>(
        &self,
        (node, length, must_wait): (Node, usize, bool),
        work: impl Future<Output = Result<T, Error>>,
    ) -> Result<T, Errno> {
        let work = async {
            if must_wait {
                self.throttle.admit(length).await;
            }
            work.await
        };
        tokio::select! {
            done = work => done.map_err(|error| self.fail(node, length, &error)),
            _ = self.vm.failure.raised() => Err(Errno::EIO),
        }
    }
}

impl Filesystem for FuseServer {
    fn init(&mut self, _: &Request, kernel: &mut KernelConfig) -> io::Result<()> {
        // This call refuses only zero.
        _ = kernel.set_max_background(BACKGROUND_READS);
        Ok(())
    }

    fn lookup(&self, _: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        let child = name.to_str().and_then(|name| self.child(Node::of(parent), name));
        match child.and_then(|child| self.attributes(child)) {
            Some(attributes) => reply.entry(&ATTRIBUTES_TTL, &attributes, Generation(0)),
            None => reply.error(Errno::ENOENT),
        }
    }

    fn getattr(&self, _: &Request, inode: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        match self.attributes(Node::of(inode)) {
            Some(attributes) => reply.attr(&ATTRIBUTES_TTL, &attributes),
            None => reply.error(Errno::ENOENT),
        }
    }

    fn open(&self, request: &Request, inode: INodeNo, flags: OpenFlags, _: bool, reply: ReplyOpen) {
        let node = Node::of(inode);
        if let Node::Lifeline(id) = node {
            return match self.tie(id, request.pid()) {
                Ok(()) => reply.opened(
                    FileHandle(id.0),
                    FopenFlags::FOPEN_DIRECT_IO | FopenFlags::FOPEN_NOFLUSH,
                ),
                Err(errno) => reply.error(errno),
            };
        }
        let Some((VmId(id), _)) = self.owner(node, request.uid()) else {
            return reply.error(Errno::EACCES);
        };
        let caching = match (node, flags.acc_mode()) {
            // The layers' files are in the page cache once. Caching here would add a copy for each VM.
            (Node::Disk(_) | Node::Discards(_), _) => FopenFlags::FOPEN_DIRECT_IO,
            (_, OpenAccMode::O_RDONLY) => FopenFlags::FOPEN_KEEP_CACHE,
            _ => return reply.error(Errno::EACCES),
        };
        reply.opened(FileHandle(id), caching | FopenFlags::FOPEN_NOFLUSH);
    }

    fn read(
        &self,
        _: &Request,
        inode: INodeNo,
        FileHandle(id): FileHandle,
        offset: u64,
        length: u32,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyData,
    ) {
        let Some(folder) = self.folder(VmId(id)) else { return reply.error(Errno::EIO) };
        let node = Node::of(inode);
        let length = folder.size(node).saturating_sub(offset).min(length.into()) as usize;
        match node {
            _ if length == 0 => return reply.data(&[]),
            Node::Discards(_) => return reply.data(&[0; discard::LIST_BYTES][..length]),
            Node::Lifeline(_) => {
                return reply.data(&LIFELINE_CONTENTS[offset as usize..][..length]);
            }
            _ => {}
        }
        let must_wait = matches!(node, Node::Disk(_)) && !folder.throttle.admits_at_once(length);
        let (read, skip) = match folder.read(node, offset, length) {
            Ok(started) => started,
            Err(error) => return reply.error(folder.fail(node, length, &error)),
        };
        if let Some(pages) = read.done().filter(|_| !must_wait) {
            return reply.data(&pages[skip..][..length]);
        }
        self.runtime.spawn(async move {
            match folder.run_async((node, length, must_wait), read.finish()).await {
                Ok(pages) => reply.data(&pages[skip..][..length]),
                Err(errno) => reply.error(errno),
            }
        });
    }

    fn write(
        &self,
        _: &Request,
        inode: INodeNo,
        FileHandle(id): FileHandle,
        offset: u64,
        bytes: &[u8],
        _: WriteFlags,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyWrite,
    ) {
        let (node, folder) = match (Node::of(inode), self.folder(VmId(id))) {
            (node @ Node::Disk(_), Some(folder)) => (node, folder),
            (node @ Node::Discards(_), Some(folder)) => {
                return self.discard(folder, node, bytes, reply);
            }
            _ => return reply.error(Errno::EIO),
        };
        let length = bytes.len();
        if folder.size(node).saturating_sub(offset) < length as u64 {
            return reply.error(Errno::EFBIG);
        }
        let answer = move |written: Result<(), Errno>| match written {
            Ok(()) => reply.written(length as u32),
            Err(errno) => reply.error(errno),
        };
        let must_wait = !folder.throttle.admits_at_once(length);
        if !must_wait && let Some(written) = folder.vm.disk.write_at_once(offset, bytes) {
            return answer(written.map_err(|error| folder.fail(node, length, &error)));
        }
        let bytes = bytes.to_vec();
        self.runtime.spawn(async move {
            let write = folder.vm.disk.write(offset, &bytes);
            answer(folder.run_async((node, length, must_wait), write).await)
        });
    }

    /// Punches a hole in a disk, or zeroes a range of it, which comes to the same.
    fn fallocate(
        &self,
        _: &Request,
        inode: INodeNo,
        FileHandle(id): FileHandle,
        offset: u64,
        length: u64,
        mode: i32,
        reply: ReplyEmpty,
    ) {
        let (node @ Node::Disk(_), Some(folder)) = (Node::of(inode), self.folder(VmId(id))) else {
            return reply.error(Errno::EIO);
        };
        if folder.size(node).saturating_sub(offset) < length {
            return reply.error(Errno::EFBIG);
        }
        let zeroing = FallocateFlags::PUNCH_HOLE | FallocateFlags::ZERO_RANGE;
        if !FallocateFlags::from_bits_retain(mode as u32).intersects(zeroing) {
            return reply.ok();
        }
        // A discard moves no data, so it counts as the smallest request.
        let must_wait = !folder.throttle.admits_at_once(1);
        self.runtime.spawn(async move {
            let discard = folder.vm.disk.discard(offset..offset + length);
            match folder.run_async((node, 1, must_wait), discard).await {
                Ok(()) => reply.ok(),
                Err(errno) => reply.error(errno),
            }
        });
    }

    fn fsync(&self, _: &Request, _: INodeNo, _: FileHandle, _: bool, reply: ReplyEmpty) {
        reply.ok();
    }
}
