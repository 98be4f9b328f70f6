//! The store's metrics. Every process that has a store counts its own traffic.

use metrics::{Counter, counter, describe_counter, describe_gauge};

use crate::{cache, hedge, layer, read, retry, write};

const ERRORS: &str = "forkyard_store_errors_total";

/// A missing object is not counted, since borrowers poll for manifests.
pub fn errors(kind: &'static str) -> Counter {
    counter!(ERRORS, "kind" => kind)
}

pub fn describe_metrics() {
    for (name, help) in [
        (read::READ_BYTES, "Bytes fetched from object storage."),
        (write::WRITTEN_BYTES, "Bytes uploaded to object storage."),
        (hedge::HEDGED_READS, "Reads that were late, and were asked for again."),
        (retry::RETRIES, "Requests that failed or stalled, and were sent again."),
    ] {
        describe_counter!(name, help);
        counter!(name).increment(0);
    }
    describe_counter!(ERRORS, "Requests that found the store unavailable, or an object damaged.");
    ["unavailable", "damaged"].into_iter().for_each(|kind| errors(kind).increment(0));
}

pub fn describe_cache() {
    for (name, help) in [
        (layer::CACHE_HIT_BYTES, "Bytes of layers found in the host cache."),
        (layer::CACHE_MISS_BYTES, "Bytes of layers that were not, and came from the store."),
    ] {
        describe_counter!(name, help);
        counter!(name).increment(0);
    }
    describe_gauge!(cache::CACHE_BYTES, "Disk space that the host cache uses.");
}
