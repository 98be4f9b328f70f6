//! The worker's own metrics. Those of memory, disk and the store are its pager's.

use forkyard_catalog::Offer;
use forkyard_rpc::worker::Timings;
use metrics::{counter, describe_counter, describe_gauge, describe_histogram, gauge, histogram};

pub const RUNS: &str = "forkyard_runs";
pub const FAILURES: &str = "forkyard_run_failures_total";
pub const PAUSE_SECONDS: &str = "forkyard_capture_pause_seconds";
pub const ADOPTED: &str = "forkyard_runs_adopted_total";
pub const FROZEN: &str = "forkyard_fence_freezes_total";
pub const REFUSING: &str = "forkyard_worker_refusing";
pub const PAGER_STALLED: &str = "forkyard_pager_stalled";
const START_SECONDS: &str = "forkyard_start_phase_duration_seconds";
const INFO: &str = "forkyard_worker_info";

pub fn describe(offer: &Offer) {
    describe_gauge!(RUNS, "Runs on this worker, starting ones included.");
    describe_counter!(FAILURES, "Runs that ended because something failed.");
    describe_histogram!(PAUSE_SECONDS, "How long a capture kept its guest stopped.");
    describe_histogram!(START_SECONDS, "Where a start's time went: wait, restore or handshake.");
    describe_gauge!(INFO, "Always 1; the labels say what runs this worker's guests.");
    describe_counter!(ADOPTED, "Runs that this worker took over alive from the last.");
    describe_counter!(FROZEN, "Times that a guest with failover was frozen for want of a lease.");
    describe_gauge!(REFUSING, "1 while the worker is short of memory or disk, and takes no work.");
    describe_gauge!(PAGER_STALLED, "1 while the pager does not answer.");
    gauge!(RUNS).set(0);
    [FAILURES, ADOPTED, FROZEN].into_iter().for_each(|name| counter!(name).increment(0));
    let compat = offer.compat.clone();
    let accelerator = compat.accelerator.to_string();
    gauge!(INFO, "vmm" => compat.vmm, "vmm_version" => compat.vmm_version, "accelerator" => accelerator)
        .set(1);
}

pub fn record_start(Timings { wait, restore, handshake }: Timings) {
    for (phase, took) in [("wait", wait), ("restore", restore), ("handshake", handshake)] {
        histogram!(START_SECONDS, "phase" => phase).record(took);
    }
}
