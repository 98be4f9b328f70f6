//! The one place that waits for children: commands, and the orphans that init inherits.
//!
//! Children belong to the process, so the table is static. It is locked both to spawn and to reap,
//! so no command is reaped before it is listed.

use std::collections::BTreeMap;
use std::io;
use std::process::Command;

use parking_lot::Mutex;
use rustix::process::{WaitOptions, WaitStatus, wait};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::oneshot;

pub type PendingExit = oneshot::Receiver<WaitStatus>;

static AWAITED: Mutex<BTreeMap<u32, oneshot::Sender<WaitStatus>>> = Mutex::new(BTreeMap::new());

pub fn start() -> io::Result<()> {
    let mut exits = signal(SignalKind::child())?;
    tokio::spawn(async move {
        while exits.recv().await.is_some() {
            let mut awaited = AWAITED.lock();
            while let Ok(Some((pid, status))) = wait(WaitOptions::NOHANG) {
                if let Some(waiter) = awaited.remove(&pid.as_raw_pid().cast_unsigned()) {
                    let _ = waiter.send(status);
                }
            }
        }
    });
    Ok(())
}

/// Takes the command, so that the child's ends of its pipes close here.
pub fn spawn(mut command: Command) -> io::Result<(u32, PendingExit)> {
    let mut awaited = AWAITED.lock();
    let pid = command.spawn()?.id();
    let (waiter, exit) = oneshot::channel();
    awaited.insert(pid, waiter);
    Ok((pid, exit))
}
