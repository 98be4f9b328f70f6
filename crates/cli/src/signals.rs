//! Handles the signals that tell this program to stop.

use std::io;
use std::process::ExitCode;

use futures::FutureExt;
use futures::future::select_all;
use tokio::signal::unix::{SignalKind, signal};

pub const SIGHUP: u8 = 1;
pub const SIGKILL: u8 = 9;
pub const SIGPIPE: u8 = 13;

/// Takes over Ctrl-C and SIGTERM at once. The future gives the number of the first to arrive.
pub fn interruption() -> io::Result<impl Future<Output = u8>> {
    first_of(&[SignalKind::interrupt(), SignalKind::terminate()])
}

/// Works as [`interruption`] does, and also takes the other signals that end a terminal's programs.
pub fn interruption_or_hangup() -> io::Result<impl Future<Output = u8>> {
    use SignalKind as Kind;
    first_of(&[Kind::interrupt(), Kind::terminate(), Kind::hangup(), Kind::quit()])
}

fn first_of(kinds: &[SignalKind]) -> io::Result<impl Future<Output = u8> + use<>> {
    let mut arrivals = Vec::new();
    for &kind in kinds {
        let mut listener = signal(kind)?;
        arrivals.push(Box::pin(async move {
            listener.recv().await;
            kind.as_raw_value() as u8
        }));
    }
    Ok(select_all(arrivals).map(|(number, ..)| number))
}

/// How a shell reports death by a signal.
pub fn shell_code(signal: u8) -> u8 {
    signal.saturating_add(128)
}

pub fn exit_code(signal: u8) -> ExitCode {
    shell_code(signal).into()
}
