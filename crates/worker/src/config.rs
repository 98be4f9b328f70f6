use std::net::SocketAddr;
use std::num::NonZeroU32;
use std::path::PathBuf;
use std::time::Duration;

use forkyard_model::limits::{BASE_MEMORY_MIB, BASE_VCPUS};
use forkyard_model::{Accelerator, Resources, WorkerName};
use forkyard_rpc::pager::MemoryLimits;
use forkyard_store::Location;
use forkyard_sys::{IoContext, memory};
use serde::{Deserialize, Deserializer, Serialize};
use tokio::net::TcpListener;

use crate::error::Error;
use crate::resources::cores;

/// Most sandboxes are idle most of the time.
const DEFAULT_VCPUS_PER_CORE: u64 = 32;

const MAX_SPARE_VMMS: usize = 1024;

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Config {
    pub name: WorkerName,
    pub dir: PathBuf,
    /// The worker's certificate, from `forkyard certs`, with the region's `ca.pem` beside it.
    pub node_certificate: PathBuf,
    /// The address for gateways' gRPC calls.
    pub listen: SocketAddr,
    /// The address for gateways' traffic into sandboxes.
    pub proxy_listen: SocketAddr,
    pub controls: Vec<String>,
    pub store: Location,
    /// The name or address that gateways use, if it is not the one listened on.
    pub advertise_host: Option<String>,
    /// The most memory that the worker's sandboxes may have in all. The default is the host's
    /// memory less the reserve.
    pub memory_mib: Option<u64>,
    pub vcpus: Option<u64>,
    /// The most RAM that the worker, its pager, its VMMs and their layers may take together. The
    /// default is the host's memory, or its cgroup's limit, less the reserve.
    pub memory_budget_mib: Option<u64>,
    /// The most that spilled memory may take of the disk. By default, only the disk's reserve
    /// limits it.
    pub spill_mib: Option<u64>,
    /// How long a sandbox is idle before its memory is spilled. 0 means never.
    #[serde(default = "default_shrink_idle_seconds")]
    pub shrink_idle_seconds: u32,
    /// With less memory than this available, the worker takes no more work. The default is a
    /// twentieth of the host's memory, from 256 MiB to 4 GiB.
    pub reserve_memory_mib: Option<u64>,
    /// With less space than this free on the disk that `dir` is on, the worker takes no more work.
    /// The default is a twentieth of that disk, up to 2 GiB.
    pub reserve_disk_mib: Option<u64>,
    /// The default is KVM, and a worker that cannot use it does not start.
    #[serde(default, deserialize_with = "in_any_case")]
    pub accelerator: Accelerator,
    /// One of QEMU's models of processor, for guests that must move between unlike hosts. The
    /// default is the host's own.
    pub cpu_baseline: Option<String>,
    /// The default is `qemu-system-x86_64` on `PATH`.
    pub qemu: Option<PathBuf>,
    /// The path of Firecracker. If it is set, guests run under Firecracker and not under QEMU.
    pub firecracker: Option<PathBuf>,
    /// The path of Firecracker's jailer. The default is the one beside Firecracker.
    pub jailer: Option<PathBuf>,
    /// The rate limit of each sandbox's disk, for reads and writes together. A request counts as at
    /// least 32 KiB.
    #[serde(default = "default_disk_mib_per_second")]
    pub disk_mib_per_second: NonZeroU32,
    /// The size of the on-disk cache of layers.
    #[serde(default = "default_cache_mib")]
    pub cache_mib: u64,
    /// The size of `base`, if this worker is the first of its kind in the region.
    #[serde(default = "default_base_vcpus")]
    pub base_vcpus: u32,
    #[serde(default = "default_base_memory_mib")]
    pub base_memory_mib: u32,
    /// The fewest empty VMMs, each in its network slot, that wait for a run.
    #[serde(default = "default_spare_vmms")]
    pub spare_vmms: usize,
    #[serde(default = "forkyard_base_image::default_cache")]
    pub template_cache: PathBuf,
    /// When this process ends, so do the pager and its sandboxes, which otherwise outlive the
    /// worker.
    pub tied_to_pid: Option<u32>,
    /// What the worker's guests may reach, and how much they may send.
    #[serde(default)]
    pub egress: forkyard_egress::Config,
    /// Where the guests' packages and kernel come from.
    #[serde(default, skip_serializing_if = "forkyard_base_image::Settings::is_default")]
    pub image: forkyard_base_image::Settings,
}

