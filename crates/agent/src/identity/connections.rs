//! Resets the TCP connections that a restored guest's programs had to the outside.
//!
//! Their far ends belong to the earlier run, so a program that only reads would wait for ever.

use std::collections::HashSet;
use std::fs;
use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::os::fd::RawFd;
use std::path::Path;

use forkyard_agent_protocol::link::{AGENT_PORT, GUEST_IP, HANDSHAKE_PORT, HOST_IP, VOLUME_PORT};
use procfs_core::FromRead;
use procfs_core::net::{RouteEntries, RouteEntry, TcpNetEntry, TcpState};
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};

use crate::usage::tcp_sockets;

/// Resets the inherited connections. The next read or write on each fails with `ECONNRESET`.
pub fn reset_inherited() {
    let mut inodes: HashSet<u64> = waiting_sockets("/proc/net".as_ref())
        .filter(|it| is_outbound_from_a_program(it.local_address, it.remote_address))
        .map(|it| it.inode)
        .collect();
    inodes.extend(outbound_container_sockets());
    if inodes.is_empty() {
        return;
    }
    for process in fs::read_dir("/proc").into_iter().flatten().flatten() {
        if let Some(pid) = number(&process.path()).and_then(Pid::from_raw) {
            // The process may have ended meanwhile.
            _ = reset_those_of(pid, &mut inodes);
        }
        if inodes.is_empty() {
            return;
        }
    }
}

fn waiting_sockets(net: &Path) -> impl Iterator<Item = TcpNetEntry> + use<> {
    // In the other states a reader gets all that was sent and then its end, or the connection is
    // yet to be made.
    let waiting = [TcpState::Established, TcpState::FinWait1, TcpState::FinWait2];
    tcp_sockets(net).into_iter().filter(move |it| it.inode != 0 && waiting.contains(&it.state))
}

/// The inodes of the sockets in other network namespaces whose peers are outside the guest.
fn outbound_container_sockets() -> Vec<u64> {
    let routes = RouteEntries::from_file("/proc/net/route").map_or(Vec::new(), |it| it.0);
    let leads_to = |route: &RouteEntry, to: Ipv4Addr| to & route.mask == route.destination;
    let inner: Vec<_> = routes.into_iter().filter(|it| !leads_to(it, HOST_IP)).collect();
    // With no network of its own, a guest has no container that reaches out, and needs no search.
    if inner.is_empty() {
        return Vec::new();
    }
    let is_inside = |to| to == GUEST_IP || inner.iter().any(|route| leads_to(route, to));
    let is_outside = |remote: SocketAddr| matches!(remote.ip().to_canonical(), IpAddr::V4(to) if !to.is_loopback() && !is_inside(to));
    let mut seen: HashSet<_> = fs::read_link("/proc/self/ns/net").into_iter().collect();
    let processes = fs::read_dir("/proc").into_iter().flatten().flatten().map(|it| it.path());
    processes
        .filter(|process| fs::read_link(process.join("ns/net")).is_ok_and(|it| seen.insert(it)))
        .flat_map(|process| waiting_sockets(&process.join("net")))
        .filter(|it| is_outside(it.remote_address))
        .map(|it| it.inode)
        .collect()
}

/// Whether a connection leaves the guest and is not the agent's. The agent ends its own connections
/// itself.
fn is_outbound_from_a_program(local: SocketAddr, remote: SocketAddr) -> bool {
    let from = local.ip().to_canonical();
    let to = remote.ip().to_canonical();
    let is_the_agents = to == HOST_IP
        && ([AGENT_PORT, HANDSHAKE_PORT].contains(&local.port()) || remote.port() == VOLUME_PORT);
    from == GUEST_IP && to != GUEST_IP && !to.is_loopback() && !is_the_agents
}

/// Resets the sockets of one process that are in `inodes`, and takes them out of that set.
fn reset_those_of(pid: Pid, inodes: &mut HashSet<u64>) -> io::Result<()> {
    for descriptor in fs::read_dir(format!("/proc/{}/fd", pid.as_raw_pid()))? {
        let path = descriptor?.path();
        if let Some(inode) = socket_inode(&path).filter(|inode| inodes.contains(inode))
            && let Some(descriptor) = number(&path)
        {
            let process = pidfd_open(pid, PidfdFlags::empty())?;
            // This aborts a connection. Unlike `SOCK_DESTROY`, it needs no module in the kernel.
            rustix::net::connect_unspec(pidfd_getfd(
                process,
                descriptor,
                PidfdGetfdFlags::empty(),
            )?)?;
            inodes.remove(&inode);
        }
    }
    Ok(())
}

fn socket_inode(descriptor: &Path) -> Option<u64> {
    let target = fs::read_link(descriptor).ok()?;
    target.to_str()?.strip_prefix("socket:[")?.strip_suffix(']')?.parse().ok()
}

fn number(path: &Path) -> Option<RawFd> {
    path.file_name()?.to_str()?.parse().ok()
}

#[test]
fn only_connections_that_leave_the_guest_are_reset() {
    for (local, remote, is_reset) in [
        ("10.255.255.2:40000", "192.0.2.1:443", true),
        ("[::ffff:10.255.255.2]:40000", "[::ffff:192.0.2.1]:443", true),
        ("10.255.255.2:40000", "10.255.255.1:53", true),
        ("10.255.255.2:49983", "192.0.2.1:443", true),
        ("10.255.255.2:49983", "10.255.255.1:40000", false),
        ("10.255.255.2:40000", "10.255.255.1:49981", false),
        ("10.255.255.2:40000", "10.255.255.2:5432", false),
        ("127.0.0.1:40000", "127.0.0.1:5432", false),
        ("[::1]:40000", "[::1]:5432", false),
        ("172.17.0.1:40000", "172.17.0.2:80", false),
    ] {
        let is_outbound =
            is_outbound_from_a_program(local.parse().unwrap(), remote.parse().unwrap());
        assert_eq!(is_outbound, is_reset, "{local} to {remote}");
    }
}
