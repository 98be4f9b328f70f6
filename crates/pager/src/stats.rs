//! The pager's metrics. Its worker serves them with its own.

use std::sync::LazyLock;

use metrics::{Counter, counter, describe_counter, describe_gauge, describe_histogram};

const FAULTS: &str = "forkyard_page_faults_total";
const CAPTURED_BYTES: &str = "forkyard_captured_bytes_total";
const THROTTLED_REQUESTS: &str = "forkyard_disk_throttled_requests_total";
pub const BORROWED_BYTES: &str = "forkyard_borrowed_bytes_total";
pub const STORE_FAULT_SECONDS: &str = "forkyard_store_fault_duration_seconds";
pub const LAYER_MEMORY_BYTES: &str = "forkyard_layer_memory_bytes";

pub static HOST_FAULTS: LazyLock<Counter> = LazyLock::new(|| faults("host"));
pub static STORE_FAULTS: LazyLock<Counter> = LazyLock::new(|| faults("store"));
pub static PROTECTED_FAULTS: LazyLock<Counter> = LazyLock::new(|| faults("write-protect"));
pub static THROTTLED: LazyLock<Counter> = LazyLock::new(|| counter!(THROTTLED_REQUESTS));

fn faults(source: &'static str) -> Counter {
    counter!(FAULTS, "source" => source)
}

/// Counts the pages of a capture, and returns their size in bytes.
pub fn captured(kind: &'static str, pages: usize) -> u64 {
    let bytes = (pages * forkyard_image::PAGE_BYTES) as u64;
    counter!(CAPTURED_BYTES, "kind" => kind).increment(bytes);
    bytes
}

pub fn describe() {
    describe_counter!(
        FAULTS,
        "Guest page faults, by what answered them: a layer on the host, a fetch from the store, its \
         cache or a lender, or lifting write protection."
    );
    describe_counter!(CAPTURED_BYTES, "Bytes that captures found changed, by memory or disk.");
    describe_counter!(BORROWED_BYTES, "Bytes of pages fetched from the worker that captured them.");
    counter!(BORROWED_BYTES).increment(0);
    describe_counter!(THROTTLED_REQUESTS, "Reads and writes that waited for their disk's limit.");
    THROTTLED.increment(0);
    describe_histogram!(STORE_FAULT_SECONDS, "How long a fault waited for a fetch.");
    describe_gauge!(LAYER_MEMORY_BYTES, "Memory that holds the layers which runs share.");
    for faults in [&HOST_FAULTS, &STORE_FAULTS, &PROTECTED_FAULTS] {
        faults.increment(0);
    }
    for kind in ["memory", "disk"] {
        counter!(CAPTURED_BYTES, "kind" => kind).increment(0);
    }
}
