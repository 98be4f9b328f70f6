//! The kernel's requests to a mounted volume, one at a time.

use std::ffi::OsStr;
use std::io;
use std::path::Path;
use std::time::{SystemTime, UNIX_EPOCH};

use forkyard_agent_protocol::volume::{Action, Attributes, Kind, Stat};
use fuser::*;
use parking_lot::Mutex;
use rustix::fs::OFlags;

use super::files::{OpenFiles, random};
use super::replies::{BLOCK_BYTES, attr, attributes, data, empty, entry, kind_of, ttl};

/// The page cache has one copy of a file, and its readers may have different versions open.
const CACHING: FopenFlags = FopenFlags::FOPEN_DIRECT_IO;
/// A volume has no size, and programs that find no room refuse to write.
const BLOCKS: u64 = 1 << 30;

pub struct Requests(pub Mutex<OpenFiles>);

fn text(name: &OsStr) -> io::Result<String> {
    Ok(name.to_str().ok_or(rustix::io::Errno::ILSEQ)?.to_owned())
}

fn has(flags: i32, flag: OFlags) -> bool {
    OFlags::from_bits_retain(flags.cast_unsigned()).contains(flag)
}

impl Requests {
    fn find(&self, parent: INodeNo, name: &OsStr) -> io::Result<Stat> {
        let files = self.0.lock();
        files
            .worker
            .ask_for_node(parent.0, Action::Find { name: text(name)? })
            .map(|stat| files.with_draft(stat))
    }

    fn make(
        &self,
        parent: INodeNo,
        name: &OsStr,
        kind: Kind,
        mode: u32,
        Owner { uid, gid }: Owner,
    ) -> io::Result<Stat> {
        let attributes =
            Attributes { mode: Some(mode), uid: Some(uid), gid: Some(gid), modified_ms: None };
        self.0.lock().worker.ask_for_node(
            parent.0,
            Action::Make { name: text(name)?, new: random()?, kind, attributes },
        )
    }

    fn remove(&self, parent: INodeNo, name: &OsStr) -> io::Result<()> {
        let child = self.find(parent, name)?.inode;
        let mut files = self.0.lock();
        files.worker.ask(parent.0, Action::Remove { name: text(name)?, child }, None)?;
        files.unlinked(child);
        Ok(())
    }

    fn open_file(&self, inode: u64, flags: i32) -> io::Result<u64> {
        let mut files = self.0.lock();
        let stat =
            files.worker.ask_for_node(inode, Action::Stat).map_err(|error| match error.kind() {
                io::ErrorKind::NotFound => rustix::io::Errno::STALE.into(),
                _ => error,
            })?;
        files.open(stat, has(flags, OFlags::TRUNC))
    }
}

impl Filesystem for Requests {
    fn init(&mut self, _: &Request, kernel: &mut KernelConfig) -> io::Result<()> {
        // Without this, emptying a file would be published before anything is written to it.
        _ = kernel.add_capabilities(InitFlags::FUSE_ATOMIC_O_TRUNC);
        // The agent's buffer for a request is as large as this, and is the guest's memory.
        _ = kernel.set_max_write(BLOCK_BYTES);
        Ok(())
    }

    fn lookup(&self, _: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        entry(reply, self.find(parent, name));
    }

    fn getattr(&self, _: &Request, inode: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        attr(reply, self.0.lock().stat(inode.0));
    }

    fn setattr(
        &self,
        _: &Request,
        inode: INodeNo,
        mode: Option<u32>,
        uid: Option<u32>,
        gid: Option<u32>,
        size: Option<u64>,
        _: Option<TimeOrNow>,
        mtime: Option<TimeOrNow>,
        _: Option<SystemTime>,
        handle: Option<FileHandle>,
        _: Option<SystemTime>,
        _: Option<SystemTime>,
        _: Option<SystemTime>,
        _: Option<BsdFileFlags>,
        _: bool,
        reply: ReplyAttr,
    ) {
        let modified_ms = mtime.map(|time| match time {
            TimeOrNow::SpecificTime(time) => time,
            TimeOrNow::Now => SystemTime::now(),
        });
        let modified_ms = modified_ms
            .map(|time| time.duration_since(UNIX_EPOCH).map_or(0, |it| it.as_millis() as u64));
        attr(
            reply,
            self.0.lock().set(
                inode.0,
                handle.map(|it| it.0),
                size,
                Attributes { mode, uid, gid, modified_ms },
            ),
        );
    }

    fn readlink(&self, _: &Request, inode: INodeNo, reply: ReplyData) {
        let target = self.0.lock().stat(inode.0).and_then(|stat| match stat.kind {
            Kind::Link(target) => Ok(target.into()),
            _ => Err(rustix::io::Errno::INVAL.into()),
        });
        data(reply, target);
    }

    fn mkdir(
        &self,
        _: &Request,
        parent: INodeNo,
        name: &OsStr,
        mode: u32,
        _: u32,
        owner: Owner,
        reply: ReplyEntry,
    ) {
        entry(reply, self.make(parent, name, Kind::Folder, mode, owner));
    }

    fn symlink(
        &self,
        _: &Request,
        parent: INodeNo,
        name: &OsStr,
        target: &Path,
        owner: Owner,
        reply: ReplyEntry,
    ) {
        entry(
            reply,
            text(target.as_os_str())
                .and_then(|it| self.make(parent, name, Kind::Link(it), 0o777, owner)),
        );
    }

