//! The agent's end of a command's pipe or terminal.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use bytes::Bytes;
use forkyard_agent_protocol::envd::PtySize;
use rustix::buffer::spare_capacity;
use rustix::io::Errno;
use rustix::termios::Winsize;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

pub const CHUNK_BYTES: usize = 32 << 10;
/// This is more than the kernel buffers for a terminal.
const TERMINAL_CAPACITY_BYTES: usize = 128 << 10;

#[derive(Clone)]
pub struct Channel(Arc<AsyncFd<OwnedFd>>);

impl Channel {
    pub fn new(fd: OwnedFd) -> io::Result<Self> {
        rustix::io::ioctl_fionbio(&fd, true)?;
        Ok(Self(Arc::new(forkyard_sys::guest::register(
            fd,
            Interest::READABLE | Interest::WRITABLE,
        )?)))
    }

    /// The next chunk, or `None` once every writer has gone.
    pub async fn read(&self) -> Option<Bytes> {
        loop {
            let mut ready = self.0.readable().await.ok()?;
            match self.try_read() {
                Err(Errno::AGAIN) => ready.clear_ready(),
                // A terminal ends with EIO.
                chunk => return chunk.ok().filter(|chunk| !chunk.is_empty()),
            }
            // Tokio never forgets a hang-up, though a terminal can be opened again after one.
            tokio::task::yield_now().await;
        }
    }

    /// Reads what has been written so far. It stops there even if a background process keeps
    /// writing.
    pub fn buffered(&self) -> Vec<u8> {
        let capacity = rustix::pipe::fcntl_getpipe_size(&self.0).unwrap_or(TERMINAL_CAPACITY_BYTES);
        let mut buffered = Vec::new();
        while buffered.len() < capacity
            && let Some(chunk) = self.try_read().ok().filter(|chunk| !chunk.is_empty())
        {
            buffered.extend_from_slice(&chunk);
        }
        buffered
    }

    fn try_read(&self) -> rustix::io::Result<Bytes> {
        let mut chunk = Vec::with_capacity(CHUNK_BYTES);
        rustix::io::read(&self.0, spare_capacity(&mut chunk))?;
        Ok(chunk.into())
    }

    pub async fn write_all(&self, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            let write = |fd: &OwnedFd| Ok(rustix::io::write(fd, bytes)?);
            let written = self.0.async_io(Interest::WRITABLE, write).await?;
            bytes = &bytes[written..];
        }
        Ok(())
    }

    pub fn resize(&self, size: PtySize) -> io::Result<()> {
        let size = Winsize { ws_row: size.rows, ws_col: size.cols, ws_xpixel: 0, ws_ypixel: 0 };
        Ok(rustix::termios::tcsetwinsize(&self.0, size)?)
    }
}
