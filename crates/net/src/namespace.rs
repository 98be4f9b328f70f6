//! A network namespace, referred to by a descriptor.

use std::fs::{self, File};
use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use forkyard_sys::namespace::{enter, enter_new};
use tokio::net::{TcpListener, TcpSocket, TcpStream};

use crate::Netlink;
use crate::error::{Error, cannot};

/// The kernel lowers this to `net.core.somaxconn`.
pub(crate) const BACKLOG: u32 = 4096;

/// A namespace lasts while this value exists, or a process or a socket is in it.
#[derive(Debug)]
pub struct Namespace(OwnedFd);

impl Namespace {
    /// A new namespace, with only loopback in it, up.
    pub async fn create() -> Result<Self, Error> {
        let create = || {
            let _return = ReturnGuard::to_current()?;
            enter_new()?;
            Self::of_thread()
        };
        let namespace =
            on_blocking_thread(create).await.map_err(cannot("create a network namespace"))?;
        namespace.netlink()?.set_up("lo").await?;
        Ok(namespace)
    }

    /// The calling thread's namespace.
    pub fn current() -> Result<Self, Error> {
        Self::of_thread().map_err(cannot("open the current network namespace"))
    }

    fn of_thread() -> io::Result<Self> {
        Ok(Self(File::open("/proc/thread-self/ns/net")?.into()))
    }

    /// Runs `work` on this thread, inside the namespace, for the price of a few system calls.
    ///
    /// A socket stays in the namespace where it was made. So does a thread: `work` must not start
    /// one that others will use, as tokio's `spawn_blocking` may.
    pub fn run<T>(&self, work: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
        let _return = ReturnGuard::to_current()?;
        enter(self.as_fd())?;
        work()
    }

    pub fn netlink(&self) -> Result<Netlink, Error> {
        Netlink::open(self).map_err(cannot("open a netlink socket"))
    }

    /// Connects from inside the namespace, with `TCP_NODELAY`.
    pub async fn connect(&self, to: SocketAddr) -> io::Result<TcpStream> {
        self.socket_for(to)?.connect(to).await
    }

    /// Listens inside the namespace. Accepted connections have `TCP_NODELAY`.
    pub fn listen(&self, on: SocketAddr) -> io::Result<TcpListener> {
        let socket = self.socket_for(on)?;
        socket.set_reuseaddr(true)?;
        socket.bind(on)?;
        socket.listen(BACKLOG)
    }

    pub(crate) fn socket_for(&self, address: SocketAddr) -> io::Result<TcpSocket> {
        let socket =
            self.run(if address.is_ipv4() { TcpSocket::new_v4 } else { TcpSocket::new_v6 })?;
        socket.set_nodelay(true)?;
        Ok(socket)
    }

    /// Writes a setting under `/proc/sys/net`.
    pub(crate) async fn set(self: &Arc<Self>, key: &str, value: &'static str) -> Result<(), Error> {
        let namespace = self.clone();
        let path = format!("/proc/sys/net/{key}");
        on_blocking_thread(move || namespace.run(|| fs::write(path, value)))
            .await
            .map_err(cannot(format!("set net/{key}")))
    }

    /// Turns IPv6 off for one device, or with `default` for those made later.
    pub(crate) async fn disable_ipv6(self: &Arc<Self>, device: &str) -> Result<(), Error> {
        match self.set(&format!("ipv6/conf/{device}/disable_ipv6"), "1").await {
            // A kernel without IPv6 has no such setting.
            Err(error) if error.is(rustix::io::Errno::NOENT) => Ok(()),
            result => result,
        }
    }
}

impl From<File> for Namespace {
    fn from(namespace: File) -> Self {
        Self(namespace.into())
    }
}

impl AsFd for Namespace {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Returns the thread to its namespace, after a panic too.
struct ReturnGuard(Namespace);

impl ReturnGuard {
    fn to_current() -> io::Result<Self> {
        let home = Namespace::of_thread()?;
        // Without the privilege to come back, the thread must not leave.
        enter(home.as_fd())?;
        Ok(Self(home))
    }
}

impl Drop for ReturnGuard {
    fn drop(&mut self) {
        if let Err(error) = enter(self.0.as_fd()) {
            // Other tasks share this thread, and their sockets would be made in a guest's network.
            tracing::error!(%error, "a thread cannot return to its network namespace");
            std::process::abort();
        }
    }
}

/// Runs a call that takes the kernel's one lock on network devices. That lock can be busy for tens
/// of milliseconds while any device on the host is being removed.
pub(crate) async fn on_blocking_thread<T: Send + 'static>(
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    tokio::task::spawn_blocking(work).await?
}
