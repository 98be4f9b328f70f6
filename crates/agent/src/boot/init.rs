//! Makes way for a disk's own init, which must be process 1. The agent goes on as its first child.

use std::convert::Infallible;
use std::os::unix::process::CommandExt;
use std::process::Command;

use forkyard_sys::{IoContext, SystemError};

use super::resources::{AGENT_CGROUP, COMMANDS_CGROUP, move_to};

const UNDER_INIT: &str = "FORKYARD_UNDER_INIT";

pub fn is_under_init() -> bool {
    std::env::var_os(UNDER_INIT).is_some()
        && rustix::process::getppid().is_some_and(|it| it.is_init())
}

pub fn exec_init(init: &str) -> Result<Infallible, SystemError> {
    let mut agent = Command::new("/proc/self/exe");
    agent.arg0("forkyard-agent").env(UNDER_INIT, "1").process_group(0);
    let pid = agent.spawn().context("start the agent again")?.id();
    // Otherwise systemd would take the agent for its own, and remove the commands' cgroup while
    // that is empty.
    move_to(&format!("{COMMANDS_CGROUP}/{AGENT_CGROUP}"), pid)
        .context("give the agent a cgroup")?;
    // The root cgroup cannot be frozen. This is the one that systemd would choose for itself.
    move_to("init.scope", std::process::id()).context("give init a cgroup")?;
    Err(Command::new(init).exec()).with_context(|| format!("run {init}"))
}
