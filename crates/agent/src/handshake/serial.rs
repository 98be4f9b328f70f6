//! Lines over the virtio-serial port.
//!
//! While the host is away, the port reads as ended and polls as hung up, and later it comes back.
//! Tokio takes a hang-up as final, so the port sits edge-triggered in an epoll set of its own, and
//! tokio watches that: it becomes readable once for each change.

use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::OwnedFd;

use forkyard_guest::handshake::PING;
use rustix::event::{Timespec, epoll};
use serde::Serialize;
use tokio::io::unix::AsyncFd;

/// A longer line is cut to this, and so fails to parse.
pub const MAX_LINE_BYTES: usize = 4 << 20;

pub struct Port {
    device: File,
    changes: AsyncFd<OwnedFd>,
    received: Vec<u8>,
    unsent: Vec<u8>,
}

impl Port {
    /// `device` must be non-blocking.
    pub fn new(device: File) -> io::Result<Self> {
        let changes = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        let edges = epoll::EventFlags::IN | epoll::EventFlags::OUT | epoll::EventFlags::ET;
        epoll::add(&changes, &device, epoll::EventData::new_u64(0), edges)?;
        let changes = forkyard_sys::guest::register(changes, tokio::io::Interest::READABLE)?;
        Ok(Self { device, changes, received: Vec::new(), unsent: Vec::new() })
    }

    /// The next line that is not blank. Waiting for it also answers pings, and sends what
    /// [`Self::send`] could not.
    pub async fn read_line(&mut self) -> io::Result<Vec<u8>> {
        let mut searched = 0;
        loop {
            if let Some(end) = self.received[searched..].iter().position(|&byte| byte == b'\n') {
                let line: Vec<u8> = self.received.drain(..=searched + end).collect();
                searched = 0;
                if line == [PING] {
                    self.unsent.push(PING);
                    self.flush()?;
                }
                if line.trim_ascii().is_empty() {
                    continue;
                }
                return Ok(line);
            }
            self.received.truncate(MAX_LINE_BYTES);
            searched = self.received.len();

            let mut chunk = [0; 4096];
            match self.device.read(&mut chunk) {
                Ok(0) => self.await_change().await?,
                Ok(length) => self.received.extend_from_slice(&chunk[..length]),
                Err(error) if error.kind() == ErrorKind::WouldBlock => self.await_change().await?,
                Err(error) => return Err(error),
            }
        }
    }

    pub fn send(&mut self, message: &impl Serialize) -> io::Result<()> {
        serde_json::to_writer(&mut self.unsent, message)?;
        self.unsent.push(b'\n');
        self.flush()
    }

    /// A request can overtake the news that the host is back, and until then writes would block.
    fn flush(&mut self) -> io::Result<()> {
        while !self.unsent.is_empty() {
            match self.device.write(&self.unsent) {
                Ok(length) => drop(self.unsent.drain(..length)),
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    async fn await_change(&mut self) -> io::Result<()> {
        self.changes.readable().await?.clear_ready();
        let mut events = [std::mem::MaybeUninit::uninit(); 1];
        epoll::wait(&self.changes, &mut events, Some(&Timespec::default()))?;
        self.flush()
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::OpenOptionsExt;

    use futures::FutureExt;
    use rustix::fs::{CWD, Mode, OFlags};

    use super::*;

    /// A FIFO's reader sees a writer leave and return just as the port sees the host.
    #[tokio::test]
    async fn lines_arrive_after_the_host_has_left_and_returned() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("port");
        rustix::fs::mkfifoat(CWD, &path, Mode::RWXU).unwrap();
        let nonblocking = OFlags::NONBLOCK.bits() as i32;
        let device = File::options().read(true).custom_flags(nonblocking).open(&path).unwrap();
        let mut port = Port::new(device).unwrap();

        for line in ["one\n", "two\n", "three\n"] {
            assert!(port.read_line().now_or_never().is_none());
            let host = async {
                tokio::task::yield_now().await;
                std::fs::write(&path, format!("\r\n{line}")).unwrap();
            };
            let (read, ()) = tokio::join!(port.read_line(), host);
            assert_eq!(read.unwrap(), line.as_bytes());
        }
    }
}
