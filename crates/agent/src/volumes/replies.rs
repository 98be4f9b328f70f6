//! What the worker says of a volume's files, in the form that the kernel takes.

use std::io;
use std::time::{Duration, UNIX_EPOCH};

use forkyard_agent_protocol::volume::{Kind, Stat};
use fuser::{
    FileAttr, FileType, Generation, INodeNo, ReplyAttr, ReplyData, ReplyEmpty, ReplyEntry,
};

/// Every path goes through folders, so a change that another sandbox makes to one may be this late.
const FOLDER_TTL: Duration = Duration::from_secs(1);
pub const BLOCK_BYTES: u32 = 1 << 20;

pub fn kind_of(stat: &Stat) -> FileType {
    match stat.kind {
        Kind::File => FileType::RegularFile,
        Kind::Folder => FileType::Directory,
        Kind::Link(_) => FileType::Symlink,
    }
}

pub fn ttl(stat: &Stat) -> &'static Duration {
    if stat.kind == Kind::Folder { &FOLDER_TTL } else { &Duration::ZERO }
}

pub fn attributes(stat: &Stat) -> FileAttr {
    let [mtime, ctime] =
        [stat.modified_ms, stat.changed_ms].map(|it| UNIX_EPOCH + Duration::from_millis(it));
    FileAttr {
        ino: INodeNo(stat.inode),
        size: stat.bytes,
        blocks: stat.bytes.div_ceil(512),
        atime: mtime,
        mtime,
        ctime,
        crtime: ctime,
        kind: kind_of(stat),
        perm: stat.mode as u16,
        nlink: 1,
        uid: stat.uid,
        gid: stat.gid,
        rdev: 0,
        blksize: BLOCK_BYTES,
        flags: 0,
    }
}

pub fn entry(reply: ReplyEntry, found: io::Result<Stat>) {
    match found {
        Ok(stat) => reply.entry(ttl(&stat), &attributes(&stat), Generation(0)),
        Err(error) => reply.error(error.into()),
    }
}

pub fn attr(reply: ReplyAttr, found: io::Result<Stat>) {
    match found {
        Ok(stat) => reply.attr(ttl(&stat), &attributes(&stat)),
        Err(error) => reply.error(error.into()),
    }
}

pub fn data(reply: ReplyData, read: io::Result<Vec<u8>>) {
    match read {
        Ok(data) => reply.data(&data),
        Err(error) => reply.error(error.into()),
    }
}

pub fn empty(reply: ReplyEmpty, done: io::Result<()>) {
    match done {
        Ok(()) => reply.ok(),
        Err(error) => reply.error(error.into()),
    }
}
