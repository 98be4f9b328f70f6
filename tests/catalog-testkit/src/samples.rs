//! Sample values from which a test builds a region.

use forkyard_catalog::*;
use forkyard_model::*;

pub const SHAPE: Shape = Shape { vcpus: 1, memory_mib: 512, disk_mib: 1024 };
pub const BASE: SnapshotId = SnapshotId([0xba; 16]);
pub const LAYER: LayerId = LayerId { snapshot: BASE, part: 0 };
pub const FIRST: Incarnation = Incarnation([0; 16]);

pub fn name(text: &str) -> WorkerName {
    text.parse().unwrap()
}

pub fn called(name: impl ToString) -> SnapshotName {
    name.to_string().parse().unwrap()
}

pub fn offer(worker: &str, vcpus: u64, memory_mib: u64, accelerator: Accelerator) -> Offer {
    Offer {
        name: name(worker),
        incarnation: FIRST,
        addresses: Addresses { rpc: "w:1".into(), proxy: "w:2".into() },
        metrics: None,
        capacity: Resources { vcpus, memory_mib },
        compat: Compat {
            vmm: "qemu".into(),
            vmm_version: "10.0".into(),
            accelerator,
            cpu_class: "qemu64".into(),
            needs: None,
        },
        capabilities: None,
        level: forkyard_catalog::FORMAT_LEVEL,
    }
}

/// The two commands with which a worker adds the template `base`, before and after its upload.
pub fn base_commands(worker: WorkerName) -> [Command; 2] {
    let hold = Command::HoldSnapshot { worker: worker.clone(), incarnation: FIRST, snapshot: BASE };
    let add = Command::AddTemplate {
        name: TemplateName::base(),
        worker,
        incarnation: FIRST,
        snapshot: BASE,
        shape: SHAPE,
        layers: vec![LayerUse { id: LAYER, stored_bytes: 1 }],
        edition: None,
    };
    [hold, add]
}
