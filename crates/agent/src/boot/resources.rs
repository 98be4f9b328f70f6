use std::fs;
use std::io;
use std::path::Path;

use forkyard_sys::{IoContext, SystemError};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::mounts::CGROUP_ROOT;
use crate::command::Cgroups;

pub const COMMANDS_CGROUP: &str = "commands";
pub const AGENT_CGROUP: &str = "agent";

const OPEN_FILES: Rlimit = Rlimit { current: Some(65_536), maximum: Some(1 << 20) };

/// Sets things up so that a command which hogs the CPU or forks without end leaves room for the
/// agent and for the next command.
pub fn limit_resources() -> Result<Cgroups, SystemError> {
    setrlimit(Resource::Nofile, OPEN_FILES).context("raise the limit on open files")?;

    // The kernel sizes one user's limit from memory, at half of the machine's.
    let per_user = getrlimit(Resource::Nproc).current.unwrap_or(u32::MAX.into());
    let root = Path::new(CGROUP_ROOT);
    let commands = root.join(COMMANDS_CGROUP);
    let delegate = |cgroup: &Path| fs::write(cgroup.join("cgroup.subtree_control"), "+cpu +pids");
    let make = || -> io::Result<()> {
        delegate(root)?;
        fs::create_dir(&commands)?;
        delegate(&commands)?;
        fs::write(commands.join("pids.max"), (per_user * 3 / 2).to_string())
    };
    if !commands.exists() {
        make().with_context(|| format!("set up the cgroup {}", commands.display()))?;
    }
    Ok(Cgroups::under(commands).with_task_limit(per_user * 3 / 4))
}

pub fn move_to(new_cgroup: &str, pid: u32) -> io::Result<()> {
    let cgroup = Path::new(CGROUP_ROOT).join(new_cgroup);
    fs::create_dir(&cgroup)?;
    fs::write(cgroup.join("cgroup.procs"), pid.to_string())
}
