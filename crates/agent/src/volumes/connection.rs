//! One mount's connection to the worker. A request is repeated until it is answered, so a program
//! sees no error from a fork, a move, an election or a worker's restart.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek, Write};
use std::net::TcpStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use forkyard_agent_protocol::link::{HOST_IP, VOLUME_PORT};
use forkyard_agent_protocol::volume::{Action, Reply, Request, Stat};
use parking_lot::Mutex;
use rustix::io::Errno;

/// How long a request is repeated, from its first failure.
const TIMEOUT: Duration = Duration::from_secs(120);
const ASK_AGAIN_AFTER: Duration = Duration::from_millis(100);
const CONNECT_WITHIN: Duration = Duration::from_secs(5);

pub struct WorkerConnection {
    volume: String,
    stream: Mutex<Option<Arc<TcpStream>>>,
    is_closed: AtomicBool,
}

impl WorkerConnection {
    pub fn to(volume: &str) -> Self {
        Self { volume: volume.to_owned(), stream: Mutex::default(), is_closed: false.into() }
    }

    /// Drops the connection, because the worker at the other end is gone and will never say so.
    pub fn reset(&self) {
        if let Some(stream) = self.stream.lock().take() {
            _ = rustix::net::sockopt::set_socket_linger(&*stream, Some(Duration::ZERO));
            _ = stream.shutdown(std::net::Shutdown::Both);
        }
    }

    pub fn close(&self) {
        self.is_closed.store(true, Ordering::Relaxed);
    }

    pub fn ask_for_node(&self, inode: u64, action: Action) -> io::Result<Stat> {
        Ok(self.ask(inode, action, None)?.0.pop().ok_or(Errno::NOENT)?)
    }

    /// The nodes and the bytes that the answer has. `contents` are those of a write.
    pub fn ask(
        &self,
        inode: u64,
        action: Action,
        contents: Option<&File>,
    ) -> io::Result<(Vec<Stat>, Vec<u8>)> {
        let mut line = serde_json::to_vec(&Request { volume: self.volume.clone(), inode, action })?;
        line.push(b'\n');
        let mut first_failure = None;
        while !self.is_closed.load(Ordering::Relaxed) {
            match self.exchange(&line, contents) {
                Ok((Reply::Nodes(nodes), _)) => return Ok((nodes, Vec::new())),
                Ok((Reply::Data(_), data)) => return Ok((Vec::new(), data)),
                Ok((Reply::Error(code), _)) if code == Errno::AGAIN.raw_os_error() => {}
                Ok((Reply::Error(code), _)) => return Err(io::Error::from_raw_os_error(code)),
                Err(_) => self.reset(),
            }
            if first_failure.get_or_insert_with(Instant::now).elapsed() > TIMEOUT {
                return Err(Errno::IO.into());
            }
            std::thread::sleep(ASK_AGAIN_AFTER);
        }
        Err(Errno::STALE.into())
    }

    fn exchange(&self, request: &[u8], contents: Option<&File>) -> io::Result<(Reply, Vec<u8>)> {
        let stream = self.connected()?;
        (&*stream).write_all(request)?;
        if let Some(mut contents) = contents {
            contents.rewind()?;
            io::copy(&mut contents, &mut &*stream)?;
        }
        let mut reader = BufReader::new(&*stream);
        let mut line = Vec::new();
        reader.read_until(b'\n', &mut line)?;
        let reply = serde_json::from_slice(&line)?;
        let mut data = vec![0; if let Reply::Data(length) = reply { length as usize } else { 0 }];
        reader.read_exact(&mut data)?;
        Ok((reply, data))
    }

    fn connected(&self) -> io::Result<Arc<TcpStream>> {
        // The stream stays locked meanwhile, so that a reset cannot miss a connection to the last
        // run's worker.
        let mut current = self.stream.lock();
        if let Some(stream) = &*current {
            return Ok(stream.clone());
        }
        let stream = TcpStream::connect_timeout(&(HOST_IP, VOLUME_PORT).into(), CONNECT_WITHIN)?;
        stream.set_nodelay(true)?;
        Ok(current.insert(stream.into()).clone())
    }
}
