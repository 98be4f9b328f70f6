//! Works out from one measurement how much more work a worker can take.

use std::collections::HashSet;
use std::sync::Arc;

use forkyard_catalog::{MemoryReport, Shortage, VMM_BYTES, WorkerMemory, expected_bytes};
use forkyard_model::{Resources, SandboxId, Shape, WorkerName};
use forkyard_rpc::pager::{Usage, VmId};

/// Spares leave one part in this many of the budget free, so they go before guests feel pressure.
const FREE_PART: u64 = 8;

pub struct Policy {
    pub worker: WorkerName,
    pub memory_reserve_bytes: u64,
    pub disk_reserve_bytes: u64,
    /// Whether the operator has set `memory_mib`.
    pub has_set_capacity: bool,
    /// Whether the pager can spill guests' private pages, as it cannot under Firecracker.
    pub shrinks_guests: bool,
}

/// One measurement of the host.
pub struct Reading {
    pub available_bytes: u64,
    pub free_disk_bytes: u64,
    /// This is `None` if the pager keeps no budget.
    pub usage: Option<Arc<Usage>>,
    pub guests: Vec<Guest>,
}

/// A run that the worker has been ordered to have.
pub struct Guest {
    pub sandbox: SandboxId,
    pub shape: Shape,
    /// The VM and the VMM are known once the run is ready.
    pub vm: Option<VmId>,
    pub vmm_pid: Option<u32>,
    /// Whether the run is too new to show what it will use.
    pub is_new: bool,
    pub has_checkpoints: bool,
    pub private_bytes: u64,
}

impl Guest {
    fn expected_bytes(&self) -> u64 {
        expected_bytes(Resources::default().plus(self.shape))
    }

    /// What a new run is expected to take beyond what it has so far.
    fn unshown_bytes(&self) -> u64 {
        if self.is_new { self.expected_bytes().saturating_sub(self.private_bytes) } else { 0 }
    }

    fn unwritten_bytes(&self) -> u64 {
        self.shape.memory_bytes().saturating_sub(self.private_bytes)
    }
}

pub struct Room {
    pub refusal: Option<String>,
    pub report: Option<MemoryReport>,
    /// The memory that starts may take before the worker delays them. It is never less than the
    /// report's room, so the worker starts all the children of a fork that the leader has placed.
    pub start_bytes: u64,
    pub max_spares: usize,
}

impl Room {
    pub const UNLIMITED: Self =
        Self { refusal: None, report: None, start_bytes: u64::MAX, max_spares: usize::MAX };
}

impl Policy {
    pub fn room(&self, reading: &Reading) -> Room {
        let room = reading.usage.as_ref().map_or(Room::UNLIMITED, |it| self.by_use(reading, it));
        match self.refusal(reading) {
            None => room,
            refusal => Room { refusal, max_spares: 0, ..room },
        }
    }

    pub fn short_of_memory(&self, cause: &str) -> String {
        let detail = format!("{cause}; pause or kill sandboxes, or add a worker");
        Shortage::Memory.reason(&self.worker, &detail)
    }

    fn refusal(&self, reading: &Reading) -> Option<String> {
        if reading.free_disk_bytes < self.disk_reserve_bytes {
            let reserve = self.disk_reserve_bytes >> 20;
            let detail = format!(
                "under its reserve of {reserve} MiB is free; free some space, or pause or kill \
                 sandboxes"
            );
            return Some(Shortage::Disk.reason(&self.worker, &detail));
        }
        let coming = match reading.usage.as_deref() {
            Some(Usage { shortage: Some(cause), .. }) => return Some(self.short_of_memory(cause)),
            Some(_) => 0,
            // A pager with no budget frees nothing, so one more reserve is left for its captures.
            // An operator who has set the capacity expects that reserve to cover the guests too.
            None if self.has_set_capacity => self.memory_reserve_bytes,
            None => {
                let unwritten: u64 = reading.guests.iter().map(Guest::unwritten_bytes).sum();
                unwritten.saturating_add(self.memory_reserve_bytes)
            }
        };
        let is_short = reading.available_bytes.saturating_sub(coming) < self.memory_reserve_bytes;
        let reserve = self.memory_reserve_bytes >> 20;
        is_short.then(|| {
            self.short_of_memory(&format!("under its reserve of {reserve} MiB would be left"))
        })
    }

