//! What the guest uses, as its kernel tells it.

use std::collections::BTreeSet;
use std::io;
use std::path::Path;
use std::time::{Duration, SystemTime};

use forkyard_agent_protocol::link::{AGENT_PORT, HANDSHAKE_PORT};
use forkyard_agent_protocol::metrics::Metrics;
use forkyard_agent_protocol::ports::Port;
use procfs_core::net::{TcpNetEntries, TcpNetEntry, TcpState};
use procfs_core::{CpuTime, ExplicitSystemInfo, FromRead, FromReadSI, KernelStats, Meminfo};

use crate::files::run_blocking;

/// The load is measured when it is asked for, so that an idle guest needs no timer.
const LOAD_WINDOW: Duration = Duration::from_millis(250);

const SYSTEM: ExplicitSystemInfo = ExplicitSystemInfo {
    boot_time_secs: 0,
    ticks_per_second: 100,
    page_size: 4096,
    is_little_endian: true,
};

pub async fn metrics() -> io::Result<Metrics> {
    let processors = || KernelStats::from_file("/proc/stat", &SYSTEM).map_err(io::Error::other);
    let before = processors()?.total;
    tokio::time::sleep(LOAD_WINDOW).await;
    let after = processors()?;
    let spent = |ticks: fn(&CpuTime) -> u64| ticks(&after.total).saturating_sub(ticks(&before));
    let busy = spent(|cpu| cpu.user + cpu.nice + cpu.system + cpu.softirq.unwrap_or(0));
    let idle = spent(|cpu| cpu.idle + cpu.iowait.unwrap_or(0));

    let memory = Meminfo::from_file("/proc/meminfo").map_err(io::Error::other)?;
    let disk = rustix::fs::statvfs("/")?;
    Ok(Metrics {
        ts: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs().cast_signed(),
        cpu_count: after.cpu_time.len() as u32,
        cpu_used_pct: 100.0 * busy as f32 / (busy + idle).max(1) as f32,
        mem_total: memory.mem_total,
        mem_used: memory.mem_total.saturating_sub(memory.mem_available.unwrap_or(memory.mem_free)),
        mem_cache: memory.cached,
        disk_total: disk.f_blocks * disk.f_frsize,
        disk_used: disk.f_blocks.saturating_sub(disk.f_bfree) * disk.f_frsize,
    })
}

/// The TCP sockets of one network namespace. `net` is the folder of that name in `/proc`.
pub fn tcp_sockets(net: &Path) -> Vec<TcpNetEntry> {
    // The second table is absent without IPv6.
    let tables = ["tcp", "tcp6"].map(|it| TcpNetEntries::from_file(net.join(it), &SYSTEM));
    tables.into_iter().flatten().flat_map(|TcpNetEntries(sockets)| sockets).collect()
}

pub async fn ports() -> BTreeSet<Port> {
    let sockets = run_blocking(|| tcp_sockets("/proc/net".as_ref())).await.into_iter();
    let listening = sockets.filter(|socket| socket.state == TcpState::Listen);
    let ports = listening.map(|socket| socket.local_address.port());
    ports
        .filter(|port| ![AGENT_PORT, HANDSHAKE_PORT].contains(port))
        .map(|port| Port { port })
        .collect()
}
