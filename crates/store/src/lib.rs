//! Layers and manifests in object storage, and the host's cache of what has been read.

mod bucket;
mod cache;
mod error;
mod hedge;
mod layer;
mod location;
mod objects;

pub use cache::Cache;
pub use error::Error;
pub use layer::{Batch, StoredLayer};
pub use location::{InvalidLocation, Location};
pub use objects::Store;

pub fn describe_metrics() {
    use metrics::{describe_counter, describe_gauge};
    describe_counter!(objects::READ_BYTES, "Bytes fetched from object storage.");
    describe_counter!(objects::WRITTEN_BYTES, "Bytes uploaded to object storage.");
    describe_counter!(layer::CACHE_HIT_BYTES, "Bytes of layers found in the host cache.");
    describe_gauge!(cache::CACHE_BYTES, "Disk space that the host cache uses.");
    describe_counter!(hedge::HEDGED_READS, "Reads that were late, and were asked for again.");
    for name in
        [objects::READ_BYTES, objects::WRITTEN_BYTES, layer::CACHE_HIT_BYTES, hedge::HEDGED_READS]
    {
        metrics::counter!(name).increment(0);
    }
}
