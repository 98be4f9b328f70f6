use std::ops::RangeInclusive;
use std::path::PathBuf;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{Args, value_parser};
use forkyard_model::Accelerator;
use forkyard_model::limits::{BASE_MEMORY_MIB, BASE_VCPUS};
use forkyard_store::Location;

use crate::bootstrap;

#[derive(Args)]
pub struct Options {
    /// The region's folder. Starting again on the same one gives the same region
    #[arg(long)]
    pub dir: PathBuf,
    /// The API's port on 127.0.0.1; 0 picks a free one
    #[arg(long, default_value_t = bootstrap::API_PORT)]
    pub port: u16,
    /// Serve the API and previews over HTTPS, with a certificate from the region's own CA
    #[arg(long)]
    pub tls: bool,
    /// How many control nodes to run; three survive the loss of one
    #[arg(long, default_value_t = 1, value_parser = controls())]
    pub controls: u8,
    /// How many workers to run
    #[arg(long, default_value_t = 2, value_parser = value_parser!(u8).range(1..=64))]
    pub workers: u8,
    /// A folder, or s3://BUCKET/PREFIX, gs://… or az://… [default: DIR/store]
    #[arg(long, value_name = "URL", value_parser = store)]
    pub store: Option<Location>,
    /// Give no node or guest a route off this machine
    #[arg(long)]
    pub offline: bool,
    /// How guests run [default: kvm if a guest boots under it, or else tcg with a warning]
    #[arg(long, ignore_case = true, value_parser = bootstrap::accelerator())]
    pub accelerator: Option<Accelerator>,
    /// A model of QEMU's for guests' processor, as in EPYC-Milan-v1,-pku [default: the host's]
    #[arg(long, value_name = "MODEL", conflicts_with = "firecracker")]
    pub cpu_baseline: Option<String>,
    /// The QEMU to run guests under [default: qemu-system-x86_64 on PATH]
    #[arg(long, value_name = "PATH", value_parser = program)]
    pub qemu: Option<PathBuf>,
    /// Run guests under this Firecracker instead, and the jailer beside it
    #[arg(long, value_name = "PATH", value_parser = program, conflicts_with = "qemu")]
    pub firecracker: Option<PathBuf>,
    /// The guest memory that each worker offers
    #[arg(long, value_name = "MIB", value_parser = value_parser!(u64).range(1..=MAX_MIB))]
    pub worker_memory_mib: Option<u64>,
    /// The RAM that each worker may take [default: an even part of this machine's]
    #[arg(long, value_name = "MIB", value_parser = value_parser!(u64).range(1..=MAX_MIB))]
    pub worker_memory_budget_mib: Option<u64>,
    /// The disk space that each worker's spilled memory may take [default: all but a reserve]
    #[arg(long, value_name = "MIB", value_parser = value_parser!(u64).range(0..=MAX_MIB))]
    pub spill_mib: Option<u64>,
    /// How long a sandbox is idle before its memory is spilled; 0 means never [default: 30]
    #[arg(long, value_name = "SECONDS")]
    pub shrink_idle_seconds: Option<u32>,
    /// The size of each worker's cache of the store
    #[arg(long, value_name = "MIB", value_parser = value_parser!(u64).range(1..=MAX_MIB))]
    pub cache_mib: Option<u64>,
    /// The processors of the `base` template, in a new region [default: 1]
    #[arg(long, value_name = "N", value_parser = within(BASE_VCPUS))]
    pub base_vcpus: Option<u32>,
    /// The memory of the `base` template, in a new region [default: 512]
    #[arg(long, value_name = "MIB", value_parser = within(BASE_MEMORY_MIB))]
    pub base_memory_mib: Option<u32>,
}

/// One PiB.
const MAX_MIB: u64 = 1 << 30;

/// Parses `--store`. Nodes run in other folders, so a relative path is made absolute here.
fn store(text: &str) -> Result<Location, Box<dyn std::error::Error + Send + Sync>> {
    Ok(match text.parse()? {
        Location::Folder(path) => {
            Location::Folder(std::path::absolute(path)?.components().collect())
        }
        bucket => bucket,
    })
}

fn program(text: &str) -> std::io::Result<PathBuf> {
    std::path::absolute(text)
}

fn within(allowed: RangeInclusive<u32>) -> impl TypedValueParser<Value = u32> {
    value_parser!(u32).range(i64::from(*allowed.start())..=i64::from(*allowed.end()))
}

fn controls() -> impl TypedValueParser<Value = u8> {
    PossibleValuesParser::new(["1", "3", "5", "7"]).try_map(|count| count.parse())
}

impl Options {
    /// What preview URLs end in. Clients accept no certificate for `*.localhost`, which is too wide.
    pub fn domain(&self) -> &'static str {
        if self.tls { "forkyard.localhost" } else { "localhost" }
    }
}
