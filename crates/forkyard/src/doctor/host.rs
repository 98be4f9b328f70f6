//! The kernel, its limits, and what a worker needs of them.

use std::path::Path;

use forkyard_model::Accelerator;
use forkyard_worker::{Config, HostChecks};
use rustix::process::{Resource, getrlimit};

use super::finding::{Finding, Report};
use crate::node::EMBEDDED;

const ENOUGH_OPEN_FILES: u64 = 65_536;
const ENOUGH_DISK_MIB: u64 = 4096;

/// The kernel's settings that can show one guest's memory to another: each file, its value when the
/// thing is on, and the thing's name.
const LEAKS: [(&str, &str, &str); 4] = [
    ("/sys/devices/system/cpu/smt/active", "1", "SMT"),
    ("/sys/kernel/mm/ksm/run", "1", "KSM"),
    ("/sys/module/kvm_amd/parameters/nested", "1", "nested virtualisation"),
    ("/sys/module/kvm_intel/parameters/nested", "Y", "nested virtualisation"),
];

/// Checks the hard limit on open files, since a node raises its soft limit to that.
pub fn open_files() -> Finding {
    let most = getrlimit(Resource::Nofile).maximum.unwrap_or(u64::MAX);
    let found = format!("a node started from here may open {most} files");
    if most >= ENOUGH_OPEN_FILES {
        return Finding::ok("limits", found);
    }
    let remedy = format!("Allow {ENOUGH_OPEN_FILES} or more with `ulimit -Hn`, as the units do.");
    Finding::warn("limits", found, remedy)
}

/// Checks the free space on the disk that `dir` is on, or will be on.
pub fn disk(dir: &Path) -> Option<Finding> {
    let disk = dir.ancestors().find_map(|folder| rustix::fs::statvfs(folder).ok())?;
    let free_mib = (disk.f_bavail * disk.f_frsize) >> 20;
    let found = format!("{free_mib} MiB are free for {}", dir.display());
    Some(match free_mib {
        ENOUGH_DISK_MIB.. => Finding::ok("disk", found),
        _ => Finding::warn("disk", found, "Make room, or mount a larger disk there."),
    })
}

/// Checks that this host can run sandboxes. With no config, it assumes a worker's defaults.
pub async fn for_sandboxes(config: Option<&Config>, report: &mut Report) {
    if !rustix::process::geteuid().is_root() {
        let found = "only root can try what a worker does";
        return report.add(Finding::fail("root", found, "Run this with sudo."));
    }
    let host_checks = HostChecks::of(config).await;
    let kernel = rustix::system::uname().release().to_string_lossy().into_owned();
    report.extend([
        Finding::of(
            "userfaultfd",
            &host_checks.userfaultfd,
            format!("Linux {kernel} can serve guests' memory"),
            "Boot Linux 6.1 or later, such as Debian 12's.",
        ),
        Finding::of("fuse", &host_checks.fuse, "/dev/fuse opens", "modprobe fuse"),
        Finding::of(
            "network",
            &host_checks.network,
            "made a guest's namespace, with its TAP and its rules",
            "modprobe -a tun nf_tables nft_tproxy",
        ),
        Finding::of(
            "cgroups",
            &host_checks.jails,
            "made one with the cpu, memory and pids controllers",
            "Take any cgroup_disable= off the kernel's command line. In a container, mount \
             /sys/fs/cgroup writable.",
        ),
        Finding::of(
            "vmm",
            &host_checks.vmm,
            "installed, in a version that will do",
            "apt-get install qemu-system-x86, or correct `qemu` or `firecracker`.",
        ),
        isolation(),
    ]);
    let Some(guests) = host_checks.guests(EMBEDDED).await else { return };
    report.add(match guests {
        Ok(compat) if compat.accelerator == Accelerator::Kvm => {
            Finding::ok("accelerator", format!("guests run under {compat}"))
        }
        Ok(compat) => Finding::warn(
            "accelerator",
            format!("guests run under {compat}, which is slow, and no security boundary"),
            format!("{GET_KVM} Then take `accelerator` out of the config."),
        ),
        Err(error @ forkyard_worker::Error::Template(_)) => {
            let remedy = "Install mmdebstrap (or, with no apt, debootstrap), debian-archive-keyring, \
                        e2fsprogs and xz-utils, and name a mirror that this host reaches under \
                        `[image]`; or copy /var/cache/forkyard from another worker.";
            Finding::error("image", &error, remedy)
        }
        Err(error) if error.is_about_the_baseline() => {
            Finding::error("cpu_baseline", &error, "Correct it, the same on every worker.")
        }
        Err(error) => Finding::error("accelerator", &error, GET_KVM),
    });
}

const GET_KVM: &str = "Turn on VT-x or AMD-V in the firmware, or nested virtualisation for this \
                       machine, and modprobe kvm_intel or kvm_amd.";

fn isolation() -> Finding {
    let is_on = |file, on| std::fs::read_to_string(file).is_ok_and(|value| value.trim() == on);
    let leaks = LEAKS.into_iter().filter(|(file, on, _)| is_on(*file, *on)).map(|(.., name)| name);
    let swap = (rustix::system::sysinfo().totalswap > 0).then_some("swap");
    let on = Vec::from_iter(leaks.chain(swap)).join(", ");
    if on.is_empty() {
        return Finding::ok("isolation", "SMT, KSM, swap and nested virtualisation are off");
    }
    let remedy = "For strangers' code: boot with nosmt and kvm_intel.nested=0 or kvm_amd.nested=0, \
                write 2 to /sys/kernel/mm/ksm/run, and swapoff -a.";
    Finding::warn("isolation", format!("on, and a way for guests' memory to leak: {on}"), remedy)
}
