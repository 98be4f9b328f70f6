use std::ffi::CStr;
use std::fs::{self, File, Permissions};
use std::io::{self, Seek, SeekFrom};
use std::os::unix::fs::{PermissionsExt, symlink};

use forkyard_sys::{IoContext, SystemError};
use rustix::mount::{MountFlags, UnmountFlags};

use super::devices::{await_probe, load_modules};
use crate::defaults::Defaults;

const ROOT_DISK: &str = "/dev/vda";
/// Begins the names of the drivers that systemd and containers need.
const FOR_AN_INIT: &str = "init-";
const NEW_ROOT: &str = "/root";
pub const CGROUP_ROOT: &str = "/sys/fs/cgroup";

const DEVICES: MountFlags = MountFlags::NOSUID;
const DATA: MountFlags = DEVICES.union(MountFlags::NODEV);
const KERNEL: MountFlags = DATA.union(MountFlags::NOEXEC);

const MOUNTS: [(&str, &str, MountFlags, &CStr); 6] = [
    ("proc", "/proc", KERNEL, c""),
    ("sysfs", "/sys", KERNEL, c""),
    ("devtmpfs", "/dev", DEVICES, c"mode=0755"),
    ("devpts", "/dev/pts", DEVICES, c"gid=5,mode=0620,ptmxmode=0666"),
    ("tmpfs", "/dev/shm", DATA, c"mode=1777"),
    // Without `favordynmods`, each command would wait out an RCU grace period to enter its cgroup.
    ("cgroup2", CGROUP_ROOT, KERNEL, c"favordynmods"),
];

const LINKS: [(&str, &str); 4] = [
    ("/dev/fd", "/proc/self/fd"),
    ("/dev/stdin", "/proc/self/fd/0"),
    ("/dev/stdout", "/proc/self/fd/1"),
    ("/dev/stderr", "/proc/self/fd/2"),
];

/// Makes the disk the root, with the file systems that programs expect on it.
pub fn mount_root() -> Result<Defaults, SystemError> {
    mount("devtmpfs", "/dev", DEVICES, c"")?;
    load_modules(|name| !name.starts_with(FOR_AN_INIT), false)?;
    await_probe(|| fs::metadata(ROOT_DISK))
        .with_context(|| format!("find the disk {ROOT_DISK}"))?;
    // Access times would make every fork that only reads dirty its disk, and so would zeroing the
    // inode tables of a disk that has grown.
    rustix::mount::mount(ROOT_DISK, NEW_ROOT, "ext4", MountFlags::NOATIME, c"noinit_itable")
        .with_context(|| format!("mount {ROOT_DISK} as ext4"))?;
    // A file system that has errors refuses, and must still boot.
    if let Err(error) = grow() {
        eprintln!("forkyard-agent: cannot grow the file system to its disk: {error}");
    }
    let defaults = Defaults::under(NEW_ROOT.as_ref());
    let has_init = defaults.armed && defaults.init().is_some();
    load_modules(|_| has_init, true)?;
    switch_root().context("switch to the disk's root")?;

    for (kind, target, flags, options) in MOUNTS {
        mount(kind, target, flags, options)?;
    }
    for (link, target) in LINKS {
        symlink(target, link).with_context(|| format!("link {link}"))?;
    }
    // A build's steps, like an image's, may leave folders in /run that its servers need.
    if defaults.version == 0 || has_init {
        mount("tmpfs", "/run", DATA, c"mode=0755")?;
        // Debian's /var/lock points here.
        mount("tmpfs", "/run/lock", KERNEL, c"mode=1777")?;
    }
    Ok(defaults)
}

/// Uncovers the disk's own `/run`, in a guest that booted from no built template and is to become
/// one.
pub fn put_run_on_disk() -> io::Result<()> {
    rustix::mount::unmount("/run", UnmountFlags::DETACH)?;
    fs::create_dir_all("/run/lock")?;
    fs::set_permissions("/run/lock", Permissions::from_mode(0o1777))
}

fn grow() -> io::Result<()> {
    let disk_bytes = File::open(ROOT_DISK)?.seek(SeekFrom::End(0))?;
    let root = File::open(NEW_ROOT)?;
    // If the file system has this size already, the kernel changes nothing.
    forkyard_sys::guest::grow_ext4(&root, disk_bytes / rustix::fs::fstatvfs(&root)?.f_bsize)
}

fn switch_root() -> rustix::io::Result<()> {
    rustix::mount::unmount("/dev", UnmountFlags::DETACH)?;
    rustix::process::chdir(NEW_ROOT)?;
    rustix::mount::mount_move(".", "/")?;
    rustix::process::chroot(".")?;
    rustix::process::chdir("/")
}

fn mount(kind: &str, target: &str, flags: MountFlags, options: &CStr) -> Result<(), SystemError> {
    fs::create_dir_all(target)
        .and_then(|()| Ok(rustix::mount::mount(kind, target, kind, flags, options)?))
        .with_context(|| format!("mount {kind} on {target}"))
}