fn in_any_case<'de, D: Deserializer<'de>>(value: D) -> Result<Accelerator, D::Error> {
    String::deserialize(value)?.parse().map_err(serde::de::Error::custom)
}

fn default_disk_mib_per_second() -> NonZeroU32 {
    const { NonZeroU32::new(512).expect("not zero") }
}

fn default_cache_mib() -> u64 {
    10 * 1024
}

fn default_base_vcpus() -> u32 {
    1
}

fn default_base_memory_mib() -> u32 {
    512
}

fn default_shrink_idle_seconds() -> u32 {
    30
}

fn default_spare_vmms() -> usize {
    4
}

/// The programs that the binary carries inside it.
#[derive(Clone, Copy)]
pub struct Embedded {
    pub agent: &'static [u8],
    pub preload: &'static [u8],
}

impl Config {
    pub fn new(
        name: WorkerName,
        dir: PathBuf,
        node_certificate: PathBuf,
        listen: SocketAddr,
        proxy_listen: SocketAddr,
        controls: Vec<String>,
        store: Location,
    ) -> Self {
        Self {
            name,
            dir,
            node_certificate,
            listen,
            proxy_listen,
            controls,
            store,
            advertise_host: None,
            memory_mib: None,
            vcpus: None,
            memory_budget_mib: None,
            spill_mib: None,
            shrink_idle_seconds: default_shrink_idle_seconds(),
            reserve_memory_mib: None,
            reserve_disk_mib: None,
            tied_to_pid: None,
            egress: forkyard_egress::Config::default(),
            image: forkyard_base_image::Settings::default(),
            accelerator: Accelerator::default(),
            cpu_baseline: None,
            qemu: None,
            firecracker: None,
            jailer: None,
            disk_mib_per_second: default_disk_mib_per_second(),
            cache_mib: default_cache_mib(),
            base_vcpus: default_base_vcpus(),
            base_memory_mib: default_base_memory_mib(),
            spare_vmms: default_spare_vmms(),
            template_cache: forkyard_base_image::default_cache(),
        }
    }

    /// Fails for any value that a worker's start would refuse.
    pub fn check(&self) -> Result<(), Error> {
        self.clone().checked().map(drop)
    }

    /// Validates the config and makes its paths absolute, since the working directory is about to
    /// change.
    pub(crate) fn checked(self) -> Result<Self, Error> {
        if self.spare_vmms > MAX_SPARE_VMMS {
            return Err(Error::Config(format!("`spare_vmms` may be at most {MAX_SPARE_VMMS}")));
        }
        if self.memory_mib == Some(0) || self.vcpus == Some(0) {
            return Err(Error::Config("`memory_mib` and `vcpus` must be above zero".into()));
        }
        let addresses = self.controls.iter().try_for_each(|it| forkyard_rpc::check_address(it));
        addresses.map_err(|error| Error::Config(format!("in `controls`, {error}")))?;
        self.check_vmm()?;
        let host_mib = memory::total_bytes() >> 20;
        if self.memory_mib.is_none() && self.memory_reserve_bytes() >> 20 >= host_mib {
            let cure = format!("`reserve_memory_mib` must be under the host's {host_mib} MiB");
            return Err(Error::Config(cure));
        }
        for (key, value, allowed) in [
            ("base_vcpus", self.base_vcpus, BASE_VCPUS),
            ("base_memory_mib", self.base_memory_mib, BASE_MEMORY_MIB),
        ] {
            if !allowed.contains(&value) {
                let (least, most) = allowed.into_inner();
                return Err(Error::Config(format!("`{key}` is {value}; use {least} to {most}")));
            }
        }
        let everywhere = [self.listen, self.proxy_listen].iter().any(|a| a.ip().is_unspecified());
        if everywhere && self.advertise_host.is_none() {
            let cure =
                "it listens on every address, so set `advertise_host` to one that gateways reach";
            return Err(Error::Config(cure.into()));
        }
        let here = std::env::current_dir().context("find the working directory")?;
        Ok(Self {
            dir: here.join(&self.dir),
            node_certificate: here.join(&self.node_certificate),
            template_cache: here.join(&self.template_cache),
            store: self.store.relative_to(&here),
            image: self.image.checked()?,
            ..self
        })
    }

