//! The pager's metrics. Its worker serves them with its own.

use std::sync::LazyLock;
use std::time::Duration;

use metrics::{
    Counter, Histogram, counter, describe_counter, describe_gauge, describe_histogram, histogram,
};

const FAULTS: &str = "forkyard_page_faults_total";
const FAULT_SECONDS: &str = "forkyard_page_fault_duration_seconds";
const CAPTURED_BYTES: &str = "forkyard_captured_bytes_total";
const THROTTLED_REQUESTS: &str = "forkyard_disk_throttled_requests_total";
const SPILLED_BYTES: &str = "forkyard_spilled_bytes_total";
const DROPPED_BYTES: &str = "forkyard_dropped_bytes_total";
const FREED_BYTES: &str = "forkyard_freed_bytes_total";
pub const SHRINKS: &str = "forkyard_shrinks_total";
pub const MEMORY_WAITS: &str = "forkyard_memory_waits_total";
pub const BORROWED_BYTES: &str = "forkyard_borrowed_bytes_total";
const STORE_FAULT_SECONDS: &str = "forkyard_store_fault_duration_seconds";
pub const LAYER_MEMORY_BYTES: &str = "forkyard_layer_memory_bytes";

/// One fault in this many is timed. Faults that need no fetch come by the hundred thousand a
/// second, and a sample is kept until the recorder's next upkeep. The number is a prime, so that no
/// stride of a guest's keeps step with it.
pub const TIME_ONE_FAULT_IN: usize = 17;

pub static HOST_FAULTS: LazyLock<Faults> = LazyLock::new(|| Faults::of("host"));
pub static STORE_FAULTS: LazyLock<Faults> = LazyLock::new(|| Faults::of("store"));
pub static PROTECTED_FAULTS: LazyLock<Faults> = LazyLock::new(|| Faults::of("write-protect"));
pub static SPILL_FAULTS: LazyLock<Faults> = LazyLock::new(|| Faults::of("spill"));
pub static SPILLED: LazyLock<Counter> = LazyLock::new(|| counter!(SPILLED_BYTES));
pub static DROPPED: LazyLock<Counter> = LazyLock::new(|| counter!(DROPPED_BYTES));
pub static FREED_MEMORY: LazyLock<Counter> =
    LazyLock::new(|| counter!(FREED_BYTES, "kind" => "memory"));
pub static FREED_DISK: LazyLock<Counter> =
    LazyLock::new(|| counter!(FREED_BYTES, "kind" => "disk"));
pub static THROTTLED: LazyLock<Counter> = LazyLock::new(|| counter!(THROTTLED_REQUESTS));

/// The metrics of one kind of fault, kept as handles so that a fault looks nothing up.
pub struct Faults {
    pub count: Counter,
    pub seconds: Histogram,
}

impl Faults {
    fn of(source: &'static str) -> Self {
        let count = counter!(FAULTS, "source" => source);
        Self { count, seconds: histogram!(FAULT_SECONDS, "source" => source) }
    }
}

fn lent_fault_seconds() -> Histogram {
    histogram!(FAULT_SECONDS, "source" => "lender")
}

/// Records the time of a fault that had to wait for a fetch.
pub fn fetched(from_a_lender: bool, took: Duration) {
    histogram!(STORE_FAULT_SECONDS).record(took);
    match from_a_lender {
        true => lent_fault_seconds().record(took),
        false => STORE_FAULTS.seconds.record(took),
    }
}

/// Counts the pages of a capture, and returns their size in bytes.
pub fn captured(kind: &'static str, pages: usize) -> u64 {
    let bytes = (pages * forkyard_snapshot_format::PAGE_BYTES) as u64;
    counter!(CAPTURED_BYTES, "kind" => kind).increment(bytes);
    bytes
}

pub fn describe() {
    describe_counter!(
        FAULTS,
        "Guest page faults, by what answered them: a layer on the host, a spill file, a fetch from \
         the store, its cache or a lender, or lifting write protection."
    );
    describe_counter!(CAPTURED_BYTES, "Bytes that captures found changed, by memory or disk.");
    describe_counter!(BORROWED_BYTES, "Bytes of pages fetched from the worker that captured them.");
    counter!(BORROWED_BYTES).increment(0);
    describe_counter!(THROTTLED_REQUESTS, "Reads and writes that waited for their disk's limit.");
    THROTTLED.increment(0);
    describe_histogram!(STORE_FAULT_SECONDS, "How long a fault waited for a fetch.");
    describe_histogram!(
        FAULT_SECONDS,
        "From reading a fault to waking the guest. Those that need no fetch are sampled."
    );
    _ = (histogram!(STORE_FAULT_SECONDS), lent_fault_seconds());
    describe_gauge!(LAYER_MEMORY_BYTES, "Memory that holds the layers which runs share.");
    describe_counter!(SPILLED_BYTES, "Memory freed by leaving its pages to spill files.");
    describe_counter!(DROPPED_BYTES, "Memory freed by leaving its pages to the store.");
    describe_counter!(
        FREED_BYTES,
        "Bytes that guests reported free or discarded, by memory or disk."
    );
    describe_counter!(SHRINKS, "Times that memory was taken from a guest, by the cause.");
    describe_counter!(MEMORY_WAITS, "Times that a guest had to wait for the host to have memory.");
    counter!(MEMORY_WAITS).increment(0);
    for counter in [&SPILLED, &DROPPED, &FREED_MEMORY, &FREED_DISK] {
        counter.increment(0);
    }
    for cause in ["idle", "pressure"] {
        counter!(SHRINKS, "cause" => cause).increment(0);
    }
    for faults in [&HOST_FAULTS, &SPILL_FAULTS, &STORE_FAULTS, &PROTECTED_FAULTS] {
        faults.count.increment(0);
    }
    for kind in ["memory", "disk"] {
        counter!(CAPTURED_BYTES, "kind" => kind).increment(0);
    }
}
