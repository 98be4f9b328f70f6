//! One cgroup, in version 2's one hierarchy or in three of version 1's.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::time::Duration;

use backon::{BlockingRetryable, ConstantBuilder};
use forkyard_model::Shape;
use rustix::process::{Pid, Signal, kill_process};

use super::CpuWeight;
use crate::with_path;

const MOUNT: &str = "/sys/fs/cgroup";
const CONTROLLERS: [&str; 3] = ["cpu", "memory", "pids"];

static IS_V2: LazyLock<bool> =
    LazyLock::new(|| Path::new(MOUNT).join("cgroup.controllers").exists());

/// The CPU period that a new cgroup has, in both versions.
const PERIOD_MICROS: u64 = 100_000;

/// The memory allowed for the VMM's own code, its buffers and, under emulation, translated code.
const OVERHEAD_BYTES: u64 = 320 << 20;

/// QEMU has up to 64 threads for its disk.
const OTHER_THREADS: u64 = 96;

#[derive(Clone, Copy)]
pub struct Limits {
    cpu_micros: u64,
    memory_bytes: u64,
    tasks: u64,
}

impl Limits {
    /// The limits for a VMM that may have `copies` copies of its guest's memory.
    pub fn of(shape: Shape, copies: u64) -> Self {
        let vcpus = u64::from(shape.vcpus);
        let guest = shape.memory_bytes();
        Self {
            // The VMM gets half a processor more, for its devices.
            cpu_micros: vcpus * PERIOD_MICROS + PERIOD_MICROS / 2,
            // A thirty-second of the guest's size is added for page tables.
            memory_bytes: copies * guest + guest / 32 + OVERHEAD_BYTES,
            tasks: vcpus + OTHER_THREADS,
        }
    }
}

/// A cgroup, as its folder for each of [`CONTROLLERS`]. In version 2 the folders are the same.
#[derive(Clone)]
pub struct Cgroup([PathBuf; 3]);

impl Cgroup {
    /// The cgroup that a process is in, given the contents of its `cgroup` file in /proc.
    pub fn from_listing(listing: &str) -> io::Result<Self> {
        let find = |controller| {
            let (wanted, mount) = if *IS_V2 { ("", "") } else { (controller, controller) };
            let path = listing.lines().find_map(|line| {
                let (controllers, path) = line.split_once(':')?.1.split_once(":/")?;
                controllers.split(',').any(|it| it == wanted).then_some(path)
            });
            let missing = || io::Error::other(format!("there is no {controller} controller"));
            Ok::<_, io::Error>(Path::new(MOUNT).join(mount).join(path.ok_or_else(missing)?))
        };
        let [cpu, memory, pids] = CONTROLLERS.map(find);
        Ok(Self([cpu?, memory?, pids?]))
    }

    /// The cgroup under which this process makes its own, so that they stay under the limits that
    /// it was given. In version 1 that is the process's own cgroup. In version 2 it is the parent,
    /// because a cgroup that has processes cannot have limited children.
    pub fn home() -> io::Result<Self> {
        let mut own = Self::from_listing(&fs::read_to_string("/proc/self/cgroup")?)?;
        own.0
            .iter_mut()
            .filter(|dir| *IS_V2 && *dir != Path::new(MOUNT))
            .for_each(|it| _ = it.pop());
        Ok(own)
    }

    /// The first folder. It is made first and removed last, so it stands for the whole cgroup.
    pub fn dir(&self) -> &Path {
        &self.0[0]
    }

    pub fn child(&self, name: &str) -> Self {
        Self(self.0.each_ref().map(|dir| dir.join(name)))
    }

    pub fn children(&self) -> io::Result<Vec<(String, Self)>> {
        let entries = fs::read_dir(self.dir()).map_err(with_path(self.dir()))?.flatten();
        let folders = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
        let names = folders.filter_map(|folder| folder.file_name().into_string().ok());
        Ok(names.map(|name| (name.clone(), self.child(&name))).collect())
    }

    pub fn make(&self) -> io::Result<()> {
        self.0.iter().try_for_each(|dir| fs::create_dir_all(dir).map_err(with_path(dir)))
    }

    /// Lets this cgroup's children be limited. Together they weigh as much as one other service.
    /// Any more would starve control nodes that share one weight with their workers, as those of
    /// `dev` do.
    pub fn make_parent(&self) -> io::Result<()> {
        if !*IS_V2 {
            return Ok(());
        }
        let ancestors = self.dir().ancestors().take_while(|dir| dir.starts_with(MOUNT));
        for dir in Vec::from_iter(ancestors).into_iter().rev() {
            set(dir, "cgroup.subtree_control", "+cpu +memory +pids")?;
        }
        Ok(())
    }

