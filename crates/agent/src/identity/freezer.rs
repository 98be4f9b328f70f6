//! Keeps every process but the agent from running, so that none runs in a restored guest before its
//! kernel is reseeded.
//!
//! A write to `cgroup.freeze` marks each task and interrupts it, and a marked task does not return to
//! user space. So nothing here waits for the kernel to report a cgroup as frozen, which a task that is
//! stuck in a system call could put off for ever.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use crate::boot::CGROUP_ROOT;

/// The `cgroup.freeze` of each cgroup that the agent has frozen. Dropping it thaws them.
pub struct FrozenCgroups(Vec<File>);

impl FrozenCgroups {
    /// Freezes every cgroup that the agent is not in. An init or a user may have moved the agent.
    pub fn all_others() -> io::Result<Self> {
        let listing = fs::read_to_string("/proc/self/cgroup")?;
        let own = listing.lines().find_map(|line| line.strip_prefix("0::/"));
        let own = Path::new(CGROUP_ROOT).join(own.ok_or(io::ErrorKind::NotFound)?);
        let others = cgroups_outside(&own)?;
        // With no process to freeze, the parent and each child are saved the work.
        if others.iter().all(|cgroup| is_empty(cgroup)) {
            return Ok(Self(Vec::new()));
        }
        // A cgroup that fails has been removed meanwhile.
        Ok(Self(others.iter().filter_map(|cgroup| freeze(cgroup).ok().flatten()).collect()))
    }

    pub fn has_processes(&self) -> bool {
        !self.0.is_empty()
    }
}

impl Drop for FrozenCgroups {
    fn drop(&mut self) {
        // The write fails only for a cgroup that is gone.
        self.0.iter().for_each(|file| _ = file.write_at(b"0", 0));
    }
}

/// The topmost cgroups that do not contain `own`.
fn cgroups_outside(own: &Path) -> io::Result<Vec<PathBuf>> {
    let mut others = Vec::new();
    for ancestor in own.ancestors().take_while(|it| it.starts_with(CGROUP_ROOT)) {
        for entry in fs::read_dir(ancestor)? {
            let entry = entry?;
            if entry.file_type()?.is_dir() && !own.starts_with(entry.path()) {
                others.push(entry.path());
            }
        }
    }
    Ok(others)
}

/// Returns `None` for a cgroup that its owner has frozen, and that must therefore stay so.
fn freeze(cgroup: &Path) -> io::Result<Option<File>> {
    let file = File::options().read(true).write(true).open(cgroup.join("cgroup.freeze"))?;
    let mut state = [0];
    file.read_at(&mut state, 0)?;
    if &state == b"1" {
        return Ok(None);
    }
    file.write_at(b"1", 0)?;
    Ok(Some(file))
}

fn is_empty(cgroup: &Path) -> bool {
    fs::read(cgroup.join("cgroup.events")).is_ok_and(|events| events.starts_with(b"populated 0"))
}
