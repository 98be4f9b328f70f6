//! The processes under `dev`.
//!
//! Each child leads a process group, so that a terminal's Ctrl-C reaches `dev` alone. As a
//! subreaper, `dev` inherits whatever they orphan. Nothing else waits for a child, and a pid is
//! signalled only before it is reaped, so it cannot have become a stranger's.

use std::collections::HashMap;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};
use std::{fs, io};

use rustix::io::Errno;
use rustix::process::{self, Pid, Signal, WaitOptions};
use tokio::signal::unix::{self, SignalKind};

use super::error::{Error, cannot};

/// Freeing a large guest's memory takes the kernel a while.
const END_DEADLINE: Duration = Duration::from_secs(60);
const END_POLL: Duration = Duration::from_millis(10);

pub struct Processes {
    names: HashMap<Pid, String>,
    child_ended: unix::Signal,
}

impl Processes {
    pub fn new() -> io::Result<Self> {
        process::set_child_subreaper(Some(process::getpid()))?;
        Ok(Self { names: HashMap::new(), child_ended: unix::signal(SignalKind::child())? })
    }

    /// Starts a child. Call this on the main thread, because a child dies with the thread that
    /// starts it.
    pub fn spawn(&mut self, name: &str, mut command: Command) -> io::Result<u32> {
        forkyard_sys::namespace::die_with_parent(&mut command);
        let child = command.stdin(Stdio::null()).process_group(0).spawn()?;
        self.names.insert(Pid::from_child(&child), name.to_owned());
        Ok(child.id())
    }

    /// Waits until a child that was spawned here ends, and reaps orphans meanwhile.
    pub async fn next_exit(&mut self) -> (String, ExitStatus) {
        loop {
            while let Ok(Some((pid, status))) = process::wait(WaitOptions::NOHANG) {
                if let Some(name) = self.names.remove(&pid) {
                    return (name, ExitStatus::from_raw(status.as_raw()));
                }
            }
            self.child_ended.recv().await;
        }
    }

    /// Kills every descendant and waits until none is left. Nodes are built to be killed.
    pub async fn end_all(self) -> Result<(), Error> {
        for leader in self.names.into_keys() {
            _ = process::kill_process_group(leader, Signal::KILL);
        }
        let give_up = Instant::now() + END_DEADLINE;
        loop {
            match process::wait(WaitOptions::NOHANG) {
                Ok(Some(_)) => continue,
                Err(Errno::CHILD) => return Ok(()),
                _ => {}
            }
            let children = children().map_err(cannot("list the remaining processes"))?;
            if Instant::now() > give_up {
                return Err(Error::ProcessesRemain(children));
            }
            for child in children.into_iter().filter_map(Pid::from_raw) {
                _ = process::kill_process(child, Signal::KILL);
            }
            tokio::time::sleep(END_POLL).await;
        }
    }
}

/// The pids of the main thread's children. That thread spawns every child and inherits every
/// orphan.
fn children() -> io::Result<Vec<i32>> {
    let listed = fs::read_to_string(format!("/proc/self/task/{}/children", std::process::id()))?;
    Ok(listed.split_whitespace().filter_map(|pid| pid.parse().ok()).collect())
}
