//! A cgroup for each command, which nothing that it starts can leave by forking or by `setsid`.
//!
//! A cgroup is removed when its command ends. One that still has background processes lingers, and
//! is tried again as later commands end.

use std::collections::VecDeque;
use std::fs::{self, File};
use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use forkyard_agent_protocol::envd::Signal;
use parking_lot::Mutex;
use rustix::process::{Pid, kill_process};
use tokio::io::Interest;

/// How many lingering cgroups are tried when a command ends. It is more than the one that each
/// command can add, so the backlog shrinks.
const RETRIES_PER_COMMAND: usize = 2;

type Lingering = Arc<Mutex<VecDeque<PathBuf>>>;

pub struct Cgroups {
    parent: PathBuf,
    task_limit: Option<u64>,
    next: AtomicU64,
    lingering: Lingering,
}

pub(super) struct Cgroup {
    path: PathBuf,
    lingering: Lingering,
}

impl Cgroups {
    /// `parent` is a cgroup v2 folder that nothing else makes children in.
    pub fn under(parent: PathBuf) -> Self {
        Self { parent, task_limit: None, next: AtomicU64::new(1), lingering: Arc::default() }
    }

    /// Caps each command's processes and threads.
    pub fn with_task_limit(self, limit: u64) -> Self {
        Self { task_limit: Some(limit), ..self }
    }

    pub(super) fn create(&self) -> io::Result<Cgroup> {
        let path = self.parent.join(self.next.fetch_add(1, Ordering::Relaxed).to_string());
        fs::create_dir(&path)?;
        let cgroup = Cgroup { path, lingering: self.lingering.clone() };
        if let Some(limit) = self.task_limit {
            fs::write(cgroup.path.join("pids.max"), limit.to_string())?;
        }
        Ok(cgroup)
    }
}

impl Cgroup {
    pub fn open_procs(&self) -> io::Result<File> {
        File::options().write(true).open(self.path.join("cgroup.procs"))
    }

    pub fn signal(&self, signal: Signal) -> io::Result<()> {
        if signal == Signal::Kill {
            return fs::write(self.path.join("cgroup.kill"), "1");
        }
        let members = fs::read_to_string(self.path.join("cgroup.procs"))?;
        for pid in members.lines().filter_map(|pid| Pid::from_raw(pid.parse().ok()?)) {
            // The process may have exited since the list was read.
            let _ = kill_process(pid, rustix::process::Signal::TERM);
        }
        Ok(())
    }

    /// Waits until the last process has exited, and so has let go of its ports and files.
    pub async fn emptied(&self) {
        let wait = async {
            let events = File::open(self.path.join("cgroup.events"))?;
            let events = forkyard_sys::guest::register(events.into(), Interest::PRIORITY)?;
            let mut text = [0; 64];
            loop {
                let length = rustix::io::pread(&events, &mut text, 0)?;
                if text[..length].starts_with(b"populated 0") {
                    return io::Result::Ok(());
                }
                events.ready(Interest::PRIORITY).await?.clear_ready();
            }
        };
        // Only a cgroup that is gone cannot be read, and only an empty one can go.
        let _ = wait.await;
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        let mut lingering = self.lingering.lock();
        lingering.push_front(std::mem::take(&mut self.path));
        for _ in 0..lingering.len().min(1 + RETRIES_PER_COMMAND) {
            if let Some(path) = lingering.pop_front()
                && fs::remove_dir(&path).is_err_and(|e| e.kind() == io::ErrorKind::ResourceBusy)
            {
                lingering.push_back(path);
            }
        }
    }
}
