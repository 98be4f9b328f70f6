//! Measures the worker's memory and disk each second, and tells the rest of the worker how much
//! more work it can take.
//!
//! The pager keeps the budget; this module only decides what is admitted. One task measures, and
//! replaces the whole [`Room`] each time. Nothing is written down, so a new worker measures afresh.

mod relief;
mod room;

use std::sync::Arc;
use std::time::{Duration, Instant};

use forkyard_catalog::{Assignment, MemoryReport, RunOrder, Shortage, expected_bytes};
use forkyard_model::{Resources, Shape};
use forkyard_rpc::pager::Usage;
use forkyard_sys::memory::{self, Gauge, Resident};
use tokio::sync::watch;
use tokio::time::timeout_at;

use self::relief::Relief;
use self::room::{Guest, Policy, Reading, Room};
use crate::config::Config;
use crate::error::Error;
use crate::host::folder::SCRATCH;
use crate::pager::Pager;
use crate::reconcile::{RunTable, Runs};
use crate::resources::free_disk_bytes;
use crate::stats;

const MEASURE_EVERY: Duration = Duration::from_secs(1);

/// For this long after it was ordered, a run may not yet show what it will use.
const NEW_FOR: Duration = Duration::from_secs(30);

/// How long a start waits for memory. This is long enough for idle guests to be shrunk.
const ROOM_WAIT: Duration = Duration::from_secs(60);

/// How long a start waits for a refusal to end. One that outlasts a few measurements tends to stay.
const REFUSAL_WAIT: Duration = Duration::from_secs(10);

/// The pager's last measurement. It is `None` until there is one, and for a pager that keeps no
/// budget.
pub type MemoryUsage = watch::Receiver<Option<Arc<Usage>>>;

pub struct Pressure {
    policy: Policy,
    usage: watch::Sender<Option<Arc<Usage>>>,
    room: watch::Sender<Room>,
}

/// Whether the pager keeps a budget, as that of the first release does not.
pub async fn keeps_a_budget(pager: &Pager) -> bool {
    ask_usage(pager).await.is_some()
}

async fn ask_usage(pager: &Pager) -> Option<Usage> {
    let usage = pager.clone().usage(()).await.ok()?.into_inner();
    (usage.budget_bytes > 0).then_some(usage)
}

impl Pressure {
    pub fn new(config: &Config) -> Arc<Self> {
        let policy = Policy {
            worker: config.name.clone(),
            memory_reserve_bytes: config.memory_reserve_bytes(),
            disk_reserve_bytes: config.disk_reserve_bytes(),
            has_set_capacity: config.memory_mib.is_some(),
            shrinks_guests: config.firecracker.is_none(),
        };
        let room = watch::Sender::new(Room::UNLIMITED);
        Arc::new(Self { policy, usage: watch::Sender::default(), room })
    }

    pub fn usage(&self) -> MemoryUsage {
        self.usage.subscribe()
    }

    /// Why the worker takes no starts or checkpoints for now.
    pub fn refusal(&self) -> Option<String> {
        self.room.borrow().refusal.clone()
    }

    /// What the leader is told with each renewal.
    pub fn report(&self) -> Option<MemoryReport> {
        self.room.borrow().report.clone()
    }

    pub fn max_spares(&self) -> usize {
        self.room.borrow().max_spares
    }

    /// Waits until [`Self::max_spares`] is no longer `known`.
    pub async fn max_spares_changed(&self, known: usize) {
        _ = self.room.subscribe().wait_for(|room| room.max_spares != known).await;
    }

    /// Says why a run of this shape could never start here, if it could not.
    pub fn check_size(&self, shape: Shape) -> Result<(), String> {
        match self.usage().borrow().as_ref() {
            Some(usage) if shape.memory_bytes() > usage.budget_bytes => {
                let budget = usage.budget_bytes >> 20;
                let detail = format!("{budget} MiB, and the sandbox has {} MiB", shape.memory_mib);
                Err(Shortage::Budget.reason(&self.policy.worker, &detail))
            }
            _ => Ok(()),
        }
    }

    /// Counts a run that was ordered at `since` against the room until the next measurement. The
    /// leader has found room for it, but by an older measurement, so the run may have to wait.
    pub async fn wait_for_room(&self, shape: Shape, since: Instant) -> Result<(), Error> {
        let expected = expected_bytes(Resources::default().plus(shape));
        let take = |room: &mut Room| {
            let left = room.start_bytes.checked_sub(expected).filter(|_| room.refusal.is_none());
            left.map(|left| room.start_bytes = left).is_some()
        };
        let mut measurements = self.room.subscribe();
        while !self.room.send_if_modified(take) {
            let no_room = || self.policy.short_of_memory("its sandboxes leave no room for another");
            let (wait, reason) =
                self.refusal().map_or_else(|| (ROOM_WAIT, no_room()), |it| (REFUSAL_WAIT, it));
            if timeout_at((since + wait).into(), measurements.changed()).await.is_err() {
                return Err(Error::Refusing(reason));
            }
        }
        Ok(())
    }

