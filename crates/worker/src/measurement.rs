//! Matches the pager's measurement of memory with the worker's runs, for gateways, for the metrics
//! and for the runs' stories. None of this touches a guest.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use forkyard_model::{Epoch, SandboxId};
use forkyard_rpc::pager::{Usage, VmUsage};
use forkyard_rpc::worker::RunMemory;
use tokio::sync::watch;

use crate::host::pressure::MemoryUsage;
use crate::reconcile::Runs;

/// A measurement that is older than this is not shown, since its pager has stopped answering.
const STALE_AFTER: Duration = Duration::from_secs(10);

pub struct Measurement {
    pub usage: Arc<Usage>,
    pub runs: HashMap<(SandboxId, Epoch), RunMemory>,
    at: Instant,
}

#[derive(Clone, Default)]
pub struct Measurements(watch::Sender<Option<Arc<Measurement>>>);

impl Measurements {
    /// Returns `None` while the worker's memory is unknown.
    pub fn latest(&self) -> Option<Arc<Measurement>> {
        self.0.borrow().clone().filter(|it| it.at.elapsed() < STALE_AFTER)
    }

    /// Matches each of the pager's measurements as it arrives.
    pub async fn follow(self, mut usage: MemoryUsage, runs: Runs) {
        while usage.changed().await.is_ok() {
            let measured = usage.borrow_and_update().clone();
            self.0.send_replace(measured.map(|usage| match_runs(usage, &runs).into()));
        }
    }
}

fn match_runs(usage: Arc<Usage>, runs: &Runs) -> Measurement {
    let vms: HashMap<_, _> = usage.vms.iter().map(|vm| (vm.vm, *vm)).collect();
    let mut measured = HashMap::new();
    for (sandbox, run) in runs.borrow().iter() {
        let Some(vm) = run.machine().and_then(|machine| vms.get(&machine.vm)) else { continue };
        let memory = memory_of(*vm, usage.shortage.as_deref());
        run.story.memory_wait(memory.waiting.as_deref());
        measured.insert((sandbox.clone(), run.epoch), memory);
    }
    Measurement { usage, runs: measured, at: Instant::now() }
}

fn memory_of(vm: VmUsage, shortage: Option<&str>) -> RunMemory {
    let VmUsage { private_bytes, shared_bytes, spilled_bytes, shrunk, .. } = vm;
    let cause = shortage.unwrap_or("it is still freeing some");
    let waiting = vm.waiting.then(|| format!("its worker is short of memory: {cause}"));
    RunMemory { private_bytes, shared_bytes, spilled_bytes, shrunk, waiting }
}