    pub fn limit(&self, limits: Limits) -> io::Result<()> {
        self.write_limits(limits, *IS_V2)
    }

    fn write_limits(&self, limits: Limits, is_v2: bool) -> io::Result<()> {
        let Limits { cpu_micros, memory_bytes, tasks } = limits;
        let [cpu, memory, pids] = &self.0;
        let unless = |kind| move |e: io::Error| if e.kind() == kind { Ok(()) } else { Err(e) };
        let (quota, ram) = match is_v2 {
            true => ("cpu.max", "memory.max"),
            false => ("cpu.cfs_quota_us", "memory.limit_in_bytes"),
        };
        // Version 2 limits swap alone, and version 1 the sum of memory and swap.
        let (swap, swap_bytes) = match is_v2 {
            true => ("memory.swap.max", 0),
            false => ("memory.memsw.limit_in_bytes", memory_bytes),
        };
        // Version 1 refuses a quota that is looser than one which it is under already.
        set(cpu, quota, cpu_micros).or_else(unless(ErrorKind::InvalidInput))?;
        set(memory, ram, memory_bytes)?;
        // A kernel may not count swap.
        set(memory, swap, swap_bytes).or_else(unless(ErrorKind::NotFound))?;
        set(pids, "pids.max", tasks)
    }

    pub fn set_weight(&self, weight: CpuWeight) -> io::Result<()> {
        let (name, full) = if *IS_V2 { ("cpu.weight", 100) } else { ("cpu.shares", 1024) };
        set(self.dir(), name, u32::div_ceil(full, weight.one_in.get()))
    }

    /// The files to which a process with one thread writes "0" to join it.
    pub fn members(&self) -> io::Result<Vec<File>> {
        // Moving a thread, unlike a process, does not wait for all the host's processors.
        let (list, dirs) =
            if *IS_V2 { ("cgroup.procs", &self.0[..1]) } else { ("tasks", &self.0[..]) };
        let open = |dir: &PathBuf| File::options().write(true).open(dir.join(list));
        dirs.iter().map(open).collect()
    }

    pub fn processes(&self) -> Vec<u32> {
        let listed = fs::read_to_string(self.dir().join("cgroup.procs")).unwrap_or_default();
        listed.lines().filter_map(|pid| pid.parse().ok()).collect()
    }

    /// Kills the cgroup's processes and removes it. This blocks. What cannot be removed is left for
    /// the next worker.
    pub fn remove(&self) {
        let attempt = || {
            let pids = self.processes().into_iter().filter_map(|pid| Pid::from_raw(pid as i32));
            pids.for_each(|pid| _ = kill_process(pid, Signal::KILL));
            self.remove_if_empty()
        };
        // Freeing a large guest's memory takes the kernel a while.
        let retries = ConstantBuilder::new().with_delay(Duration::from_millis(20));
        if let Err(error) = attempt.retry(retries.with_max_times(1500)).call() {
            tracing::warn!(%error, "cannot remove a VMM's cgroup");
        }
    }

    pub fn remove_if_empty(&self) -> io::Result<()> {
        self.0.iter().rev().try_for_each(|dir| match fs::remove_dir(dir) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            removed => removed.map_err(with_path(dir)),
        })
    }
}

fn set(dir: &Path, name: &str, value: impl ToString) -> io::Result<()> {
    let path = dir.join(name);
    let write = |mut file: File| io::Write::write_all(&mut file, value.to_string().as_bytes());
    File::options().write(true).open(&path).and_then(write).map_err(with_path(&path))
}

#[test]
fn swap_adds_nothing_to_what_a_vmm_may_hold() {
    let limits = Limits { cpu_micros: 1, memory_bytes: 4096, tasks: 1 };
    for (is_v2, [quota, ram, swap], expected) in [
        (true, ["cpu.max", "memory.max", "memory.swap.max"], "0"),
        (
            false,
            ["cpu.cfs_quota_us", "memory.limit_in_bytes", "memory.memsw.limit_in_bytes"],
            "4096",
        ),
    ] {
        let folder = tempfile::tempdir().unwrap();
        let file = |name| folder.path().join(name);
        [quota, ram, swap, "pids.max"].iter().for_each(|it| fs::write(file(it), "").unwrap());
        Cgroup([(); 3].map(|()| folder.path().to_owned())).write_limits(limits, is_v2).unwrap();
        let read = |name| fs::read_to_string(folder.path().join(name)).unwrap();
        assert_eq!([read(ram), read(swap)], ["4096", expected]);
    }
}
