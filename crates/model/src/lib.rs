//! Ids, shapes and limits shared by every part of a region. Pure: no I/O, clock or randomness.

mod ids;
pub mod limits;
mod machine;
mod names;
mod policy;
mod spec;
mod time;
mod token;

pub use ids::{
    BackupId, ClusterId, Epoch, Incarnation, LayerId, LayerUse, Object, Revision, SnapshotId,
};
pub use machine::{Accelerator, Compat, Resources, Shape};
pub use names::{InvalidName, SandboxId, SnapshotName, TemplateName, WorkerName};
pub use policy::{Contents, OnTimeout, Policy, Setting};
pub use spec::{InvalidSpec, Placement, Size, Spec, lifetime};
pub use time::UnixMillis;
pub use token::TokenDigest;
