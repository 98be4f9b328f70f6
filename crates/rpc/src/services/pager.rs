//! What a worker asks of its pager, over a Unix socket. A failure is a status with its reason.
//!
//! A VM is opened and attached while it is still empty, and bound to a snapshot when it gets a run.
//! For each capture it is prepared and then captured. It is closed before its process is killed.
//!
//! A pager outlives its worker, so a worker may meet the pager of an earlier release. Calls and
//! fields may be added, with defaults, and are never changed.

use std::fmt;
use std::num::NonZeroU32;
use std::path::PathBuf;
use std::time::Duration;

use forkyard_catalog::Lender;
use forkyard_model::{Contents, Encryption, Incarnation, LayerId, LayerUse, ObjectKey};
pub use forkyard_model::{Shape, SnapshotId};
use serde::{Deserialize, Serialize};

use crate::Nothing;
pub use crate::lender::{Draft, Frames, Wanted};

include!(concat!(env!("OUT_DIR"), "/forkyard.v1.Pager.rs"));

/// The name of the socket in the pager's folder.
pub const SOCKET_NAME: &str = "pager.sock";

/// What a worker starts its pager with, as JSON. Both have the same working directory.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Config {
    /// The worker's name, for the log.
    pub worker: String,
    /// The worker's certificate, with which the pager borrows from other workers.
    pub node_certificate: PathBuf,
    /// An empty folder for sockets and disk layers.
    pub dir: PathBuf,
    pub store: String,
    /// The prefix of this region's objects.
    pub region: String,
    pub cache_dir: PathBuf,
    pub cache_bytes: u64,
    /// The free space that the worker tries to keep in `dir`.
    pub reserve_bytes: u64,
    pub memory: MemoryLimits,
    pub incarnation: Incarnation,
    /// Whether the pager ends when its standard input, which is a pipe or a pidfd, becomes
    /// readable.
    pub tied: bool,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct MemoryLimits {
    /// The most that the worker, its pager, its VMMs and its layers may have in memory together.
    pub budget_bytes: u64,
    /// The memory that must stay available on the host, and under each of the worker's cgroups.
    pub reserve_bytes: u64,
    /// The most that spill files may take of the disk.
    pub spill_bytes: u64,
    /// How long a guest is idle before it is shrunk. With `None`, only pressure shrinks a guest.
    pub shrink_after: Option<Duration>,
}

pub type Layers = Vec<LayerUse>;
pub type Bytes = u64;
pub type LayerIds = Vec<LayerId>;
/// Why the pager can no longer serve a VM.
pub type Fault = String;
/// Metrics in Prometheus's text format.
pub type Exposition = String;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct VmId(pub u64);

impl fmt::Display for VmId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Open {
    pub shape: Shape,
    /// Whether the VMM maps the guest's memory itself, and writes out what has changed.
    pub external: bool,
    pub disk_mib_per_second: NonZeroU32,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Opened {
    pub vm: VmId,
    /// The pager's mount namespace.
    pub mounts: PathBuf,
    /// The VM's folder in that namespace.
    pub files: PathBuf,
    /// Where the VMM connects to have its memory served.
    pub memory_socket: PathBuf,
}

/// Gives the pager a VM's process. From then on, the VMM is killed when the VM is closed or the
/// pager ends.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Attach {
    pub vm: VmId,
    pub pid: u32,
    /// The only user but root that may open the VM's files.
    pub user: u32,
    /// Whether the VMM maps the guest's memory itself, as in [`Open`].
    pub external: bool,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Bind {
    pub vm: VmId,
    pub source: Source,
    /// Whether an external VM maps the snapshot's memory as a file, and so sends no userfaultfd.
    pub as_file: bool,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Source {
    /// A snapshot that this pager has, or else one in the store.
    Snapshot(SnapshotId),
    /// Empty memory, and the disk of such a snapshot.
    DiskOf(SnapshotId),
    /// Empty memory and a raw disk image.
    Boot { disk: PathBuf },
}

/// Everything of a VM but its memory and disk, in its VMM's own format.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct DeviceState(#[serde(with = "serde_bytes")] pub Vec<u8>);

/// Sent just before the VM is stopped for a capture.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Prepare {
    pub vm: VmId,
    pub contents: Contents,
    /// If set, the capture's sparse layers are rewritten before anything uses it. The layers of the
    /// listed snapshots are exempt.
    #[serde(rename = "compact_sparing")]
    pub compact_exempt: Option<Vec<SnapshotId>>,
}

/// Takes the capture of a VM that is stopped. The VM may run again as soon as this is answered.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct TakeCapture {
    pub vm: VmId,
    pub snapshot: SnapshotId,
    /// The devices are absent from a snapshot of the disk alone.
    pub devices: Option<DeviceState>,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Upload {
    pub snapshot: SnapshotId,
    /// If set, the upload is retried while the store is unavailable, until the call is dropped.
    pub insist: bool,
}

/// Borrows a snapshot from another worker, and is answered once runs can be bound to it.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Borrow {
    pub snapshot: SnapshotId,
    pub lender: Lender,
}

