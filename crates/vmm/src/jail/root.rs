//! The files that a VMM sees: a tmpfs of bounded size, with a few of the host's files bound into
//! it.

use std::ffi::CString;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{MetadataExt, chown, symlink};
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, FileType, Mode, mknodat};
use rustix::mount::{MountFlags, UnmountFlags, mount, mount_bind, mount_remount, unmount};

use crate::with_path;

const MAX_FILES: u32 = 128;

/// A jail's root. Only a thread that has a mount namespace of its own may make one.
pub struct Root(PathBuf);

impl Root {
    /// Lays a tmpfs over `dir`, and makes the root its folder `within`.
    pub fn make(dir: &Path, within: &Path, size_bytes: u64) -> io::Result<Self> {
        // With huge pages, a sparse file would have data where nothing was written.
        let options = format!("size={size_bytes},nr_inodes={MAX_FILES},mode=755,huge=never");
        let options = CString::new(options)?;
        mount("jail", dir, "tmpfs", MountFlags::NOSUID, &*options).map_err(with_path(dir))?;
        let root = dir.join(within);
        fs::create_dir_all(&root)?;
        Ok(Self(root))
    }

    /// The path that `inside` has until the root is entered. This makes its parent folder.
    pub fn place(&self, inside: impl AsRef<Path>) -> io::Result<PathBuf> {
        let path = self.0.join(inside.as_ref().strip_prefix("/").unwrap_or(inside.as_ref()));
        fs::create_dir_all(path.parent().unwrap_or(&self.0))?;
        Ok(path)
    }

    /// Binds `outside` read-only, without the mounts that are under it.
    pub fn bind_read_only(&self, outside: &Path, inside: impl AsRef<Path>) -> io::Result<()> {
        self.bind(outside, inside.as_ref(), MountFlags::RDONLY)
    }

    /// Binds `outside` read-only at the same path, if it exists. A symbolic link stays a link.
    pub fn bind_if_present(&self, outside: &Path) -> io::Result<()> {
        match fs::read_link(outside) {
            Ok(target) => symlink(target, self.place(outside)?),
            Err(_) if outside.exists() => self.bind_read_only(outside, outside),
            Err(_) => Ok(()),
        }
    }

    pub fn bind_writable(&self, outside: &Path, inside: &str) -> io::Result<()> {
        self.bind(outside, inside.as_ref(), MountFlags::NOEXEC)
    }

    fn bind(&self, outside: &Path, inside: &Path, flags: MountFlags) -> io::Result<()> {
        let place = self.place(inside)?;
        if outside.is_dir() { fs::create_dir(&place) } else { File::create(&place).map(drop) }?;
        mount_bind(outside, &place).map_err(with_path(outside))?;
        let flags = flags | MountFlags::BIND | MountFlags::NOSUID | MountFlags::NODEV;
        mount_remount(&place, flags, "").map_err(with_path(outside))
    }

    pub fn add_device(&self, device: &str, user: u32) -> io::Result<()> {
        let number = fs::metadata(device).map_err(with_path(device.as_ref()))?.rdev();
        let place = self.place(device)?;
        mknodat(CWD, &place, FileType::CharacterDevice, Mode::RUSR | Mode::WUSR, number)?;
        chown(place, Some(user), Some(user))
    }

    /// Makes this the thread's root, and detaches every other mount.
    pub fn enter(self) -> io::Result<()> {
        rustix::process::chdir(&self.0)?;
        rustix::process::pivot_root(".", ".")?;
        unmount(".", UnmountFlags::DETACH)?;
        Ok(rustix::process::chdir("/")?)
    }
}
