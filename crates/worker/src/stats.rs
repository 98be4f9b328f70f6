//! The worker's own metrics. The metrics of memory, disk and the store come from its pager.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use forkyard_catalog::{Assignment, Offer};
use forkyard_model::Resources;
use forkyard_rpc::worker::Timings;
use metrics::{counter, describe_counter, describe_gauge, describe_histogram, gauge, histogram};

pub const RUNS: &str = "forkyard_runs";
pub const FAILURES: &str = "forkyard_run_failures_total";
pub const PAUSE_SECONDS: &str = "forkyard_capture_pause_seconds";
pub const ADOPTED: &str = "forkyard_runs_adopted_total";
pub const SUSPENSIONS: &str = "forkyard_fence_freezes_total";
pub const REFUSING: &str = "forkyard_worker_refusing";
pub const PAGER_STALLED: &str = "forkyard_pager_stalled";
const START_SECONDS: &str = "forkyard_start_phase_duration_seconds";
const INFO: &str = "forkyard_worker_info";
const VCPUS: &str = "forkyard_worker_vcpus";
const MEMORY_BYTES: &str = "forkyard_worker_memory_bytes";
const RENEWED_AT: &str = "forkyard_lease_renewed_timestamp_seconds";
const RENEWAL_SECONDS: &str = "forkyard_lease_renewal_duration_seconds";
const RENEWAL_FAILURES: &str = "forkyard_lease_renewal_failures_total";
pub const RESIDENT_BYTES: &str = "forkyard_vmm_resident_bytes";
pub const AVAILABLE_BYTES: &str = "forkyard_host_memory_available_bytes";
pub const FREE_DISK_BYTES: &str = "forkyard_host_disk_free_bytes";

const PHASES: [&str; 3] = ["wait", "restore", "handshake"];

pub fn describe() {
    describe_gauge!(RUNS, "Runs on this worker, starting ones included.");
    describe_counter!(FAILURES, "Runs that ended because something failed.");
    describe_histogram!(PAUSE_SECONDS, "How long a capture kept its guest stopped.");
    describe_histogram!(START_SECONDS, "Where a start's time went: wait, restore or handshake.");
    describe_gauge!(INFO, "Always 1; the labels say what runs this worker's guests.");
    describe_counter!(ADOPTED, "Runs that this worker took over alive from the last.");
    describe_counter!(
        SUSPENSIONS,
        "Times that a guest with failover was frozen for want of a lease."
    );
    describe_gauge!(REFUSING, "1 while the worker is short of memory or disk, and takes no work.");
    describe_gauge!(PAGER_STALLED, "1 while the pager does not answer.");
    describe_gauge!(VCPUS, "The vCPUs that sandboxes may reserve here, and that they have.");
    describe_gauge!(
        MEMORY_BYTES,
        "The memory that sandboxes may reserve here, and that they have."
    );
    describe_gauge!(RENEWED_AT, "When a leader last granted this worker its lease.");
    describe_histogram!(RENEWAL_SECONDS, "How long a leader took to answer a renewal.");
    describe_counter!(RENEWAL_FAILURES, "Renewals that no leader answered.");
    describe_gauge!(RESIDENT_BYTES, "Memory that runs' VMMs have to themselves, or map and share.");
    describe_gauge!(AVAILABLE_BYTES, "Memory that the host's kernel calls available.");
    describe_gauge!(FREE_DISK_BYTES, "Free space on the disk that holds the worker's folder.");
}

pub fn joined(offer: &Offer) {
    gauge!(RUNS).set(0);
    gauge!(RENEWED_AT).set(since_the_epoch());
    resources("capacity", offer.capacity);
    resources("reserved", Resources::default());
    _ = [PAUSE_SECONDS, RENEWAL_SECONDS].map(|name| histogram!(name));
    _ = PHASES.map(|phase| histogram!(START_SECONDS, "phase" => phase));
    [FAILURES, ADOPTED, SUSPENSIONS, RENEWAL_FAILURES]
        .into_iter()
        .for_each(|name| counter!(name).increment(0));
    let compat = offer.compat.clone();
    let accelerator = compat.accelerator.to_string();
    gauge!(INFO, "vmm" => compat.vmm, "vmm_version" => compat.vmm_version, "accelerator" => accelerator)
        .set(1);
}

pub fn record_start(Timings { wait, restore, handshake }: Timings) {
    for (phase, took) in PHASES.into_iter().zip([wait, restore, handshake]) {
        histogram!(START_SECONDS, "phase" => phase).record(took);
    }
}

pub fn renewed(took: Duration, granted: bool) {
    histogram!(RENEWAL_SECONDS).record(took);
    if granted {
        gauge!(RENEWED_AT).set(since_the_epoch());
    }
}

pub fn not_renewed() {
    counter!(RENEWAL_FAILURES).increment(1);
}

pub fn assigned(assignment: &Assignment) {
    let shapes = assignment.runs.iter().map(|run| run.shape);
    resources("reserved", shapes.fold(Resources::default(), Resources::plus));
}

fn resources(state: &'static str, Resources { vcpus, memory_mib }: Resources) {
    gauge!(VCPUS, "state" => state).set(vcpus as f64);
    gauge!(MEMORY_BYTES, "state" => state).set(memory_mib as f64 * f64::from(1 << 20));
}

fn since_the_epoch() -> Duration {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default()
}