    /// Measures the host for ever.
    pub async fn watch(
        &self,
        assignments: watch::Receiver<Arc<Assignment>>,
        runs: Runs,
        mut pager: Pager,
    ) {
        let mut relief = Relief::default();
        loop {
            if free_disk_bytes(SCRATCH) < self.policy.disk_reserve_bytes {
                _ = pager.empty_cache(()).await;
            }
            let usage = ask_usage(&pager).await.map(Arc::new);
            self.usage.send_replace(usage.clone());
            let assignment = assignments.borrow().clone();
            let guests = guests_of(&assignment, &runs.borrow());
            if let Ok(reading) = tokio::task::spawn_blocking(|| measure(guests, usage)).await {
                let mut room = self.policy.room(&reading);
                if let Some(report) = &mut room.report {
                    report.to_move = relief.sandboxes_to_move(&reading, Instant::now());
                }
                self.publish(room);
            }
            tokio::time::sleep(MEASURE_EVERY).await;
        }
    }

    fn publish(&self, room: Room) {
        metrics::gauge!(stats::REFUSING).set(u8::from(room.refusal.is_some()));
        match (self.refusal(), &room.refusal) {
            (None, Some(reason)) => tracing::warn!(reason, "refusing work"),
            (Some(_), None) => tracing::info!("taking work again"),
            _ => {}
        }
        self.room.send_replace(room);
    }
}

fn guests_of(assignment: &Assignment, table: &RunTable) -> Vec<Guest> {
    let guest = |order: &RunOrder| {
        let run = table.get(&order.sandbox, order.epoch);
        let machine = run.as_ref().and_then(|run| run.machine());
        Guest {
            sandbox: order.sandbox.clone(),
            shape: order.shape,
            vm: machine.map(|machine| machine.vm),
            vmm_pid: machine.map(|machine| machine.vmm.pid),
            is_new: machine.and(run).is_none_or(|run| run.spawned_at.elapsed() < NEW_FOR),
            has_checkpoints: !order.checkpoints.is_empty(),
            private_bytes: 0,
        }
    };
    assignment.runs.iter().map(guest).collect()
}

/// Reads the host and the guests' VMMs, and records what it finds in the metrics.
fn measure(mut guests: Vec<Guest>, usage: Option<Arc<Usage>>) -> Reading {
    let mut all = Resident::default();
    for guest in &mut guests {
        let gauge = guest.vmm_pid.and_then(|pid| Gauge::of(pid as i32).ok());
        let resident = gauge.map(|gauge| gauge.read()).unwrap_or_default();
        guest.private_bytes = resident.private_bytes;
        all.private_bytes += resident.private_bytes;
        all.mapped_bytes += resident.mapped_bytes;
    }
    let available_bytes = memory::available_bytes();
    let free_disk_bytes = free_disk_bytes(SCRATCH);
    metrics::gauge!(stats::RESIDENT_BYTES, "kind" => "private").set(all.private_bytes as f64);
    metrics::gauge!(stats::RESIDENT_BYTES, "kind" => "shared").set(all.mapped_bytes as f64);
    metrics::gauge!(stats::AVAILABLE_BYTES).set(available_bytes as f64);
    metrics::gauge!(stats::FREE_DISK_BYTES).set(free_disk_bytes as f64);
    Reading { available_bytes, free_disk_bytes, usage, guests }
}

#[cfg(test)]
mod tests {
    use super::room::tests::{policy, reading};
    use super::*;

    #[tokio::test]
    async fn a_start_that_finds_no_room_waits_for_a_measurement_that_has_some() {
        let full = reading(&[1848], |usage| usage.spill_room_bytes = 0);
        let room = watch::Sender::new(policy().room(&full));
        let pressure = Pressure { policy: policy(), usage: watch::Sender::default(), room };
        let mut start = Box::pin(pressure.wait_for_room(full.guests[0].shape, Instant::now()));
        assert!(futures::poll!(&mut start).is_pending());
        pressure.publish(policy().room(&reading(&[1848], |_| {})));
        start.await.unwrap();
    }

    #[tokio::test]
    async fn a_start_that_meets_a_refusal_waits_a_little_for_it_to_end() {
        let short = reading(&[24], |usage| usage.shortage = Some("the disk is full".into()));
        let shape = short.guests[0].shape;
        let room = watch::Sender::new(policy().room(&short));
        let pressure = Pressure { policy: policy(), usage: watch::Sender::default(), room };
        let late = pressure.wait_for_room(shape, Instant::now() - REFUSAL_WAIT).await;
        assert!(late.unwrap_err().to_string().contains("short of memory: the disk is full"));

        let mut start = Box::pin(pressure.wait_for_room(shape, Instant::now()));
        assert!(futures::poll!(&mut start).is_pending());
        pressure.publish(policy().room(&reading(&[24], |_| {})));
        start.await.unwrap();
    }
}