    fn by_use(&self, reading: &Reading, usage: &Usage) -> Room {
        let Usage { budget_bytes, used_bytes, shared_bytes, spilled_bytes, .. } = *usage;
        let guests = || reading.guests.iter();
        // A spare's memory counts as free, since a start takes the spare over or pressure ends it.
        let running: HashSet<_> = guests().filter_map(|guest| guest.vm).collect();
        let spares = usage.vms.iter().filter(|it| !running.contains(&it.vm));
        let in_spares: u64 = spares.map(|it| it.private_bytes).sum();
        let on_host = reading.available_bytes.saturating_sub(self.memory_reserve_bytes);
        let free = budget_bytes.saturating_sub(used_bytes).min(on_host) + in_spares;

        let in_guests = guests().filter(|_| self.shrinks_guests);
        let in_guests: u64 = in_guests.map(|it| it.private_bytes.saturating_sub(VMM_BYTES)).sum();
        let spillable = (shared_bytes + in_guests).min(usage.spill_room_bytes);

        let unshown: u64 = guests().map(Guest::unshown_bytes).sum();
        let ready = guests().filter(|guest| guest.vm.is_some());
        let unshown_by_ready: u64 = ready.map(Guest::unshown_bytes).sum();
        // Whatever guests go on to write needs room in memory, unless it could be spilled.
        let growth: u64 = guests().map(|it| it.expected_bytes().min(it.unwritten_bytes())).sum();
        let spill_left = if self.shrinks_guests { usage.spill_room_bytes - spillable } else { 0 };
        let coming = unshown.max(growth.saturating_sub(spill_left));

        // Guests need some of what could be spilled in order to run, so half of it is counted on.
        let room_bytes = (free + spillable / 2).saturating_sub(coming);
        let for_spares = free.saturating_sub(budget_bytes / FREE_PART);
        let is_pressed = usage.under_pressure || usage.shortage.is_some();
        let unless_pressed = |bytes| if is_pressed { 0 } else { bytes };
        let report = MemoryReport {
            totals: WorkerMemory { budget_bytes, used_bytes, shared_bytes, spilled_bytes },
            room_bytes: unless_pressed(room_bytes),
            free_bytes: unless_pressed(free.saturating_sub(coming)),
            counted: guests().map(|it| it.shape).fold(Resources::default(), Resources::plus),
            to_move: Vec::new(),
            has_shortage: usage.shortage.is_some(),
        };
        Room {
            refusal: None,
            report: Some(report),
            start_bytes: (free + spillable).saturating_sub(unshown_by_ready),
            max_spares: (unless_pressed(for_spares) / VMM_BYTES) as usize,
        }
    }
}

#[cfg(test)]
pub mod tests {
    use forkyard_rpc::pager::VmUsage;

    use super::*;

    pub const MIB: u64 = 1 << 20;

    pub fn policy() -> Policy {
        Policy {
            worker: "w".parse().unwrap(),
            memory_reserve_bytes: 100 * MIB,
            disk_reserve_bytes: 100 * MIB,
            has_set_capacity: false,
            shrinks_guests: true,
        }
    }

    /// A budget of 2,048 MiB, of which layers take 200, and guests of 1 GiB take `private_mib`.
    /// Each such guest is expected to take 96 MiB.
    pub fn reading(private_mib: &[u64], change: impl FnOnce(&mut Usage)) -> Reading {
        let vms = (0..).zip(private_mib).map(|(id, mib)| VmUsage {
            vm: VmId(id),
            private_bytes: mib * MIB,
            shared_bytes: 0,
            spilled_bytes: 0,
            shrunk: false,
            waiting: false,
        });
        let mut usage = Usage {
            budget_bytes: 2048 * MIB,
            used_bytes: (200 + private_mib.iter().sum::<u64>()) * MIB,
            shared_bytes: 200 * MIB,
            spill_room_bytes: 10_000 * MIB,
            vms: vms.collect(),
            ..Usage::default()
        };
        let guest = |vm: &VmUsage| Guest {
            sandbox: format!("s{}", vm.vm).parse().unwrap(),
            shape: Shape { vcpus: 1, memory_mib: 1024, disk_mib: 1024 },
            vm: Some(vm.vm),
            vmm_pid: None,
            is_new: false,
            has_checkpoints: false,
            private_bytes: vm.private_bytes,
        };
        let guests = usage.vms.iter().map(guest).collect();
        change(&mut usage);
        let plenty = 10_000 * MIB;
        let usage = Some(usage.into());
        Reading { available_bytes: plenty, free_disk_bytes: plenty, usage, guests }
    }

