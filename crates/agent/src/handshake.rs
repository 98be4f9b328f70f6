//! The channel on which the host's handshake arrives: a virtio-serial port, or else TCP.
//!
//! Its descriptors sit edge-triggered in an epoll set of their own, which becomes readable once for
//! each change. A frozen guest's agent can therefore wait for a line without running its other
//! tasks. The serial port needs this anyway: it polls as hung up while the host is away, and Tokio
//! would take that as final.

mod port;
mod tcp;

use std::fs::File;
use std::io::{self, ErrorKind};
use std::mem::MaybeUninit;
use std::net::{Ipv4Addr, TcpListener};
use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use forkyard_agent_protocol::handshake::{OVER_TCP, Reply};
use forkyard_agent_protocol::link::{HANDSHAKE_PORT, HOST_IP};
use forkyard_sys::{IoContext, SystemError};
use port::Port;
use rustix::event::{Timespec, epoll};
use rustix::io::retry_on_intr;
use tcp::Listener;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use crate::boot;

pub struct HostChannel {
    transport: Transport,
    changes: AsyncFd<OwnedFd>,
}

enum Transport {
    Serial(Port),
    Tcp(Listener),
}

impl HostChannel {
    pub fn open() -> Result<Self, SystemError> {
        if std::env::var_os(OVER_TCP).is_none() {
            return Self::serial(boot::open_handshake_port()?).context("watch the handshake port");
        }
        TcpListener::bind((Ipv4Addr::UNSPECIFIED, HANDSHAKE_PORT))
            .and_then(|listener| Self::tcp(listener, HOST_IP))
            .context("listen for the handshake")
    }

    /// `device` must be non-blocking.
    fn serial(device: File) -> io::Result<Self> {
        let changes = changes_of(&device)?;
        Ok(Self { transport: Transport::Serial(Port::new(device)), changes })
    }

    fn tcp(listener: TcpListener, host: Ipv4Addr) -> io::Result<Self> {
        let changes = changes_of(&listener)?;
        Ok(Self { transport: Transport::Tcp(Listener::new(listener, host)?), changes })
    }

    /// Waits for the next line. It is safe to cancel.
    pub async fn read_line(&mut self) -> io::Result<Vec<u8>> {
        loop {
            if let Some(line) = self.try_read_line()? {
                return Ok(line);
            }
            self.changes.readable().await?.clear_ready();
            self.wait_for_change(Duration::ZERO)?;
        }
    }

    /// Blocks the thread until a line arrives, or nothing has for `timeout`.
    pub fn read_line_blocking(&mut self, timeout: Duration) -> io::Result<Option<Vec<u8>>> {
        loop {
            let line = self.try_read_line()?;
            if line.is_some() || !self.wait_for_change(timeout)? {
                return Ok(line);
            }
        }
    }

    pub fn send(&mut self, reply: &Reply) -> io::Result<()> {
        match &mut self.transport {
            Transport::Serial(port) => port.send(reply)?,
            Transport::Tcp(listener) => listener.send(reply),
        }
        Ok(())
    }

    fn try_read_line(&mut self) -> io::Result<Option<Vec<u8>>> {
        match &mut self.transport {
            Transport::Serial(port) => match port.try_read_line() {
                // The host is away, and will come back.
                Err(error) if error.kind() == ErrorKind::UnexpectedEof => Ok(None),
                line => line,
            },
            Transport::Tcp(listener) => Ok(listener.try_read_line(self.changes.get_ref())),
        }
    }

    /// Waits for a change on any descriptor, and returns whether there was one.
    fn wait_for_change(&self, timeout: Duration) -> io::Result<bool> {
        let timeout = Timespec::try_from(timeout).map_err(io::Error::other)?;
        let mut events = [MaybeUninit::uninit(); 2];
        Ok(retry_on_intr(|| {
            let (changed, _) = epoll::wait(&self.changes, &mut events, Some(&timeout))?;
            Ok(!changed.is_empty())
        })?)
    }
}

fn changes_of(source: impl AsFd) -> io::Result<AsyncFd<OwnedFd>> {
    let changes = epoll::create(epoll::CreateFlags::CLOEXEC)?;
    watch(&changes, source)?;
    forkyard_sys::guest::register(changes, Interest::READABLE)
}

fn watch(changes: &OwnedFd, source: impl AsFd) -> io::Result<()> {
    let edges = epoll::EventFlags::IN | epoll::EventFlags::OUT | epoll::EventFlags::ET;
    Ok(epoll::add(changes, source, epoll::EventData::new_u64(0), edges)?)
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader, Write};
    use std::net::TcpStream;
    use std::os::unix::fs::OpenOptionsExt;

    use futures::FutureExt;
    use rustix::fs::{CWD, Mode, OFlags};

    use super::*;

    const TIMEOUT: Duration = Duration::from_secs(60);

    /// A FIFO's reader sees a writer leave and return just as the port sees the host.
    #[tokio::test]
    async fn lines_arrive_after_the_host_has_left_and_returned() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("port");
        rustix::fs::mkfifoat(CWD, &path, Mode::RWXU).unwrap();
        let nonblocking = OFlags::NONBLOCK.bits() as i32;
        let device = File::options().read(true).custom_flags(nonblocking).open(&path).unwrap();
        let mut port = HostChannel::serial(device).unwrap();

        for line in ["one\n", "two\n", "three\n"] {
            assert!(port.read_line().now_or_never().is_none());
            let host = async {
                tokio::task::yield_now().await;
                std::fs::write(&path, format!("\r\n{line}")).unwrap();
            };
            let (read, ()) = tokio::join!(port.read_line(), host);
            assert_eq!(read.unwrap(), line.as_bytes());

            assert_eq!(port.read_line_blocking(Duration::ZERO).unwrap(), None);
            std::fs::write(&path, line).unwrap();
            assert_eq!(port.read_line_blocking(TIMEOUT).unwrap().unwrap(), line.as_bytes());
        }
    }

    #[tokio::test]
    async fn over_tcp_the_newest_connection_is_heard_whether_or_not_the_thread_blocks() {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        let address = listener.local_addr().unwrap();
        let mut line = HostChannel::tcp(listener, Ipv4Addr::LOCALHOST).unwrap();
        for (nonce, blocks) in [(1, false), (2, true), (3, true), (4, false)] {
            let mut left_in_a_snapshot = TcpStream::connect(address).unwrap();
            left_in_a_snapshot.write_all(b"half a req").unwrap();
            assert_eq!(line.read_line_blocking(Duration::ZERO).unwrap(), None);

            let host = std::thread::spawn(move || {
                let mut host = TcpStream::connect(address).unwrap();
                host.write_all(b"request\n").unwrap();
                BufReader::new(host).lines().next().unwrap().unwrap()
            });
            let request = match blocks {
                true => line.read_line_blocking(TIMEOUT).unwrap().unwrap(),
                false => line.read_line().await.unwrap(),
            };
            assert_eq!(request, b"request\n");
            line.send(&Reply::to(nonce, None)).unwrap();
            assert_eq!(serde_json::from_str::<Reply>(&host.join().unwrap()).unwrap().nonce, nonce);
        }
    }
}
