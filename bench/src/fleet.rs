//! Simulated workers, which register, renew their leases and pull assignments, and run nothing.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use anyhow::Result;
use forkyard_catalog::{Addresses, NewSandbox, Offer, RENEW_EVERY};
use forkyard_model::*;
use forkyard_rpc::Leader;
use forkyard_rpc::control::{AddTemplate, Caller, Create, HoldSnapshot, Poll, Register, Renew};
use tokio::task::JoinSet;
use tokio::time::{Instant, MissedTickBehavior, interval_at, sleep};

use crate::controls::Controls;

pub const LIFETIME: Duration = Duration::from_secs(3600);
const SHAPE: Shape = Shape { vcpus: 1, memory_mib: 512, disk_mib: 4096 };
/// How many layers each worker reports as cached. It is the most that a real one may in a renewal.
const CACHED_LAYERS: u8 = 64;

/// The workers stop renewing their leases when the fleet is dropped.
pub struct Fleet {
    /// The encoded size of all the assignments that the workers have been sent.
    pub assignment_bytes: Arc<AtomicU64>,
    workers: Vec<(Leader, Caller)>,
    tasks: JoinSet<()>,
}

impl Fleet {
    /// Each worker has connections of its own, and room for `room` sandboxes of `base`.
    pub async fn join(controls: &Controls, count: usize, room: u64) -> Result<Self> {
        let mut fleet =
            Self { assignment_bytes: Arc::default(), workers: Vec::new(), tasks: JoinSet::new() };
        let cluster = controls.client("gateway")?.region(()).await?.cluster;
        let snapshot = SnapshotId(rand::random());
        let cached: Vec<_> = (0..CACHED_LAYERS).map(|part| LayerId { snapshot, part }).collect();
        for number in 0..count {
            let offer = offer(number, room)?;
            let leader = controls.client(offer.name.as_str())?;
            let caller =
                Caller { cluster, worker: offer.name.clone(), incarnation: offer.incarnation };
            leader.register(Register { offer, cluster }).await?;
            let renew = Renew {
                caller: caller.clone(),
                cached: Some(cached.clone()),
                refusing: None,
                memory: None,
            };
            fleet.tasks.spawn(renew_lease(leader.clone(), renew));
            fleet.workers.push((leader, caller));
        }
        let (leader, caller) = fleet.workers[0].clone();
        let layers = cached[..2].iter().map(|&id| LayerUse { id, stored_bytes: 1 << 26 }).collect();
        let name = TemplateName::base();
        leader.hold_snapshot(HoldSnapshot { caller: caller.clone(), snapshot }).await?;
        leader
            .add_template(AddTemplate {
                caller,
                name,
                snapshot,
                shape: SHAPE,
                layers,
                edition: None,
            })
            .await?;
        Ok(fleet)
    }

    pub fn pull_assignments(&mut self) {
        for (leader, caller) in self.workers.clone() {
            self.tasks.spawn(pull(leader, Poll::first(caller), self.assignment_bytes.clone()));
        }
    }
}

async fn renew_lease(leader: Leader, renew: Renew) {
    let mut ticks = interval_at(Instant::now() + RENEW_EVERY.mul_f64(rand::random()), RENEW_EVERY);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        ticks.tick().await;
        _ = leader.renew(renew.clone()).await;
    }
}

async fn pull(leader: Leader, mut poll: Poll, bytes: Arc<AtomicU64>) {
    loop {
        match leader.poll(poll.clone()).await {
            Ok(Some(reply)) => {
                let size = rmp_serde::to_vec_named(&reply).map_or(0, |encoded| encoded.len());
                bytes.fetch_add(size as u64, Ordering::Relaxed);
                poll.after = reply.update.assignment.revision;
                poll.tag = Some(reply.tag);
            }
            Ok(None) => {}
            Err(_) => sleep(RENEW_EVERY).await,
        }
    }
}

fn offer(number: usize, room: u64) -> Result<Offer> {
    Ok(Offer {
        name: format!("worker-{number}").parse()?,
        incarnation: Incarnation(rand::random()),
        addresses: Addresses { rpc: "127.0.0.1:1".into(), proxy: "127.0.0.1:2".into() },
        metrics: None,
        capacity: Resources { vcpus: room, memory_mib: room * u64::from(SHAPE.memory_mib) },
        compat: Compat {
            vmm: "simulated".into(),
            vmm_version: "1".into(),
            accelerator: Accelerator::Tcg,
            cpu_class: "none".into(),
            needs: None,
        },
        capabilities: None,
        level: forkyard_catalog::FORMAT_LEVEL,
    })
}

pub fn new_sandbox() -> NewSandbox {
    let entropy = rand::random();
    let id = SandboxId::from_entropy(entropy);
    let token = TokenDigest::of(&entropy);
    NewSandbox::new(id, Default::default(), token)
}

/// Commits one placement.
pub async fn place(leader: &Leader) -> Result<SandboxId> {
    let create = Create {
        new_sandbox: new_sandbox(),
        template: "base".parse()?,
        spec: Arc::default(),
        size: Size::default(),
        made_by: None,
        lifetime: LIFETIME,
        placement: Placement::Auto,
    };
    Ok(leader.create(create).await?.sandbox.id)
}
