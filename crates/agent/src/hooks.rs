//! The user's programs that run in each new run, before any request is let in.
//!
//! No hook can fail a run, since that would lose the sandbox. What becomes of each is in the log.

use std::path::{Path, PathBuf};
use std::time::Duration;

use forkyard_agent_protocol::envd::{ProcessConfig, ProcessEvent, RpcError, StartRequest};
use forkyard_agent_protocol::logs::Stream;
use tokio::time::{Instant, timeout_at};

use crate::command::Commands;
use crate::users::Users;

/// How long a hook that has been killed has to end. One that is stuck in the kernel is left behind.
const GRACE: Duration = Duration::from_secs(2);
/// Stands for a process that never was.
const NO_PID: u32 = 0;

pub struct Hooks {
    pub folder: PathBuf,
    /// The time that all the hooks have together.
    pub time_limit: Duration,
    pub users: Users,
    pub commands: Commands,
}

impl Hooks {
    /// Runs the hooks as root, one at a time, in the order of their names.
    pub async fn run(&self) {
        let Ok(entries) = std::fs::read_dir(&self.folder) else { return };
        let visible =
            entries.flatten().filter(|e| !e.file_name().as_encoded_bytes().starts_with(b"."));
        let mut hooks: Vec<_> = visible.map(|entry| entry.path()).collect();
        hooks.sort();
        let deadline = Instant::now() + self.time_limit;
        let note = |text: String| self.commands.log().note(NO_PID, Stream::End, &text);
        for hook in hooks {
            if Instant::now() >= deadline {
                let hook = hook.display();
                return note(format!("no time was left for {hook} and the hooks after it"));
            }
            if let Ok(Err(error)) = timeout_at(deadline + GRACE, self.follow(&hook, deadline)).await
            {
                note(error.message);
            }
        }
    }

    /// Runs one hook to its end. It fails only if the hook cannot start.
    async fn follow(&self, hook: &Path, deadline: Instant) -> Result<(), RpcError> {
        let accounts = self.users.read();
        let root = accounts.user("root")?;
        let cmd = hook.to_string_lossy().into_owned();
        let process = ProcessConfig { cmd, cwd: Some("/".into()), ..ProcessConfig::default() };
        let request = StartRequest { process, stdin: Some(false), ..StartRequest::default() };
        let left = Duration::from_millis((deadline - Instant::now()).as_millis() as u64 + 1);
        let (_, mut events) =
            self.commands.start(request, &root, &accounts.groups_of(&root), Some(left))?;
        while let Ok(ProcessEvent::Data(_)) = events.next().await {}
        Ok(())
    }
}