    fn check_vmm(&self) -> Result<(), Error> {
        let wrong = match (&self.firecracker, &self.qemu, &self.jailer) {
            (Some(_), Some(_), _) => "set `qemu` or `firecracker`, not both",
            (None, _, Some(_)) => "`jailer` is Firecracker's, so set `firecracker` too",
            (Some(_), ..) if self.accelerator == Accelerator::Tcg => {
                "Firecracker runs only under KVM, and `accelerator` is tcg"
            }
            (Some(_), ..) if self.cpu_baseline.is_some() => {
                "`cpu_baseline` is for QEMU; Firecracker restores only on the same model of processor"
            }
            _ => return Ok(()),
        };
        Err(Error::Config(wrong.into()))
    }

    pub(crate) fn advertised(&self, listener: &TcpListener) -> Result<String, Error> {
        let bound = listener.local_addr().context("find a listening address")?;
        self.advertising(bound)
    }

    /// Metrics may be bound to a network of their own, where `advertise_host` does not lead.
    pub(crate) fn advertised_metrics(&self, mut bound: SocketAddr) -> Result<String, Error> {
        if !bound.ip().is_unspecified() {
            return Ok(bound.to_string());
        }
        bound.set_ip(self.listen.ip());
        self.advertising(bound)
    }

    fn advertising(&self, bound: SocketAddr) -> Result<String, Error> {
        let Some(host) = self.advertise_host.as_deref().map(str::trim) else {
            return Ok(bound.to_string());
        };
        let address = match host.parse() {
            Ok(ip) => SocketAddr::new(ip, bound.port()).to_string(),
            Err(_) => format!("{host}:{}", bound.port()),
        };
        forkyard_rpc::check_address(&address)?;
        Ok(address)
    }

    pub(crate) fn capacity(&self) -> Resources {
        let unreserved = memory::total_bytes().saturating_sub(self.memory_reserve_bytes());
        Resources {
            vcpus: self.vcpus.unwrap_or(cores() as u64 * DEFAULT_VCPUS_PER_CORE),
            memory_mib: self.memory_mib.unwrap_or(unreserved >> 20),
        }
    }

    pub(crate) fn memory_reserve_bytes(&self) -> u64 {
        let default = || (memory::total_bytes() / 20).clamp(256 << 20, 4 << 30);
        self.reserve_memory_mib.map_or_else(default, |mib| mib.saturating_mul(1 << 20))
    }

    pub(crate) fn memory_limits(&self) -> MemoryLimits {
        let bytes = |mib: u64| mib.saturating_mul(1 << 20);
        let reserve_bytes = self.memory_reserve_bytes();
        let most = memory::total_bytes().saturating_sub(reserve_bytes);
        let idle = Duration::from_secs(self.shrink_idle_seconds.into());
        MemoryLimits {
            budget_bytes: self.memory_budget_mib.map_or(most, bytes).min(most),
            reserve_bytes,
            spill_bytes: self.spill_mib.map_or(u64::MAX, bytes),
            shrink_after: Some(idle).filter(|it| !it.is_zero()),
        }
    }

    pub(crate) fn disk_reserve_bytes(&self) -> u64 {
        let disk = rustix::fs::statvfs(&self.dir).map_or(0, |disk| disk.f_blocks * disk.f_frsize);
        self.reserve_disk_mib.map_or((disk / 20).min(2 << 30), |mib| mib.saturating_mul(1 << 20))
    }
}
