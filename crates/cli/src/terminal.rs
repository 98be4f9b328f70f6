//! Standard input, output and error.

mod progress;
pub mod raw;
pub mod table;

use std::io::{self, ErrorKind, Read, Write};

use anyhow::Result;
use bytes::Bytes;
use serde::Serialize;
use tokio::io::{AsyncWrite, AsyncWriteExt};
use tokio_stream::wrappers::ReceiverStream;

pub use progress::Progress;

pub const CHUNK_BYTES: usize = 128 << 10;

/// The reader of the output has gone, as `head` does. That is not a fault.
#[derive(Debug, thiserror::Error)]
#[error("the output was closed")]
pub struct OutputClosed;

pub async fn write(output: &mut (impl AsyncWrite + Unpin), bytes: &[u8]) -> Result<()> {
    let written = async {
        output.write_all(bytes).await?;
        output.flush().await
    };
    written.await.map_err(unwritten)
}

pub fn print(text: &str) -> Result<()> {
    let mut stdout = io::stdout().lock();
    stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush()).map_err(unwritten)
}

pub fn print_json(value: &impl Serialize) -> Result<()> {
    print(&(json(value)? + "\n"))
}

fn unwritten(error: io::Error) -> anyhow::Error {
    match error.kind() {
        ErrorKind::BrokenPipe => OutputClosed.into(),
        _ => anyhow::Error::new(error).context("cannot write the output"),
    }
}

/// Reports a failure that does not stop the verb.
pub fn print_error(message: &str) {
    note(&format!("error: {message}"));
}

pub fn note(message: &str) {
    _ = writeln!(io::stderr(), "{}", printable(message));
}

/// Text that a terminal shows and does not obey.
pub fn printable(text: &str) -> String {
    escape(text, |c| c.escape_default().to_string())
}

pub fn shorten(text: &str, max_chars: usize) -> String {
    match text.char_indices().nth(max_chars) {
        Some((end, _)) => format!("{}...", &text[..end]),
        None => text.to_owned(),
    }
}

/// JSON itself escapes only the first 32 control characters.
fn json(value: &impl Serialize) -> Result<String> {
    Ok(escape(&serde_json::to_string(value)?, |c| format!("\\u{:04x}", u32::from(c))))
}

fn escape(text: &str, spell: impl Fn(char) -> String) -> String {
    let mut safe = String::with_capacity(text.len());
    for c in text.chars() {
        let reorders = matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        if c.is_control() || reorders { safe += &spell(c) } else { safe.push(c) }
    }
    safe
}

/// Standard input is read on a thread of its own, since a read by the runtime would keep the
/// process from exiting.
pub fn input() -> ReceiverStream<io::Result<Bytes>> {
    let (sender, receiver) = tokio::sync::mpsc::channel(2);
    std::thread::spawn(move || {
        let mut buffer = vec![0; CHUNK_BYTES];
        loop {
            let chunk = match io::stdin().read(&mut buffer) {
                Ok(0) => return,
                Err(error) if error.kind() == ErrorKind::Interrupted => continue,
                read => read.map(|length| Bytes::copy_from_slice(&buffer[..length])),
            };
            if sender.blocking_send(chunk).is_err() {
                return;
            }
        }
    });
    ReceiverStream::new(receiver)
}

#[cfg(test)]
mod tests {
    use super::*;

    const UNRULY: &str = "é\x1b[2J\n\u{9b}\u{202e}";

    #[test]
    fn control_characters_are_spelled_out() {
        assert_eq!(printable(UNRULY), r"é\u{1b}[2J\n\u{9b}\u{202e}");
    }

    #[test]
    fn json_is_printable_and_means_the_same() {
        let json = json(&UNRULY).unwrap();
        assert_eq!(printable(&json), json);
        assert_eq!(serde_json::from_str::<String>(&json).unwrap(), UNRULY);
    }

    #[tokio::test]
    async fn a_closed_pipe_is_told_from_a_failure() {
        let (mut writer, _) = tokio::io::duplex(1);
        assert!(write(&mut writer, b"text").await.unwrap_err().is::<OutputClosed>());
    }
}
