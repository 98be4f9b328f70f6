//! A catalog with its leases and clocks, as a leader holds them.

use std::sync::Arc;
use std::time::Duration;

use forkyard_catalog::*;
use forkyard_model::*;

pub const SHAPE: Shape = Shape { vcpus: 1, memory_mib: 512, disk_mib: 1024 };
pub const BASE: SnapshotId = SnapshotId([0xba; 16]);
pub const LAYER: LayerId = LayerId { snapshot: BASE, part: 0 };
pub const FIRST: Incarnation = Incarnation([0; 16]);
pub const MINUTE: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct Region {
    pub catalog: Catalog,
    pub leases: Leases,
    pub age: Duration,
    pub revision: u64,
    ids: u128,
}

pub fn name(text: &str) -> WorkerName {
    text.parse().unwrap()
}

pub fn offer(worker: &str, vcpus: u64, memory_mib: u64, accelerator: Accelerator) -> Offer {
    Offer {
        name: name(worker),
        incarnation: FIRST,
        addresses: Addresses { rpc: "w:1".into(), proxy: "w:2".into() },
        capacity: Resources { vcpus, memory_mib },
        compat: Compat {
            vmm: "qemu".into(),
            vmm_version: "10.0".into(),
            accelerator,
            cpu_class: "qemu64".into(),
        },
    }
}

impl Region {
    /// Workers by name, vCPUs and memory. The first has built `base`.
    pub fn of(workers: &[(&str, u64, u64)]) -> Self {
        let mut region = Self::default();
        for &(worker, vcpus, memory_mib) in workers {
            region.commit(Command::Register(offer(worker, vcpus, memory_mib, Accelerator::Tcg)));
        }
        region.build(workers[0].0, BASE);
        region
    }

    /// Workers that each have room for `room` sandboxes.
    pub fn even(workers: &[&str], room: u64) -> Self {
        Self::of(&workers.iter().map(|worker| (*worker, room, room * 512)).collect::<Vec<_>>())
    }

    pub fn build(&mut self, worker: &str, snapshot: SnapshotId) {
        self.commit(Command::AddTemplate {
            name: TemplateName::base(),
            worker: name(worker),
            incarnation: FIRST,
            snapshot,
            shape: SHAPE,
            layers: vec![LayerUse { id: LAYER, stored_bytes: 1 << 20 }],
        });
    }

    pub fn apply(&mut self, command: Command) -> Applied {
        self.revision += 1;
        self.catalog.apply(Revision(self.revision), command)
    }

    pub fn commit(&mut self, command: Command) {
        self.apply(command).result.unwrap();
    }

    pub fn now(&self) -> UnixMillis {
        UnixMillis(0) + self.age
    }

    pub fn planner(&self) -> Planner<'_> {
        Planner {
            catalog: &self.catalog,
            leases: &self.leases,
            term_age: self.age,
            now: self.now(),
        }
    }

    pub fn renew(&mut self, worker: &str, cached: &[LayerId]) {
        self.leases.renew(name(worker), FIRST, cached.iter().copied(), self.age);
    }

    pub fn newborn(&mut self) -> Newborn {
        self.ids += 1;
        let id = format!("s{:06}", self.ids);
        Newborn { id: id.parse().unwrap(), token: TokenDigest::of(id.as_bytes()) }
    }

    pub fn snapshot_id(&mut self) -> SnapshotId {
        self.ids += 1;
        SnapshotId(self.ids.to_be_bytes())
    }

    pub fn create_with(&mut self, spec: Spec, placement: Placement) -> Result<Sandbox, Rejection> {
        let (newborn, base) = (self.newborn(), TemplateName::base());
        let plan = self.planner().create(newborn.clone(), &base, Arc::new(spec), MINUTE, placement);
        self.commit(plan?);
        self.catalog.sandbox(&newborn.id).cloned()
    }

    pub fn create(&mut self, placement: Placement) -> Result<Sandbox, Rejection> {
        self.create_with(Spec::default(), placement)
    }

    pub fn fork(
        &mut self,
        parent: &Sandbox,
        width: usize,
        placement: Placement,
    ) -> Result<Vec<Sandbox>, Rejection> {
        let children: Vec<_> = (0..width).map(|_| self.newborn()).collect();
        let snapshot = self.snapshot_id();
        self.commit(self.planner().fork(
            &parent.id,
            snapshot,
            children.clone(),
            MINUTE,
            placement,
        )?);
        children.iter().map(|child| self.catalog.sandbox(&child.id).cloned()).collect()
    }

    pub fn ending(&self, sandbox: &Sandbox) -> Option<EndReason> {
        match self.catalog.sandbox(&sandbox.id) {
            Err(Rejection::Ended { reason, .. }) => Some(reason),
            _ => None,
        }
    }
}
