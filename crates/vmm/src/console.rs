//! The output of a VMM and its guest. The last of it is kept, to explain a failure.
//!
//! The output comes through a pipe that the VMM writes without blocking. While there is no worker
//! nothing reads the pipe, and the VMM drops what it cannot write.

use std::collections::VecDeque;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures::FutureExt;
use tokio::io::{AsyncReadExt, Interest};
use tokio::net::unix::pipe::Receiver;
use tokio::sync::watch;
use tokio::time::sleep;

/// A guest decides how much it prints, so only this much is kept.
const TAIL_BYTES: usize = 1024;

/// The output is read no faster than this. Beyond this rate, QEMU makes the guest wait, and
/// Firecracker drops the output.
const BYTES_PER_SECOND: u32 = 64 << 10;

type Listener = Box<dyn Fn(&[u8]) + Send + Sync>;

#[derive(Clone)]
pub struct Console {
    tail: watch::Receiver<VecDeque<u8>>,
    listener: Arc<OnceLock<Listener>>,
}

impl Console {
    pub fn follow(mut output: Receiver) -> Self {
        let (tail, reader) = watch::channel(VecDeque::new());
        let console = Self { tail: reader, listener: Arc::default() };
        let listener = console.listener.clone();
        tokio::spawn(async move {
            let mut buffer = vec![0; 4096];
            while let Ok(length @ 1..) = output.read(&mut buffer).await {
                listener.get().into_iter().for_each(|listener| listener(&buffer[..length]));
                tail.send_modify(|tail| {
                    tail.extend(&buffer[..length]);
                    tail.drain(..tail.len().saturating_sub(TAIL_BYTES));
                });
                // Once the VMM has gone, no more than a pipeful is left.
                let ready = output.ready(Interest::READABLE).now_or_never();
                if !ready.is_some_and(|ready| ready.is_ok_and(|ready| ready.is_read_closed())) {
                    sleep(Duration::from_secs(1) * length as u32 / BYTES_PER_SECOND).await;
                }
            }
        });
        console
    }

    /// Passes all that is printed from now on to `listener`. Only the first listener is kept.
    pub fn set_listener(&self, listener: impl Fn(&[u8]) + Send + Sync + 'static) {
        _ = self.listener.set(Box::new(listener));
    }

    /// The last of the output, on one line and with no control characters.
    pub fn tail(&self) -> String {
        let bytes: Vec<_> = self.tail.borrow().iter().copied().collect();
        let text = String::from_utf8_lossy(&bytes);
        let lines: Vec<_> = text.split(char::is_control).filter(|line| !line.is_empty()).collect();
        if lines.is_empty() { "(nothing)".to_owned() } else { lines.join(" | ") }
    }

    /// Waits for the output to end.
    pub async fn drained(&self) {
        _ = self.tail.clone().wait_for(|_| false).await;
    }
}

#[tokio::test]
async fn a_flood_is_read_at_the_limit_and_its_end_is_kept() {
    use tokio::io::AsyncWriteExt;

    let (mut guest, output) = tokio::net::unix::pipe::pipe().unwrap();
    let console = Console::follow(output);
    let began = std::time::Instant::now();
    // The pipe itself takes 64 KiB.
    guest.write_all(&[b'x'; 128 << 10]).await.unwrap();
    assert!(began.elapsed() >= Duration::from_millis(900));
    guest.write_all(b"\x1b[2Jlast words\n").await.unwrap();
    drop(guest);
    console.drained().await;
    assert!(console.tail().ends_with("x | [2Jlast words") && console.tail().len() < 1100);
}
