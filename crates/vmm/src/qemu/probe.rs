//! A QEMU that runs for a moment outside any jail, to find something out about this host.

use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use forkyard_sys::IoContext;
use tokio::io::AsyncReadExt;
use tokio::process::{Child, ChildStdin, ChildStdout, Command};
use tokio::time::timeout;

use crate::Error;

const MAX_STDERR_BYTES: u64 = 2048;
/// How long the error output is read for. If QEMU is behind a wrapper, the wrapper's child may keep
/// the pipe open.
const FINAL_OUTPUT_WAIT: Duration = Duration::from_secs(1);

/// Dropping this value kills the process.
pub struct ProbeProcess(Child);

impl ProbeProcess {
    pub fn start(
        binary: &Path,
        arguments: Vec<String>,
        input: Stdio,
    ) -> Result<(Self, Option<ChildStdin>, ChildStdout), Error> {
        let mut command = Command::new(binary);
        command.args(arguments).stdin(input).stdout(Stdio::piped()).stderr(Stdio::piped());
        forkyard_sys::namespace::die_with_parent(command.as_std_mut());
        let mut child = command.kill_on_drop(true).spawn().context("run QEMU")?;
        let input = child.stdin.take();
        let output = child.stdout.take().expect("it is piped");
        Ok((Self(child), input, output))
    }

    /// Kills QEMU, and returns the start of its error output, on one line.
    pub async fn end(mut self) -> String {
        _ = self.0.kill().await;
        let mut said = Vec::new();
        if let Some(errors) = self.0.stderr.take() {
            _ = timeout(FINAL_OUTPUT_WAIT, errors.take(MAX_STDERR_BYTES).read_to_end(&mut said))
                .await;
        }
        match Vec::from_iter(String::from_utf8_lossy(&said).split_whitespace()).join(" ") {
            said if said.is_empty() => "it gave no reason".to_owned(),
            said => format!("it said: {said}"),
        }
    }
}
