//! Keeps all the memory that a worker takes within its budget.
//!
//! Two threads do it, and neither needs the worker, so the budget holds while a worker restarts.
//! - The *watcher* ([`watch`]) only measures, and brakes the guests that grow while there is no room.
//!   It never waits for anything, so it acts before the reserve is used up.
//! - The *reclaimer* ([`reclaim`]) makes room. It shrinks guests, and has [`sweep`] evict from the
//!   layers what no guest needs.
//!
//! Nothing here is needed for a guest's memory to be right. It only decides where pages are.

mod idleness;
mod reclaim;
mod shares;
mod sweep;
mod watch;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use forkyard_rpc::pager::{MemoryLimits, Usage, VmId, VmUsage};
use forkyard_sys::IoContext;
use forkyard_sys::memory::{self, Gauge, Resident};
use idleness::Idleness;
use parking_lot::Mutex;
use tokio::runtime::Handle;

use crate::error::Error;
use crate::layer;
use crate::snapshots::LocalSnapshots;
use crate::vm::Vm;

pub struct Budget {
    limits: MemoryLimits,
    snapshots: Arc<LocalSnapshots>,
    guests: Mutex<HashMap<VmId, Arc<Guest>>>,
    pager: Gauge,
    worker: Mutex<Option<Gauge>>,
    status: Mutex<Status>,
}

#[derive(Default)]
struct Status {
    spilled_bytes: u64,
    /// When memory was last taken from a guest that was not idle.
    squeezed_at: Option<Instant>,
    shortage: Option<&'static str>,
}

/// A VM, and what the budget knows of it. A spare has one too.
struct Guest {
    id: VmId,
    vm: Arc<Vm>,
    account: Mutex<Account>,
}

#[derive(Default)]
struct Account {
    resident: Resident,
    /// The guest's pages in layers, as of the last sweep.
    shared_bytes: u64,
    spilled_bytes: u64,
    idleness: Idleness,
    /// The least that the VMM has had in memory since the room ran out.
    least_bytes: Option<u64>,
    waiting_since: Option<Instant>,
    /// How many parts of its memory pressure has taken, which decides the next.
    parts_taken: u32,
}

impl Account {
    fn held_bytes(&self) -> u64 {
        self.resident.private_bytes + self.shared_bytes
    }
}

/// One measurement, in bytes.
#[derive(Clone, Copy)]
struct Reading {
    used: u64,
    /// How much more may be taken, by the budget and by the host's reserve. It may be negative.
    room: i64,
}

fn signed(bytes: u64) -> i64 {
    bytes.min(1 << 60) as i64
}

impl Budget {
    pub fn start(limits: MemoryLimits, snapshots: Arc<LocalSnapshots>) -> Result<Arc<Self>, Error> {
        let budget = Arc::new(Self {
            limits,
            snapshots,
            guests: Mutex::default(),
            pager: Gauge::of(std::process::id() as i32).context("measure the pager")?,
            worker: Mutex::default(),
            status: Mutex::default(),
        });
        let action = "start a thread for the memory budget";
        let reclaimer = reclaim::Reclaimer::new(budget.clone());
        let runtime = Handle::current();
        let thread = |name: &str| std::thread::Builder::new().name(name.into());
        let reclaimer =
            thread("reclaimer").spawn(move || reclaimer.run(&runtime)).context(action)?;
        let watched = budget.clone();
        thread("watcher").spawn(move || watched.watch(reclaimer.thread())).context(action)?;
        Ok(budget)
    }

    pub fn count_worker(&self, pid: Option<rustix::process::Pid>) {
        *self.worker.lock() = pid.and_then(|pid| Gauge::of(pid.as_raw_pid()).ok());
    }

    pub fn add(&self, id: VmId, vm: Arc<Vm>) {
        self.guests.lock().insert(id, Arc::new(Guest { id, vm, account: Mutex::default() }));
    }

    pub fn remove(&self, id: VmId) {
        self.guests.lock().remove(&id);
    }

    /// The VMs that have a guest.
    fn guests(&self) -> Vec<Arc<Guest>> {
        self.guests.lock().values().filter(|guest| guest.vm.is_bound()).cloned().collect()
    }

    /// Measures the host, and notes in each account what its VMM has.
    fn measure(&self) -> Reading {
        let worker = self.worker.lock().as_ref().map(Gauge::read).unwrap_or_default();
        let mut used =
            layer::resident_bytes() + self.pager.read().private_bytes + worker.private_bytes;
        let guests: Vec<_> = self.guests.lock().values().cloned().collect();
        for guest in guests {
            let resident = guest.vm.brake.resident();
            guest.account.lock().resident = resident;
            used += resident.private_bytes;
        }
        let in_budget = signed(self.limits.budget_bytes) - signed(used);
        let on_host = signed(memory::available_bytes()) - signed(self.limits.reserve_bytes);
        Reading { used, room: in_budget.min(on_host) }
    }

    /// With less room than this, the reclaimer makes more, so that guests seldom have to wait.
    fn margin(&self) -> i64 {
        signed((self.limits.reserve_bytes / 2).min(self.limits.budget_bytes / 8))
    }

    /// This call blocks.
    pub fn usage(&self) -> Usage {
        let used_bytes = self.measure().used;
        let vm_usage = |guest: &Arc<Guest>| {
            let account = guest.account.lock();
            VmUsage {
                vm: guest.id,
                private_bytes: account.resident.private_bytes,
                shared_bytes: account.shared_bytes,
                spilled_bytes: account.spilled_bytes,
                shrunk: account.idleness.is_shrunk(),
                waiting: account.waiting_since.is_some(),
            }
        };
        let vms = self.guests.lock().values().map(vm_usage).collect();
        let spill_room_bytes = self.snapshots.spill.room_bytes();
        let status = self.status.lock();
        Usage {
            budget_bytes: self.limits.budget_bytes,
            used_bytes,
            shared_bytes: layer::resident_bytes(),
            spilled_bytes: status.spilled_bytes,
            spill_room_bytes,
            under_pressure: status
                .squeezed_at
                .is_some_and(|it| it.elapsed() < reclaim::PRESSURE_LASTS),
            shortage: status.shortage.map(str::to_owned),
            vms,
        }
    }
}