    /// The room that the leader is told of, and the room for starts, in MiB.
    fn rooms(policy: &Policy, reading: &Reading) -> (u64, u64) {
        let room = policy.room(reading);
        (room.report.unwrap().room_bytes / MIB, room.start_bytes / MIB)
    }

    #[test]
    fn room_is_what_is_free_and_half_of_what_can_be_spilled() {
        let busy = reading(&[432, 432], |_| {});
        assert_eq!(rooms(&policy(), &busy), (984 + 500, 984 + 1000));

        let firecracker = Policy { shrinks_guests: false, ..policy() };
        assert_eq!(rooms(&firecracker, &busy), (984 + 100 - 2 * 96, 984 + 200));

        let disk_is_full = reading(&[432, 432], |usage| usage.spill_room_bytes = 0);
        assert_eq!(rooms(&policy(), &disk_is_full), (984 - 2 * 96, 984));

        let host_is_shared = Reading { available_bytes: 400 * MIB, ..busy };
        assert_eq!(rooms(&policy(), &host_is_shared), (300 + 500, 300 + 1000));
    }

    #[test]
    fn a_new_run_counts_as_what_it_is_expected_to_take() {
        let mut new = reading(&[32], |_| {});
        assert_eq!(rooms(&policy(), &new), (1916, 2016));
        new.guests[0].is_new = true;
        assert_eq!(rooms(&policy(), &new), (1916 - 64, 2016 - 64));

        let mut waiting = reading(&[0], |_| {});
        waiting.guests[0].is_new = true;
        waiting.guests[0].vm = None;
        assert_eq!(rooms(&policy(), &waiting), (1948 - 96, 2048), "it must not wait for itself");
    }

    #[test]
    fn spares_are_room_and_go_before_the_budget_is_reached() {
        let mut with_spare = reading(&[1000, 32], |_| {});
        with_spare.guests.pop();
        let without = reading(&[1000], |_| {});
        assert_eq!(rooms(&policy(), &with_spare), rooms(&policy(), &without));
        assert_eq!(policy().room(&with_spare).max_spares, (848 - 256) / 32);
        assert_eq!(policy().room(&reading(&[1000, 600], |_| {})).max_spares, 0);
    }

    #[test]
    fn pressure_leaves_no_room_and_a_shortage_refuses_work() {
        let pressed = policy().room(&reading(&[432], |usage| usage.under_pressure = true));
        let report = pressed.report.unwrap();
        assert_eq!((report.room_bytes, report.free_bytes, pressed.max_spares), (0, 0, 0));
        assert_eq!(pressed.refusal, None, "checkpoints go on");
        assert!(!report.has_shortage);

        let short = reading(&[432], |usage| usage.shortage = Some("the disk is full".into()));
        assert!(policy().room(&short).report.unwrap().has_shortage);
        let refusal = policy().room(&short).refusal.unwrap();
        assert!(refusal.contains("short of memory: the disk is full"), "{refusal}");

        let no_disk = Reading { free_disk_bytes: 99 * MIB, ..reading(&[], |_| {}) };
        assert!(policy().room(&no_disk).refusal.unwrap().contains("short of disk"));
    }

    #[test]
    fn without_a_budget_all_that_guests_may_yet_write_counts() {
        let refuses = |has_set_capacity, available_mib| {
            let available_bytes = available_mib * MIB;
            let reading = Reading { available_bytes, usage: None, ..reading(&[24], |_| {}) };
            Policy { has_set_capacity, ..policy() }.room(&reading).refusal.is_some()
        };
        assert_eq!([refuses(false, 1199), refuses(false, 1200)], [true, false]);
        assert_eq!([refuses(true, 199), refuses(true, 200)], [true, false]);
    }
}
