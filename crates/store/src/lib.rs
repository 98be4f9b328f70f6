//! Layers and manifests in object storage, and the host's cache of what has been read.

mod ancestors;
mod audit;
mod backups;
mod blobs;
mod bucket;
mod cache;
mod error;
mod hedge;
mod layer;
mod location;
mod names;
mod objects;
mod read;
mod retry;
mod sweep;
mod write;

pub use audit::{Audit, Needs, audit};
pub use cache::Cache;
pub use error::Error;
pub use layer::{Batch, StoredLayer};
pub use location::{InvalidLocation, Location};
pub use names::Name;
pub use objects::Store;
pub use sweep::{Listed, Unfinished};

pub fn describe_metrics() {
    use metrics::{describe_counter, describe_gauge};
    describe_counter!(read::READ_BYTES, "Bytes fetched from object storage.");
    describe_counter!(write::WRITTEN_BYTES, "Bytes uploaded to object storage.");
    describe_counter!(layer::CACHE_HIT_BYTES, "Bytes of layers found in the host cache.");
    describe_gauge!(cache::CACHE_BYTES, "Disk space that the host cache uses.");
    describe_counter!(hedge::HEDGED_READS, "Reads that were late, and were asked for again.");
    describe_counter!(retry::RETRIES, "Requests that failed or stalled, and were sent again.");
    for name in [
        read::READ_BYTES,
        write::WRITTEN_BYTES,
        layer::CACHE_HIT_BYTES,
        hedge::HEDGED_READS,
        retry::RETRIES,
    ] {
        metrics::counter!(name).increment(0);
    }
}
