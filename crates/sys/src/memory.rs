//! Measures memory: the host's, under whatever cgroups limit this process, and one process's.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use crate::PAGE_BYTES;

/// The names that one version of cgroups gives to the same things.
struct Version {
    mount: &'static str,
    limits: &'static [&'static str],
    usage: &'static str,
    /// The lines of `memory.stat` that count page cache, which the kernel can drop by itself.
    cache: [&'static str; 2],
}

const V1: Version = Version {
    mount: "/sys/fs/cgroup/memory",
    limits: &["memory.limit_in_bytes"],
    usage: "memory.usage_in_bytes",
    cache: ["total_active_file", "total_inactive_file"],
};

const V2: Version = Version {
    mount: "/sys/fs/cgroup",
    limits: &["memory.max", "memory.high"],
    usage: "memory.current",
    cache: ["active_file", "inactive_file"],
};

/// A process's memory cgroup, and each one above it.
struct Cgroups {
    version: Version,
    dirs: Vec<PathBuf>,
}

static OWN_CGROUPS: LazyLock<Cgroups> = LazyLock::new(|| {
    let listing = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let path_under = |controller| {
        listing.lines().find_map(|line| {
            let (controllers, path) = line.split_once(':')?.1.split_once(":/")?;
            controllers.split(',').any(|it| it == controller).then_some(path)
        })
    };
    let (version, path) = path_under("memory").map_or((V2, path_under("")), |it| (V1, Some(it)));
    let own = Path::new(version.mount).join(path.unwrap_or_default());
    let dirs = own.ancestors().take_while(|dir| dir.starts_with(version.mount));
    Cgroups { dirs: dirs.map(Path::to_owned).collect(), version }
});

impl Cgroups {
    /// The cgroups whose limit is under `host_bytes`, each with that limit.
    fn limited(&self, host_bytes: u64) -> impl Iterator<Item = (&Path, u64)> {
        self.dirs.iter().filter_map(move |dir| {
            let limit = self.version.limits.iter().filter_map(|name| number(dir, name)).min()?;
            (limit < host_bytes).then_some((dir.as_path(), limit))
        })
    }

    fn available_bytes(&self, host_bytes: u64) -> Option<u64> {
        let available = self.limited(host_bytes).filter_map(|(dir, limit)| {
            let usage = number(dir, self.version.usage)?;
            let stat = fs::read_to_string(dir.join("memory.stat")).ok()?;
            let cache: u64 = self.version.cache.iter().filter_map(|it| field(&stat, it)).sum();
            Some(limit.saturating_sub(usage.saturating_sub(cache)))
        });
        available.min()
    }
}

fn number(dir: &Path, name: &str) -> Option<u64> {
    fs::read_to_string(dir.join(name)).ok()?.trim().parse().ok()
}

/// The number after the word `name`, on the line that starts with that word.
fn field(text: &str, name: &str) -> Option<u64> {
    text.lines().find_map(|line| {
        let mut words = line.split_whitespace();
        words.next().filter(|word| *word == name).and(words.next()?.parse().ok())
    })
}

fn host_bytes() -> u64 {
    let system = rustix::system::sysinfo();
    system.totalram * u64::from(system.mem_unit)
}

/// The host's memory, or the lowest limit of this process's cgroups if that is less.
pub fn total_bytes() -> u64 {
    let host_bytes = host_bytes();
    OWN_CGROUPS.limited(host_bytes).map(|(_, limit)| limit).fold(host_bytes, u64::min)
}

/// How much more could be taken before the host, or one of this process's cgroups, runs out. Page
/// cache counts as available. Memory that cannot be measured is taken to be plenty.
pub fn available_bytes() -> u64 {
    let meminfo = fs::read_to_string("/proc/meminfo").unwrap_or_default();
    let on_host = field(&meminfo, "MemAvailable:").map_or(u64::MAX, |kib| kib << 10);
    on_host.min(OWN_CGROUPS.available_bytes(host_bytes()).unwrap_or(u64::MAX))
}

/// The resident memory of one process. Unlike a pid, this never comes to mean another process.
pub struct Gauge(File);

#[derive(Debug, Clone, Copy, Default)]
pub struct Resident {
    pub private_bytes: u64,
    /// The pages that are mapped from files, tmpfs included.
    pub mapped_bytes: u64,
}

impl Resident {
    pub fn total_bytes(self) -> u64 {
        self.private_bytes + self.mapped_bytes
    }
}

impl Gauge {
    pub fn of(pid: i32) -> io::Result<Self> {
        File::open(format!("/proc/{pid}/statm")).map(Self)
    }

    /// A process that has ended has no memory.
    pub fn read(&self) -> Resident {
        let mut line = [0; 160];
        let length = self.0.read_at(&mut line, 0).unwrap_or(0);
        let line = String::from_utf8_lossy(&line[..length]);
        let mut counts =
            line.split(' ').skip(1).map(|pages| pages.parse().unwrap_or(0) * PAGE_BYTES);
        let resident = counts.next().unwrap_or(0);
        let mapped_bytes = counts.next().unwrap_or(0);
        Resident { private_bytes: resident.saturating_sub(mapped_bytes), mapped_bytes }
    }
}

#[test]
fn the_tightest_cgroup_decides_and_its_page_cache_is_available() {
    let root = std::env::temp_dir().join(format!("forkyard-cgroups-{}", std::process::id()));
    let dirs = vec![root.join("slice/unit"), root.join("slice"), root.clone()];
    fs::create_dir_all(&dirs[0]).unwrap();
    for (dir, [max, high, current]) in
        dirs.iter().zip([["max", "max", "10"], ["900", "max", "500"], ["5000", "1000", "800"]])
    {
        let stat = "file 400\nactive_file 100\ninactive_file 50\nshmem 250\n";
        for (name, text) in [("max", max), ("high", high), ("current", current), ("stat", stat)] {
            fs::write(dir.join(format!("memory.{name}")), text).unwrap();
        }
    }
    let cgroups = Cgroups { version: V2, dirs };
    assert_eq!(cgroups.limited(2000).map(|(_, limit)| limit).collect::<Vec<_>>(), [900, 1000]);
    assert_eq!(cgroups.available_bytes(2000), Some(350));
    assert_eq!(cgroups.available_bytes(900), None);
    fs::remove_dir_all(root).unwrap();
}
