//! The end of what a VMM and its guest have printed, for when they fail.
//!
//! It comes through a pipe that QEMU writes without blocking. While there is no worker the pipe has
//! no reader, and QEMU drops what it cannot write.

use std::collections::VecDeque;

use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe::Receiver;
use tokio::sync::watch;

/// A guest decides how much it prints, so only this much is kept.
const TAIL_BYTES: usize = 1024;

#[derive(Clone)]
pub struct Console(watch::Receiver<VecDeque<u8>>);

impl Console {
    pub fn follow(mut output: Receiver) -> Self {
        let (tail, reader) = watch::channel(VecDeque::new());
        tokio::spawn(async move {
            let mut buffer = vec![0; 4096];
            while let Ok(length @ 1..) = output.read(&mut buffer).await {
                tail.send_modify(|tail| {
                    tail.extend(&buffer[..length]);
                    tail.drain(..tail.len().saturating_sub(TAIL_BYTES));
                });
            }
        });
        Self(reader)
    }

    /// On one line, with no control characters.
    pub fn tail(&self) -> String {
        let bytes: Vec<_> = self.0.borrow().iter().copied().collect();
        let text = String::from_utf8_lossy(&bytes);
        let lines: Vec<_> = text.split(char::is_control).filter(|line| !line.is_empty()).collect();
        if lines.is_empty() { "(nothing)".to_owned() } else { lines.join(" | ") }
    }

    /// Waits for the output to end.
    pub async fn drained(&self) {
        _ = self.0.clone().wait_for(|_| false).await;
    }
}