/// How much had changed since the last capture.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct ChangedBytes {
    pub memory_bytes: u64,
    pub disk_bytes: u64,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Changed {
    pub since_last: ChangedBytes,
    /// The sum over this capture and all that led up to it on this worker.
    pub in_all: ChangedBytes,
}

/// Records that a VM has become a run. The pager keeps the record, even after the VM is closed,
/// until it is told to forget it.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Record {
    pub vm: VmId,
    /// What the next worker needs to know. The pager does not read it.
    pub note: String,
}

/// An S3 key with which the worker has written to that store. A pager with another store ignores it.
#[derive(Clone, Serialize, Deserialize)]
pub struct StoreKey {
    pub store: String,
    pub id: String,
    pub secret: String,
    pub token: Option<String>,
}

/// The keys for objects in the store. Until a pager is sent these, it writes plaintext. It keeps
/// every key that it was ever sent.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ObjectKeys {
    pub keys: Vec<ObjectKey>,
    pub encryption: Option<Encryption>,
}

/// All that earlier workers have left in the pager. Once this is taken, the pager carries out no
/// more of their requests.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Inventory {
    pub incarnation: Incarnation,
    pub vms: Vec<VmId>,
    pub records: Vec<Record>,
    pub snapshots: Vec<PagerSnapshot>,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct PagerSnapshot {
    pub id: SnapshotId,
    /// Set if the snapshot was captured here.
    pub changed: Option<Changed>,
    /// Whether the snapshot's upload for borrowers was cut short.
    pub owed: bool,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct InUse {
    /// The snapshots whose objects the pager may yet read, write or name in a manifest.
    pub snapshots: Vec<SnapshotId>,
    /// Of the snapshots that these layers are named after, nothing else is used. Those snapshots
    /// are listed too, for a reader that does not know this field.
    #[serde(default)]
    pub only_layers: Vec<LayerUse>,
    /// The layers in the cache on disk.
    pub cached: LayerIds,
}

/// The memory that a pager's VMs and layers take, as of its last measurement.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Usage {
    pub budget_bytes: u64,
    /// All that counts against the budget: every VMM, the layers, the pager and its worker.
    pub used_bytes: u64,
    /// The part of `used_bytes` that is in layers.
    pub shared_bytes: u64,
    /// The size, before compression, of the pages that are in spill files and not in memory.
    pub spilled_bytes: u64,
    /// How much more the spill files may take of the disk.
    pub spill_room_bytes: u64,
    /// Whether the pager is taking memory from guests that are not idle, to stay within the budget.
    pub under_pressure: bool,
    /// Why the pager cannot free enough memory, if it cannot. Guests that grow then wait.
    pub shortage: Option<String>,
    pub vms: Vec<VmUsage>,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct VmUsage {
    pub vm: VmId,
    /// The memory that this VMM alone has: its guest's private pages, and the VMM's own.
    pub private_bytes: u64,
    /// The guest's pages that are in layers in memory, whoever else uses them.
    pub shared_bytes: u64,
    /// The guest's pages that are in spill files and not in memory, before compression.
    pub spilled_bytes: u64,
    /// Whether the guest has been idle since it was last shrunk.
    pub shrunk: bool,
    /// Whether the guest is waiting for the host to have memory.
    pub waiting: bool,
}