    fn unlink(&self, _: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        empty(reply, self.remove(parent, name));
    }

    fn rmdir(&self, _: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        empty(reply, self.remove(parent, name));
    }

    fn rename(
        &self,
        _: &Request,
        parent: INodeNo,
        name: &OsStr,
        to: INodeNo,
        new_name: &OsStr,
        flags: RenameFlags,
        _: Option<Owner>,
        reply: ReplyEmpty,
    ) {
        let rename = || {
            if !(flags - RenameFlags::RENAME_NOREPLACE).is_empty() {
                return Err(rustix::io::Errno::INVAL.into());
            }
            let moved = self.find(parent, name)?;
            let replaced = self.find(to, new_name);
            let mut files = self.0.lock();
            files.worker.ask(
                moved.inode,
                Action::Move { parent: to.0, name: text(new_name)?, replace: flags.is_empty() },
                None,
            )?;
            replaced.into_iter().for_each(|old| files.unlinked(old.inode));
            Ok(())
        };
        empty(reply, rename());
    }

    fn create(
        &self,
        _: &Request,
        parent: INodeNo,
        name: &OsStr,
        mode: u32,
        _: u32,
        flags: i32,
        _: bool,
        owner: Owner,
        reply: ReplyCreate,
    ) {
        let made = match self.make(parent, name, Kind::File, mode, owner) {
            // Another sandbox made it just now. With `ESTALE`, the kernel looks again, and checks
            // access.
            Err(error)
                if error.kind() == io::ErrorKind::AlreadyExists && !has(flags, OFlags::EXCL) =>
            {
                Err(rustix::io::Errno::STALE.into())
            }
            made => made,
        };
        match made.and_then(|stat| {
            Ok((self.0.lock().open(stat.clone(), has(flags, OFlags::TRUNC))?, stat))
        }) {
            Ok((handle, stat)) => reply.created(
                ttl(&stat),
                &attributes(&stat),
                Generation(0),
                FileHandle(handle),
                CACHING,
            ),
            Err(error) => reply.error(error.into()),
        }
    }

    fn open(&self, _: &Request, inode: INodeNo, flags: OpenFlags, _: bool, reply: ReplyOpen) {
        match self.open_file(inode.0, flags.0) {
            Ok(handle) => reply.opened(FileHandle(handle), CACHING),
            Err(error) => reply.error(error.into()),
        }
    }

    fn read(
        &self,
        _: &Request,
        _: INodeNo,
        handle: FileHandle,
        offset: u64,
        length: u32,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyData,
    ) {
        data(reply, self.0.lock().read(handle.0, offset, length));
    }

    fn write(
        &self,
        _: &Request,
        _: INodeNo,
        handle: FileHandle,
        offset: u64,
        bytes: &[u8],
        _: WriteFlags,
        flags: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyWrite,
    ) {
        match self.0.lock().write(
            handle.0,
            (!has(flags.0, OFlags::APPEND)).then_some(offset),
            bytes,
        ) {
            Ok(()) => reply.written(bytes.len() as u32),
            Err(error) => reply.error(error.into()),
        }
    }

    fn flush(&self, _: &Request, _: INodeNo, handle: FileHandle, _: LockOwner, reply: ReplyEmpty) {
        empty(reply, self.0.lock().flush(handle.0));
    }

    fn fsync(&self, _: &Request, _: INodeNo, handle: FileHandle, _: bool, reply: ReplyEmpty) {
        empty(reply, self.0.lock().publish(handle.0));
    }

    fn release(
        &self,
        _: &Request,
        _: INodeNo,
        handle: FileHandle,
        _: OpenFlags,
        _: Option<LockOwner>,
        _: bool,
        reply: ReplyEmpty,
    ) {
        empty(reply, self.0.lock().release(handle.0));
    }

    fn opendir(&self, _: &Request, _: INodeNo, _: OpenFlags, reply: ReplyOpen) {
        match random() {
            Ok(handle) => reply.opened(FileHandle(handle), FopenFlags::empty()),
            Err(error) => reply.error(error.into()),
        }
    }

    fn readdir(
        &self,
        _: &Request,
        inode: INodeNo,
        handle: FileHandle,
        offset: u64,
        mut reply: ReplyDirectory,
    ) {
        let mut files = self.0.lock();
        let listing = match files.listing(inode.0, handle.0, offset == 0) {
            Ok(listing) => listing,
            Err(error) => return reply.error(error.into()),
        };
        let dots = [".", ".."]
            .map(|name| (inode, FileType::Directory, name))
            .into_iter()
            .skip(offset as usize);
        let rest = listing.iter().skip((offset as usize).saturating_sub(2));
        let all = dots.chain(rest.map(|it| (INodeNo(it.inode), kind_of(it), it.name.as_str())));
        _ = (offset + 1..)
            .zip(all)
            .any(|(next, (inode, kind, name))| reply.add(inode, next, kind, name));
        reply.ok();
    }

    fn releasedir(
        &self,
        _: &Request,
        _: INodeNo,
        handle: FileHandle,
        _: OpenFlags,
        reply: ReplyEmpty,
    ) {
        self.0.lock().forget_listing(handle.0);
        reply.ok();
    }

    fn statfs(&self, _: &Request, _: INodeNo, reply: ReplyStatfs) {
        reply.statfs(BLOCKS, BLOCKS, BLOCKS, BLOCKS, BLOCKS, BLOCK_BYTES, 255, BLOCK_BYTES);
    }
}
