//! Lines over one non-blocking descriptor.

use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};

use forkyard_agent_protocol::handshake::{PING, Reply};

/// A longer line is cut to this, and so fails to parse.
const MAX_LINE_BYTES: usize = 4 << 20;

pub struct Port {
    device: File,
    received: Vec<u8>,
    /// How much of `received` is known to contain no line's end.
    searched: usize,
    unsent: Vec<u8>,
}

impl Port {
    pub fn new(device: File) -> Self {
        Self { device, received: Vec::new(), searched: 0, unsent: Vec::new() }
    }

    /// The next line that is not blank, if it has arrived. This also answers pings, and sends what
    /// [`Self::send`] could not. It fails with `UnexpectedEof` if the host has left.
    pub fn try_read_line(&mut self) -> io::Result<Option<Vec<u8>>> {
        self.flush()?;
        loop {
            let searched = std::mem::take(&mut self.searched);
            if let Some(end) = self.received[searched..].iter().position(|&byte| byte == b'\n') {
                let line: Vec<u8> = self.received.drain(..=searched + end).collect();
                if line == [PING] {
                    self.unsent.push(PING);
                    self.flush()?;
                }
                if line.trim_ascii().is_empty() {
                    continue;
                }
                return Ok(Some(line));
            }
            self.received.truncate(MAX_LINE_BYTES);
            self.searched = self.received.len();

            let mut chunk = [0; 4096];
            match self.device.read(&mut chunk) {
                Ok(0) => return Err(ErrorKind::UnexpectedEof.into()),
                Ok(length) => self.received.extend_from_slice(&chunk[..length]),
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(None),
                Err(error) => return Err(error),
            }
        }
    }

    pub fn send(&mut self, reply: &Reply) -> io::Result<()> {
        serde_json::to_writer(&mut self.unsent, reply)?;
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
}
