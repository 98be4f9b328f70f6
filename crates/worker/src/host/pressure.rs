//! Refuses work before the host runs out of memory or disk.
//!
//! Placement reserves each guest's memory, but knows nothing of captures, of other programs or of
//! the disk, and an operator may offer more memory than there is.

use std::time::Duration;

use forkyard_model::WorkerName;
use tokio::sync::watch;

use crate::config::Config;
use crate::host::folder::SCRATCH;
use crate::pager::Pager;
use crate::resources::free_disk_bytes;
use crate::stats;

const MEASURE_EVERY: Duration = Duration::from_secs(1);

/// Why the worker takes no starts, forks or checkpoints for now.
pub type Refusal = watch::Receiver<Option<String>>;

/// What is needed to measure one run's memory.
pub struct Footprint {
    pub vmm_pid: u32,
    /// The size of the guest's memory.
    pub memory_bytes: u64,
}

pub struct Pressure {
    worker: WorkerName,
    memory_reserve_bytes: u64,
    disk_reserve_bytes: u64,
    /// Whether the operator has set how much memory guests may have.
    overcommits: bool,
    refusal: watch::Sender<Option<String>>,
}

/// One measurement of the host, in bytes.
#[derive(Clone, Copy)]
struct Reading {
    available: u64,
    /// The memory that guests have yet to write, and would then take from the host.
    undirtied: u64,
    /// The memory that captures have yet to copy.
    uncopied: u64,
    free_disk: u64,
}

impl Pressure {
    pub fn new(config: &Config) -> Self {
        Self {
            worker: config.name.clone(),
            memory_reserve_bytes: config.memory_reserve_bytes(),
            disk_reserve_bytes: config.disk_reserve_bytes(),
            overcommits: config.memory_mib.is_some(),
            refusal: Default::default(),
        }
    }

    pub fn refusal(&self) -> Refusal {
        self.refusal.subscribe()
    }

    /// Measures the host for ever. `footprints` lists the runs that are ready.
    pub async fn watch(&self, footprints: impl Fn() -> Vec<Footprint>, mut pager: Pager) {
        loop {
            if free_disk_bytes(SCRATCH) < self.disk_reserve_bytes {
                _ = pager.empty_cache(()).await;
            }
            let uncopied = pager.uncopied(()).await.map_or(0, tonic::Response::into_inner);
            let guests = footprints();
            let measure = move || Reading {
                undirtied: measure_vmms(guests),
                available: forkyard_sys::memory::available_bytes(),
                uncopied,
                free_disk: free_disk_bytes(SCRATCH),
            };
            if let Ok(reading) = tokio::task::spawn_blocking(measure).await {
                metrics::gauge!(stats::AVAILABLE_BYTES).set(reading.available as f64);
                metrics::gauge!(stats::FREE_DISK_BYTES).set(reading.free_disk as f64);
                self.publish(self.refusal_for(reading));
            }
            tokio::time::sleep(MEASURE_EVERY).await;
        }
    }

    fn refusal_for(&self, reading: Reading) -> Option<String> {
        let Self { worker, memory_reserve_bytes, disk_reserve_bytes, .. } = self;
        // With overcommit, guests are expected to write at most one reserve's worth before a
        // measurement shows it.
        let most = if self.overcommits { *memory_reserve_bytes } else { u64::MAX };
        let coming = reading.undirtied.min(most) + reading.uncopied;
        if reading.free_disk < *disk_reserve_bytes {
            let reserve = disk_reserve_bytes >> 20;
            Some(format!(
                "worker {worker} is short of disk: under its reserve of {reserve} MiB is free; free \
                 some space, or pause or kill sandboxes"
            ))
        } else if reading.available.saturating_sub(coming) < *memory_reserve_bytes {
            let reserve = memory_reserve_bytes >> 20;
            Some(format!(
                "worker {worker} is short of memory: under its reserve of {reserve} MiB is left \
                 beside what its guests may yet use; pause or kill sandboxes, or add a worker"
            ))
        } else {
            None
        }
    }

    fn publish(&self, refusal: Option<String>) {
        metrics::gauge!(stats::REFUSING).set(u8::from(refusal.is_some()));
        if *self.refusal.borrow() != refusal {
            match &refusal {
                Some(reason) => tracing::warn!(reason, "refusing work"),
                None => tracing::info!("taking work again"),
            }
            self.refusal.send_replace(refusal);
        }
    }
}

/// Records the VMMs' resident memory in the metrics, and returns how much more they would take if
/// their guests wrote all their memory.
fn measure_vmms(guests: Vec<Footprint>) -> u64 {
    let mut private = 0;
    let mut shared = 0;
    let mut undirtied = 0;
    for Footprint { vmm_pid, memory_bytes } in guests {
        let statm = std::fs::read_to_string(format!("/proc/{vmm_pid}/statm")).unwrap_or_default();
        let pages: Vec<u64> = statm.split(' ').map_while(|count| count.parse().ok()).collect();
        let [_, resident, mapped, ..] = pages[..] else { continue };
        let own = resident.saturating_sub(mapped) * forkyard_sys::PAGE_BYTES;
        private += own;
        shared += mapped * forkyard_sys::PAGE_BYTES;
        undirtied += memory_bytes.saturating_sub(own);
    }
    metrics::gauge!(stats::RESIDENT_BYTES, "kind" => "private").set(private as f64);
    metrics::gauge!(stats::RESIDENT_BYTES, "kind" => "shared").set(shared as f64);
    undirtied
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_guests_and_captures_may_yet_take_counts_against_the_reserve() {
        let refusal_for = |overcommits, available, undirtied, uncopied, free_disk| {
            Pressure {
                worker: "w".parse().unwrap(),
                memory_reserve_bytes: 10,
                disk_reserve_bytes: 20,
                overcommits,
                refusal: Default::default(),
            }
            .refusal_for(Reading { available, undirtied, uncopied, free_disk })
        };
        assert_eq!(refusal_for(false, 100, 80, 10, 20), None);
        assert!(refusal_for(false, 100, 81, 10, 20).unwrap().contains("memory"));
        assert!(refusal_for(false, 100, 80, 11, 20).unwrap().contains("memory"));
        assert!(refusal_for(false, 100, 0, 0, 19).unwrap().contains("disk"));
        assert_eq!(refusal_for(true, 20, 1000, 0, 20), None);
        assert!(refusal_for(true, 19, 1000, 0, 20).unwrap().contains("memory"));
    }
}
