//! Ids, shapes and limits shared by every part of a region. Pure: no I/O, clock or randomness.

mod destination;
mod error_chain;
mod hardware;
mod ids;
pub mod limits;
mod machine;
mod mount;
mod names;
mod network;
mod placement;
mod policy;
mod sealed;
mod spec;
pub mod story;
mod teams;
mod time;
mod token;
mod trace;

pub use destination::{Destination, DomainPattern};
pub use error_chain::{error_chain, error_chain_with};
pub use hardware::{
    Capabilities, Cpu, Features, Incompatibility, Needs, Software, Version, VirtualHardware,
};
pub use ids::{
    BackupId, Blob, BlobId, BuildId, CacheKey, ClusterId, Epoch, Incarnation, KeyId, LayerId,
    LayerUse, Object, RequestId, Revision, SecretId, SecretRef, SnapshotId, VolumeId,
};
pub use machine::{Accelerator, Compat, Resources, Shape};
pub use mount::Mount;
pub use names::{
    InvalidName, SandboxId, SecretName, SnapshotName, Tag, TeamName, TemplateName, VolumeName,
    WorkerName,
};
pub use network::{HeaderRule, Network, Rules};
pub use placement::Placement;
pub use policy::{AutosaveOrigin, Contents, OnTimeout, Policy, Setting};
pub use sealed::{Encryption, KeyClass, ObjectKey, Sealed, SealingKeyId};
pub use spec::{InvalidSpec, Size, Spec, check_env, lifetime};
pub use teams::{Actor, KeyRef, Quotas, Scope};
pub use time::UnixMillis;
pub use token::TokenDigest;
pub use trace::Trace;
