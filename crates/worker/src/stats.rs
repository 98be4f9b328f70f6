//! The worker's own metrics. The metrics of memory, disk and the store come from its pager.

use std::cmp::Reverse;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use forkyard_catalog::{Assignment, Offer};
use forkyard_model::{Resources, SandboxId};
use forkyard_rpc::worker::{RunMemory, Timings};
use metrics::{counter, describe_counter, describe_gauge, describe_histogram, gauge, histogram};

use crate::measurement::Measurement;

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
const SANDBOX_BYTES: &str = "forkyard_sandbox_memory_bytes";
const SPILL_ROOM_BYTES: &str = "forkyard_worker_spill_room_bytes";
const PRESSURE: &str = "forkyard_worker_memory_pressure";
const SHRUNK: &str = "forkyard_runs_shrunk";
const WAITING: &str = "forkyard_runs_waiting";

/// Only this many sandboxes have series of their own, which bounds the size of a scrape.
const LARGEST_SANDBOXES: usize = 10;
/// The metrics need no key, and a whole id opens a sandbox's public previews.
const ID_CHARS: usize = 8;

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
        "Times that a guest with failover was suspended because the worker had no lease."
    );
    describe_gauge!(REFUSING, "1 while the worker is short of memory or disk, and takes no work.");
    describe_gauge!(PAGER_STALLED, "1 while the pager does not answer.");
    describe_gauge!(VCPUS, "The vCPUs that sandboxes may reserve here, and that they have.");
    describe_gauge!(
        MEMORY_BYTES,
        "The memory that may be and is reserved here; the budget; and what is used, shared and spilled."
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

/// Sets the gauges of one measurement. The recorder must be a new one, since none forgets a series.
pub fn record_memory(Measurement { usage, runs, .. }: &Measurement) {
    describe_gauge!(SANDBOX_BYTES, "The used, shared and spilled memory of the largest sandboxes.");
    describe_gauge!(SPILL_ROOM_BYTES, "How much more of the disk the spill files may take.");
    describe_gauge!(PRESSURE, "1 while the pager takes memory from busy guests, or lacks memory.");
    describe_gauge!(SHRUNK, "Runs that have been idle since they were shrunk.");
    describe_gauge!(WAITING, "Runs whose guests wait for memory.");
    for (state, bytes) in [
        ("budget", usage.budget_bytes),
        ("used", usage.used_bytes),
        ("shared", usage.shared_bytes),
        ("spilled", usage.spilled_bytes),
    ] {
        gauge!(MEMORY_BYTES, "state" => state).set(bytes as f64);
    }
    gauge!(SPILL_ROOM_BYTES).set(usage.spill_room_bytes as f64);
    gauge!(PRESSURE).set(u8::from(usage.under_pressure || usage.shortage.is_some()));
    gauge!(SHRUNK).set(runs.values().filter(|run| run.shrunk).count() as f64);
    gauge!(WAITING).set(runs.values().filter(|run| run.waiting.is_some()).count() as f64);
    for (sandbox, run) in largest(runs.iter().map(|((id, _), run)| (id, run)).collect()) {
        for (state, bytes) in [
            ("used", run.private_bytes + run.shared_bytes),
            ("shared", run.shared_bytes),
            ("spilled", run.spilled_bytes),
        ] {
            gauge!(SANDBOX_BYTES, "sandbox" => sandbox.clone(), "state" => state).set(bytes as f64);
        }
    }
}

/// Returns the runs that get series, each with its label.
fn largest<'a>(mut runs: Vec<(&SandboxId, &'a RunMemory)>) -> Vec<(String, &'a RunMemory)> {
    runs.sort_by_key(|&(id, run)| {
        (Reverse(run.private_bytes + run.shared_bytes + run.spilled_bytes), id)
    });
    let labelled =
        runs.into_iter().map(|(id, run)| (format!("{:.ID_CHARS$}", id.to_string()), run));
    labelled.take(LARGEST_SANDBOXES).collect()
}

fn resources(state: &'static str, Resources { vcpus, memory_mib }: Resources) {
    gauge!(VCPUS, "state" => state).set(vcpus as f64);
    gauge!(MEMORY_BYTES, "state" => state).set(memory_mib as f64 * f64::from(1 << 20));
}

fn since_the_epoch() -> Duration {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default()
}

#[test]
fn only_the_largest_sandboxes_get_series_and_no_label_is_a_whole_id() {
    let run = |size: u8| {
        let memory = RunMemory { spilled_bytes: size.into(), ..RunMemory::default() };
        (SandboxId::from_entropy([size; 10]), memory)
    };
    let runs: Vec<_> = (0..=0x19).map(run).collect();
    let chosen = largest(runs.iter().map(|(id, memory)| (id, memory)).collect());
    let labels: Vec<_> = chosen.into_iter().map(|(label, _)| label).collect();
    let expected: Vec<_> = (10..20).rev().map(|byte| byte.to_string().repeat(4)).collect();
    assert_eq!(labels, expected);
}
