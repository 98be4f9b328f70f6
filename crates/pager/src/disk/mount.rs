//! Shows each VM's disk as one raw file, through FUSE. The host never looks inside it.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use forkyard_rpc::pager::VmId;
use fuser::{
    Errno, FileAttr, FileHandle, FileType, Filesystem, FopenFlags, Generation, INodeNo, LockOwner,
    MountOption, OpenFlags, ReplyAttr, ReplyData, ReplyEmpty, ReplyEntry, ReplyOpen, ReplyWrite,
    Request, WriteFlags,
};
use parking_lot::RwLock;
use tokio::runtime::Handle;

use super::Disk;
use crate::error::{Doing, Error};

const THREADS: usize = 4;

/// A disk's size never changes.
const ATTRIBUTES_LAST: Duration = Duration::from_secs(24 * 3600);

/// By inode, which is also the file's name.
type Disks = Arc<RwLock<HashMap<u64, Arc<Disk>>>>;

pub struct Mount {
    disks: Disks,
    /// The mount as other processes reach it: it is in the pager's mount namespace alone.
    path: PathBuf,
}

impl Mount {
    pub fn at(dir: &Path) -> Result<Self, Error> {
        std::fs::create_dir_all(dir).doing("make a mount point")?;
        let dir = dir.canonicalize().doing("make a mount point")?;
        let disks = Disks::default();
        let mut config = fuser::Config::default();
        config.mount_options = vec![MountOption::FSName("forkyard".into()), MountOption::NoAtime];
        config.n_threads = Some(THREADS);
        let files = Files { disks: disks.clone(), runtime: Handle::current() };
        let session =
            fuser::Session::new(files, &dir, &config).doing("mount FUSE for the disks")?;
        std::thread::spawn(move || session.run());
        let root = PathBuf::from(format!("/proc/{}/root", std::process::id()));
        Ok(Self { disks, path: root.join(dir.strip_prefix("/").unwrap_or(&dir)) })
    }

    pub fn add(&self, vm: VmId, disk: Arc<Disk>) -> PathBuf {
        self.disks.write().insert(inode(vm), disk);
        self.path.join(inode(vm).to_string())
    }

    pub fn remove(&self, vm: VmId) {
        self.disks.write().remove(&inode(vm));
    }
}

fn inode(vm: VmId) -> u64 {
    INodeNo::ROOT.0 + 1 + vm.0
}

struct Files {
    disks: Disks,
    runtime: Handle,
}

impl Files {
    fn disk(&self, inode: INodeNo) -> Option<Arc<Disk>> {
        self.disks.read().get(&inode.0).cloned()
    }

    fn attributes(&self, ino: INodeNo) -> Option<FileAttr> {
        let (kind, perm, size) = match ino {
            INodeNo::ROOT => (FileType::Directory, 0o100, 0),
            _ => (FileType::RegularFile, 0o600, self.disk(ino)?.size()),
        };
        Some(FileAttr {
            ino,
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
}

impl Disk {
    /// A guest whose disk has lost a read or a write is not to be trusted with its state any more.
    fn fail(&self, error: &Error) -> Errno {
        self.alarm.raise(error);
        Errno::EIO
    }

    /// Runs `work` unless the VM ends first.
    async fn unless_ended<T>(
        &self,
        work: impl Future<Output = Result<T, Error>>,
    ) -> Result<T, Errno> {
        tokio::select! {
            done = work => done.map_err(|error| self.fail(&error)),
            _ = self.alarm.raised() => Err(Errno::EIO),
        }
    }
}

impl Filesystem for Files {
    fn lookup(&self, _: &Request, _: INodeNo, name: &OsStr, reply: ReplyEntry) {
        let inode = name.to_str().and_then(|name| name.parse().ok()).map(INodeNo);
        match inode.filter(|inode| *inode != INodeNo::ROOT).and_then(|i| self.attributes(i)) {
            Some(attributes) => reply.entry(&ATTRIBUTES_LAST, &attributes, Generation(0)),
            None => reply.error(Errno::ENOENT),
        }
    }

    fn getattr(&self, _: &Request, inode: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        match self.attributes(inode) {
            Some(attributes) => reply.attr(&ATTRIBUTES_LAST, &attributes),
            None => reply.error(Errno::ENOENT),
        }
    }

    fn open(&self, _: &Request, _: INodeNo, _: OpenFlags, _: bool, reply: ReplyOpen) {
        // The layers' files are in the page cache once. Caching here would add a copy for each VM.
        reply.opened(FileHandle(0), FopenFlags::FOPEN_DIRECT_IO | FopenFlags::FOPEN_NOFLUSH);
    }

    fn read(
        &self,
        _: &Request,
        inode: INodeNo,
        _: FileHandle,
        offset: u64,
        length: u32,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyData,
    ) {
        let Some(disk) = self.disk(inode) else { return reply.error(Errno::EIO) };
        let length = disk.size().saturating_sub(offset).min(length.into()) as usize;
        if length == 0 {
            return reply.data(&[]);
        }
        let (reading, skip) = match disk.read(offset, length) {
            Ok(started) => started,
            Err(error) => return reply.error(disk.fail(&error)),
        };
        if let Some(pages) = reading.done() {
            return reply.data(&pages[skip..][..length]);
        }
        self.runtime.spawn(async move {
            match disk.unless_ended(reading.finish()).await {
                Ok(pages) => reply.data(&pages[skip..][..length]),
                Err(errno) => reply.error(errno),
            }
        });
    }

    fn write(
        &self,
        _: &Request,
        inode: INodeNo,
        _: FileHandle,
        offset: u64,
        bytes: &[u8],
        _: WriteFlags,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyWrite,
    ) {
        let Some(disk) = self.disk(inode) else { return reply.error(Errno::EIO) };
        if disk.size().saturating_sub(offset) < bytes.len() as u64 {
            return reply.error(Errno::EFBIG);
        }
        let length = bytes.len() as u32;
        let answer = move |written: Result<(), Errno>| match written {
            Ok(()) => reply.written(length),
            Err(errno) => reply.error(errno),
        };
        if let Some(written) = disk.write_at_once(offset, bytes) {
            return answer(written.map_err(|error| disk.fail(&error)));
        }
        let bytes = bytes.to_vec();
        self.runtime
            .spawn(async move { answer(disk.unless_ended(disk.write(offset, &bytes)).await) });
    }

    fn fsync(&self, _: &Request, _: INodeNo, _: FileHandle, _: bool, reply: ReplyEmpty) {
        reply.ok();
    }
}
