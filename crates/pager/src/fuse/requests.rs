//! Answers the kernel's requests. A file's handle is the id of the VM that opened it.

use std::ffi::OsStr;
use std::io;
use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use forkyard_rpc::pager::VmId;
use forkyard_snapshot_format::PAGE_BYTES;
use forkyard_sys::mapping::{DISK_FILE, MEMORY_FILE};
use fuser::{
    Errno, FileAttr, FileHandle, FileType, Filesystem, FopenFlags, Generation, INodeNo,
    KernelConfig, LockOwner, OpenAccMode, OpenFlags, ReplyAttr, ReplyData, ReplyEmpty, ReplyEntry,
    ReplyOpen, ReplyWrite, Request, WriteFlags,
};
use rustix::fs::FallocateFlags;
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
            Node::Folder(id) | Node::Disk(id) => Some((id, self.folder(id).filter(|f| may(f))?)),
            Node::Memory(_) => (self.folders.read().iter())
                .find(|(_, folder)| folder.memory.get() == Some(&node) && may(folder))
                .map(|(id, folder)| (*id, folder.clone())),
        }
    }

    fn attributes(&self, node: Node) -> Option<FileAttr> {
        let (kind, perm, size) = match (node, self.owner(node, Some(ROOT))) {
            (Node::Root, _) | (Node::Folder(_), Some(_)) => (FileType::Directory, 0o111, 0),
            (Node::Disk(_), Some((_, it))) => (FileType::RegularFile, 0o600, it.size(node)),
            (Node::Memory(_), Some((_, it))) => (FileType::RegularFile, 0o400, it.size(node)),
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
            _ => None,
        }
    }
}

impl Folder {
    fn size(&self, node: Node) -> u64 {
        match node {
            Node::Disk(_) => self.vm.shape.disk_bytes(),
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
        let Some((VmId(id), _)) = self.owner(node, request.uid()) else {
            return reply.error(Errno::EACCES);
        };
        let caching = match (node, flags.acc_mode()) {
            // The layers' files are in the page cache once. Caching here would add a copy for each VM.
            (Node::Disk(_), _) => FopenFlags::FOPEN_DIRECT_IO,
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
        if length == 0 {
            return reply.data(&[]);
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
        let (node @ Node::Disk(_), Some(folder)) = (Node::of(inode), self.folder(VmId(id))) else {
            return reply.error(Errno::EIO);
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
