use std::ffi::CStr;
use std::fs;
use std::os::unix::fs::symlink;

use rustix::mount::{MountFlags, UnmountFlags};

use super::devices::{await_probe, load_modules};
use crate::failure::{Doing, Failure};

const ROOT_DISK: &str = "/dev/vda";
const NEW_ROOT: &str = "/root";
pub const CGROUP_ROOT: &str = "/sys/fs/cgroup";

const DEVICES: MountFlags = MountFlags::NOSUID;
const DATA: MountFlags = DEVICES.union(MountFlags::NODEV);
const KERNEL: MountFlags = DATA.union(MountFlags::NOEXEC);

const MOUNTS: [(&str, &str, MountFlags, &CStr); 7] = [
    ("proc", "/proc", KERNEL, c""),
    ("sysfs", "/sys", KERNEL, c""),
    ("devtmpfs", "/dev", DEVICES, c"mode=0755"),
    ("devpts", "/dev/pts", DEVICES, c"gid=5,mode=0620,ptmxmode=0666"),
    ("tmpfs", "/dev/shm", DATA, c"mode=1777"),
    ("tmpfs", "/run", DATA, c"mode=0755"),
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
pub fn mount_root() -> Result<(), Failure> {
    mount("devtmpfs", "/dev", DEVICES, c"")?;
    load_modules()?;
    await_probe(|| fs::metadata(ROOT_DISK)).doing(format_args!("find the disk {ROOT_DISK}"))?;
    // Access times would make every fork that only reads dirty its disk.
    rustix::mount::mount(ROOT_DISK, NEW_ROOT, "ext4", MountFlags::NOATIME, c"")
        .doing(format_args!("mount {ROOT_DISK} as ext4"))?;
    switch_root().doing("switch to the disk's root")?;

    for (kind, target, flags, options) in MOUNTS {
        mount(kind, target, flags, options)?;
    }
    for (link, target) in LINKS {
        symlink(target, link).doing(format_args!("link {link}"))?;
    }
    // Debian's /var/lock points here.
    mount("tmpfs", "/run/lock", KERNEL, c"mode=1777")
}

fn switch_root() -> rustix::io::Result<()> {
    rustix::mount::unmount("/dev", UnmountFlags::DETACH)?;
    rustix::process::chdir(NEW_ROOT)?;
    rustix::mount::mount_move(".", "/")?;
    rustix::process::chroot(".")?;
    rustix::process::chdir("/")
}

fn mount(kind: &str, target: &str, flags: MountFlags, options: &CStr) -> Result<(), Failure> {
    fs::create_dir_all(target)
        .and_then(|()| Ok(rustix::mount::mount(kind, target, kind, flags, options)?))
        .doing(format_args!("mount {kind} on {target}"))
}
