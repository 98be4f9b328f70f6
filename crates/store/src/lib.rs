//! Layers and manifests in object storage, and the host's cache of what has been read.

mod ancestors;
mod audit;
mod backups;
mod blobs;
mod bucket;
mod cache;
mod error;
mod hedge;
mod key;
mod layer;
mod location;
mod names;
mod objects;
mod read;
mod retry;
mod stats;
mod stories;
mod sweep;
mod write;

pub use audit::{Audit, Needs, audit};
pub use cache::Cache;
pub use error::Error;
pub use key::{AccessKey, replace_key};
pub use layer::{Batch, StoredLayer};
pub use location::{InvalidLocation, Location};
pub use names::Name;
pub use objects::Store;
pub use stats::describe_metrics;
pub use stories::Chapter;
pub use sweep::{Listed, Unfinished};
