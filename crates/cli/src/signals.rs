//! Being told to stop.

use std::io;
use std::process::ExitCode;

use tokio::signal::unix::{SignalKind, signal};

pub const SIGKILL: u8 = 9;
pub const SIGPIPE: u8 = 13;
const SIGINT: u8 = 2;
const SIGTERM: u8 = 15;

/// Takes over Ctrl-C and SIGTERM at once. The future gives the number of the first to arrive.
pub fn interruption() -> io::Result<impl Future<Output = u8>> {
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    Ok(async move {
        tokio::select! {
            _ = interrupt.recv() => SIGINT,
            _ = terminate.recv() => SIGTERM,
        }
    })
}

/// How a shell reports death by a signal.
pub fn shell_code(signal: u8) -> u8 {
    signal.saturating_add(128)
}

pub fn exit_code(signal: u8) -> ExitCode {
    shell_code(signal).into()
}
