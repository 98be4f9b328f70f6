use std::net::SocketAddr;
use std::num::NonZeroU32;
use std::ops::RangeInclusive;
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
/// By default a worker also offers a vCPU for this much memory, so that memory runs out first.
const DEFAULT_MIB_PER_VCPU: u64 = 256;

const DEFAULT_OVERCOMMIT: f64 = 20.0;
/// The pager cannot spill the private pages of Firecracker's guests.
const DEFAULT_FIRECRACKER_OVERCOMMIT: f64 = 4.0;
const OVERCOMMIT: RangeInclusive<f64> = 1.0..=100.0;

/// Workers that split a host each get at least this budget, so that each can run a few guests.
const MIN_SPLIT_BUDGET_MIB: u64 = 2048;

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
    /// The most memory that the worker's sandboxes may have in all. The default is the budget
    /// times `memory_overcommit`.
    pub memory_mib: Option<u64>,
    /// How many times its budget the worker offers to sandboxes, if `memory_mib` is not set.
    pub memory_overcommit: Option<f64>,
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
            memory_overcommit: None,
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
        self.check_capacity()?;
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

    fn check_capacity(&self) -> Result<(), Error> {
        let wrong = match self.memory_overcommit {
            Some(_) if self.memory_mib.is_some() => {
                "set `memory_mib` or `memory_overcommit`, not both".to_owned()
            }
            Some(ratio) if !OVERCOMMIT.contains(&ratio) => {
                let (least, most) = OVERCOMMIT.into_inner();
                format!("`memory_overcommit` is {ratio}; use {least} to {most}")
            }
            _ if [self.memory_mib, self.memory_budget_mib, self.vcpus].contains(&Some(0)) => {
                "`memory_mib` and `vcpus` must be above zero, and so must `memory_budget_mib`"
                    .into()
            }
            _ => return Ok(()),
        };
        Err(Error::Config(wrong))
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

    /// The most that sandboxes may reserve. Unless the operator has set `memory_mib`, only a worker
    /// whose pager keeps a budget offers more memory than it has.
    pub(crate) fn capacity(&self, keeps_a_budget: bool) -> Resources {
        let ratio = match (self.memory_overcommit, &self.firecracker) {
            _ if !keeps_a_budget => 1.0,
            (Some(ratio), _) => ratio,
            (None, Some(_)) => DEFAULT_FIRECRACKER_OVERCOMMIT,
            (None, None) => DEFAULT_OVERCOMMIT,
        };
        let budget_mib = self.memory_limits().budget_bytes >> 20;
        let memory_mib = self.memory_mib.unwrap_or((budget_mib as f64 * ratio) as u64);
        let vcpus =
            (cores() as u64 * DEFAULT_VCPUS_PER_CORE).max(memory_mib / DEFAULT_MIB_PER_VCPU);
        Resources { vcpus: self.vcpus.unwrap_or(vcpus), memory_mib }
    }

    /// The budget of each of `workers` that split this host's memory evenly.
    pub fn split_budget_mib(&self, workers: u64) -> u64 {
        let whole_mib = self.memory_limits().budget_bytes >> 20;
        (whole_mib / workers).max(MIN_SPLIT_BUDGET_MIB).max(2 * u64::from(self.base_memory_mib))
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

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// The config of a worker with a budget of 100 MiB, and these keys besides.
    fn config(mut keys: serde_json::Value) -> Config {
        for (key, value) in [
            ("name", json!("w")),
            ("dir", json!("w")),
            ("node_certificate", json!("w.pem")),
            ("listen", json!("127.0.0.1:1")),
            ("proxy_listen", json!("127.0.0.1:2")),
            ("controls", json!([])),
            ("store", json!("s3://bucket/prefix")),
            ("memory_budget_mib", json!(100)),
        ] {
            keys[key] = value;
        }
        serde_json::from_value(keys).unwrap()
    }

    #[test]
    fn a_worker_offers_a_multiple_of_its_budget() {
        for (keys, with_budget, without) in [
            (json!({}), 2000, 100),
            (json!({"firecracker": "firecracker"}), 400, 100),
            (json!({"memory_overcommit": 1.5}), 150, 100),
            (json!({"memory_mib": 777}), 777, 777),
        ] {
            let config = config(keys);
            assert_eq!(
                [true, false].map(|it| config.capacity(it).memory_mib),
                [with_budget, without]
            );
        }
        assert_eq!(config(json!({"memory_mib": 1 << 30})).capacity(true).vcpus, 1 << 22);
    }

    #[test]
    fn a_ratio_that_cannot_apply_is_refused() {
        for (keys, words) in [
            (json!({"memory_overcommit": 0.5}), "use 1 to 100"),
            (json!({"memory_overcommit": 2, "memory_mib": 512}), "not both"),
        ] {
            let error = config(keys).check_capacity().unwrap_err().to_string();
            assert!(error.contains(words), "{error}");
        }
    }
}
