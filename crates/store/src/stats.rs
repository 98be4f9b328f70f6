//! The store's metrics. Every process that has a store counts its own traffic.

use metrics::{Counter, counter, describe_counter, describe_gauge};

pub const CACHE_BYTES: &str = "forkyard_cache_bytes";
pub const HEDGED_READS: &str = "forkyard_store_hedged_reads_total";
pub const CACHE_HIT_BYTES: &str = "forkyard_cache_hit_bytes_total";
pub const CACHE_MISS_BYTES: &str = "forkyard_cache_miss_bytes_total";
pub const READ_BYTES: &str = "forkyard_store_read_bytes_total";
pub const RETRIES: &str = "forkyard_store_retries_total";
pub const WRITTEN_BYTES: &str = "forkyard_store_written_bytes_total";
const ERRORS: &str = "forkyard_store_errors_total";

/// A missing object is not counted, since borrowers poll for manifests.
pub fn errors(kind: &'static str) -> Counter {
    counter!(ERRORS, "kind" => kind)
}

pub fn describe_metrics() {
    for (name, help) in [
        (READ_BYTES, "Bytes fetched from object storage."),
        (WRITTEN_BYTES, "Bytes uploaded to object storage."),
        (HEDGED_READS, "Reads that were late, and were asked for again."),
        (RETRIES, "Requests that failed or stalled, and were sent again."),
    ] {
        describe_counter!(name, help);
        counter!(name).increment(0);
    }
    describe_counter!(ERRORS, "Requests that found the store unavailable, or an object damaged.");
    ["unavailable", "damaged"].into_iter().for_each(|kind| errors(kind).increment(0));
}

pub fn describe_cache() {
    for (name, help) in [
        (CACHE_HIT_BYTES, "Bytes of layers found in the host cache."),
        (CACHE_MISS_BYTES, "Bytes of layers that were not, and came from the store."),
    ] {
        describe_counter!(name, help);
        counter!(name).increment(0);
    }
    describe_gauge!(CACHE_BYTES, "Disk space that the host cache uses.");
}
