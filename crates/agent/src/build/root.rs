//! A folder that paths cannot leave, by `..` or by links: the kernel resolves them as if it were `/`.

use std::ffi::OsStr;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::{Component, Path, PathBuf};

use rustix::fs::{self, AtFlags, CWD, Gid, Mode, OFlags, ResolveFlags, Uid};
use rustix::io::Errno;
use rustix::mount::{OpenTreeFlags, open_tree};

pub struct Root(pub OwnedFd);

impl Root {
    /// Opens the disk's root without what is mounted on it, so no link leads into `/proc`, `/sys`
    /// or `/dev`.
    pub fn of_the_disk() -> io::Result<Self> {
        Ok(Self(open_tree(
            CWD,
            "/",
            OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC,
        )?))
    }

    pub fn folder(&self, path: &Path) -> rustix::io::Result<OwnedFd> {
        let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
        fs::openat2(
            &self.0,
            Path::new(".").join(path),
            flags,
            Mode::empty(),
            ResolveFlags::IN_ROOT | ResolveFlags::NO_MAGICLINKS,
        )
    }

    /// Opens a folder, and makes it and its parents if need be. The folders that are made belong to
    /// `owner`.
    pub fn make_folder(&self, path: &Path, owner: (u32, u32)) -> io::Result<OwnedFd> {
        match (self.folder(path), path.parent().zip(path.file_name())) {
            (Err(Errno::NOENT), Some((above, name))) => {
                let above = self.make_folder(above, owner)?;
                fs::mkdirat(&above, name, Mode::from_raw_mode(0o755))?;
                set_owner(&above, name, owner)?;
                Ok(self.folder(path)?)
            }
            (opened, _) => Ok(opened?),
        }
    }
}

pub fn set_owner(folder: &OwnedFd, name: &OsStr, (uid, gid): (u32, u32)) -> rustix::io::Result<()> {
    if uid.max(gid) == u32::MAX {
        return Err(Errno::INVAL);
    }
    fs::chownat(
        folder,
        name,
        Some(Uid::from_raw(uid)),
        Some(Gid::from_raw(gid)),
        AtFlags::SYMLINK_NOFOLLOW,
    )
}

/// Removes an entry with all that is under it. A link is not followed, and what is not there is no
/// error.
pub fn remove(folder: &OwnedFd, name: &OsStr) -> io::Result<()> {
    match fs::unlinkat(folder, name, AtFlags::empty()) {
        Err(Errno::ISDIR) => std::fs::remove_dir_all(path_of(folder).join(name)),
        Err(Errno::NOENT) => Ok(()),
        removed => Ok(removed?),
    }
}

pub fn path_of(folder: &OwnedFd) -> PathBuf {
    format!("/proc/self/fd/{}", folder.as_raw_fd()).into()
}

/// Makes a path absolute without reading the disk. Each `..` takes back the name before it.
pub fn lexical(path: &Path) -> PathBuf {
    let mut clean = PathBuf::from("/");
    for part in path.components() {
        match part {
            Component::Normal(name) => clean.push(name),
            Component::ParentDir => _ = clean.pop(),
            _ => {}
        }
    }
    clean
}
