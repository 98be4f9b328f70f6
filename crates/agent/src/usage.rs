//! What the guest uses, as its kernel tells it.

use std::collections::BTreeSet;
use std::time::{Duration, SystemTime};
use std::{fs, io};

use forkyard_guest::link::AGENT_PORT;
use forkyard_guest::metrics::Metrics;
use forkyard_guest::ports::Port;

use crate::files::off_thread;

/// The load is measured when it is asked for, so that an idle guest needs no timer.
const LOAD_WINDOW: Duration = Duration::from_millis(250);
const LISTENING: &str = "0A";

pub async fn metrics() -> io::Result<Metrics> {
    let before = Ticks::read()?;
    tokio::time::sleep(LOAD_WINDOW).await;
    let after = Ticks::read()?;
    let all = after.all.saturating_sub(before.all);
    let busy = all.saturating_sub(after.idle.saturating_sub(before.idle));

    let memory = fs::read_to_string("/proc/meminfo")?;
    let bytes = |name| {
        let row = memory.lines().find_map(|line| line.strip_prefix(name));
        row.and_then(|row| numbers(row).next()).unwrap_or_default() << 10
    };
    let disk = rustix::fs::statvfs("/")?;
    Ok(Metrics {
        ts: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs().cast_signed(),
        cpu_count: after.processors,
        cpu_used_pct: 100.0 * busy as f32 / all.max(1) as f32,
        mem_total: bytes("MemTotal:"),
        mem_used: bytes("MemTotal:").saturating_sub(bytes("MemAvailable:")),
        mem_cache: bytes("Cached:"),
        disk_total: disk.f_blocks * disk.f_frsize,
        disk_used: disk.f_blocks.saturating_sub(disk.f_bfree) * disk.f_frsize,
    })
}

/// The time that all processors together have spent since the boot.
struct Ticks {
    all: u64,
    idle: u64,
    processors: u32,
}

impl Ticks {
    fn read() -> io::Result<Self> {
        let table = fs::read_to_string("/proc/stat")?;
        let mut rows = table.lines().filter_map(|line| line.strip_prefix("cpu"));
        // The columns after the eighth count time that the first two have counted.
        let ticks: Vec<_> = numbers(rows.next().unwrap_or_default()).take(8).collect();
        let idle = ticks.iter().skip(3).take(2).sum();
        Ok(Self { all: ticks.iter().sum(), idle, processors: rows.count() as u32 })
    }
}

fn numbers(row: &str) -> impl Iterator<Item = u64> {
    row.split_whitespace().map_while(|word| word.parse().ok())
}

pub async fn ports() -> BTreeSet<Port> {
    // The second is absent without IPv6.
    let tables = || ["/proc/net/tcp", "/proc/net/tcp6"].map(fs::read_to_string);
    let tables = off_thread(tables).await;
    let listening = tables.iter().flatten().flat_map(|table| table.lines()).filter_map(|row| {
        let mut columns = row.split_whitespace();
        let (_, port) = columns.nth(1)?.rsplit_once(':')?;
        u16::from_str_radix(port, 16).ok().filter(|_| columns.nth(1) == Some(LISTENING))
    });
    listening.filter(|&port| port != AGENT_PORT).map(|port| Port { port }).collect()
}
