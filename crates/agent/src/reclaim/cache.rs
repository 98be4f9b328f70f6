//! The page cache that this sandbox has filled, as opposed to the cache that it inherited.
//!
//! The host has a cached file on the disk already, so the sandbox's own cache is a second copy. An
//! inherited cache is shared with other sandboxes, and dropping it would free nothing. The memory
//! controller tells the two apart: a page is charged to the cgroup that first read it. Only the
//! top-level cgroups have that controller, since one for each command would slow its start.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use crate::boot::{AGENT_CGROUP, CGROUP_ROOT, COMMANDS_CGROUP};

/// The cgroups that use files for the sandbox's owner.
const USERS: [&str; 2] = [COMMANDS_CGROUP, AGENT_CGROUP];

/// The kernel counts the inodes that it frees towards a request, so one round leaves some pages. They
/// are scattered, and each keeps the free pages around it from being reported.
const MAX_ROUNDS: usize = 8;

pub fn enable_accounting() -> io::Result<()> {
    control("+memory")
}

/// Keeps all that is cached now from ever being dropped by [`drop_unmapped`]. A page stays charged
/// to the controller that is turned off here, and the new controller starts empty.
pub fn exempt() -> io::Result<()> {
    control("-memory")?;
    enable_accounting()
}

pub fn droppable_bytes() -> u64 {
    USERS.into_iter().map(unmapped_bytes_of).sum()
}

/// Drops as much cache as no process has mapped. The kernel takes the least recently used pages.
pub fn drop_unmapped() -> io::Result<()> {
    rustix::fs::syncfs(File::open("/")?)?;
    for cgroup in USERS {
        for _ in 0..MAX_ROUNDS {
            let bytes = unmapped_bytes_of(cgroup);
            // The write fails once the kernel finds less than was asked for.
            if bytes == 0 || fs::write(path(cgroup, "memory.reclaim"), bytes.to_string()).is_err() {
                break;
            }
        }
    }
    Ok(())
}

/// The processor time of the cache's users. It leaves out the kernel's own threads, which write back
/// and report in a guest that is otherwise idle.
pub fn users_cpu_time() -> Duration {
    let micros = |cgroup| counter(&read(cgroup, "cpu.stat"), "usage_usec");
    Duration::from_micros(USERS.into_iter().map(micros).sum())
}

fn unmapped_bytes_of(cgroup: &str) -> u64 {
    unmapped_bytes(&read(cgroup, "memory.stat"))
}

/// The counter `file` would include tmpfs, which cannot be dropped.
fn unmapped_bytes(statistics: &str) -> u64 {
    let cached = counter(statistics, "active_file") + counter(statistics, "inactive_file");
    cached.saturating_sub(counter(statistics, "file_mapped"))
}

fn counter(statistics: &str, name: &str) -> u64 {
    let value = |line: &str| line.strip_prefix(name)?.strip_prefix(' ')?.parse().ok();
    statistics.lines().find_map(value).unwrap_or(0)
}

/// A file that is missing reads as empty. Under a disk's own init, the agent has no top-level cgroup.
fn read(cgroup: &str, file: &str) -> String {
    fs::read_to_string(path(cgroup, file)).unwrap_or_default()
}

fn control(change: &str) -> io::Result<()> {
    fs::write(path("", "cgroup.subtree_control"), change)
}

fn path(cgroup: &str, file: &str) -> PathBuf {
    Path::new(CGROUP_ROOT).join(cgroup).join(file)
}

#[test]
fn neither_tmpfs_nor_mapped_files_count_as_droppable() {
    let statistics = "file 900\nshmem 400\nfile_mapped 30\ninactive_file 300\nactive_file 200\n";
    assert_eq!(unmapped_bytes(statistics), 470);
    assert_eq!(unmapped_bytes("file 400\nshmem 400\nfile_mapped 400\n"), 0);
    assert_eq!(unmapped_bytes(""), 0);
}
