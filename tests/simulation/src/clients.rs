//! What users, operators and gateways ask of control.

use std::sync::Arc;
use std::time::Duration;

use forkyard_catalog::*;
use forkyard_catalog_testkit::samples::called;
use forkyard_gateway_core::Visibility;
use forkyard_model::*;
use rand::RngExt;
use rand::rngs::SmallRng;
use rand::seq::{IndexedRandom, IteratorRandom};

const LIFETIME: Duration = Duration::from_secs(100);

/// A request carries its ids, so that control recognises a repeat of it.
#[derive(Debug, Clone)]
pub enum Request {
    /// A create with an idempotency key is visible to any client from the start.
    Create(NewSandbox, SnapshotName, Policy, Visibility),
    Fork(SandboxId, SnapshotId, Vec<NewSandbox>, Placement),
    Resume(SandboxId, u64),
    Rollback(SandboxId, u64, Option<SnapshotName>),
    Get(SandboxId),
    Replace(SandboxId, Epoch, Placement),
    Remove(WorkerName),
    Plain(Box<Command>),
}

fn new_sandbox(rng: &mut SmallRng) -> NewSandbox {
    let entropy = rng.random();
    let (id, token) = (SandboxId::from_entropy(entropy), TokenDigest::of(&entropy));
    NewSandbox::new(id, Default::default(), token)
}

fn autosave(rng: &mut SmallRng) -> Setting {
    let every = rng.random_bool(0.6).then(|| Duration::from_secs(rng.random_range(3..12)));
    Setting::Autosave { every, failover: every.is_some() && rng.random_bool(0.7) }
}

impl Request {
    pub fn random(rng: &mut SmallRng, catalog: &Catalog, now: UnixMillis) -> Option<Self> {
        let snapshot = SnapshotId(rng.random());
        let request = rng.random();
        let contents = Contents::Everything;
        let id = catalog.sandboxes().choose(rng).map(|sandbox| sandbox.id.clone());
        let paused = catalog.sandboxes().filter(|it| it.is_paused()).choose(rng);
        let kept = catalog.snapshots().filter(|it| it.kept.is_some()).choose(rng);
        let kept = kept.map(|snapshot| called(snapshot.id));
        let worker = catalog.workers().choose(rng)?;
        let command = match rng.random_range(0..22) {
            0..3 => {
                let on_timeout = *[OnTimeout::Kill, OnTimeout::Pause(contents)].choose(rng)?;
                let policy = Policy { on_timeout, checkpoints: 2, ..Policy::default() };
                let template = kept.filter(|_| rng.random_bool(0.3)).unwrap_or(called("base"));
                let has_key = rng.random_bool(0.3);
                let visibility =
                    if has_key { Visibility::AnyClient } else { Visibility::OwnerOnly };
                return Some(Self::Create(
                    new_sandbox(rng),
                    template,
                    policy.with(&[autosave(rng)]),
                    visibility,
                ));
            }
            3..6 => {
                let children = (0..rng.random_range(1..3)).map(|_| new_sandbox(rng)).collect();
                let placement = *[Placement::Auto, Placement::OtherHost].choose(rng)?;
                return Some(Self::Fork(id?, snapshot, children, placement));
            }
            6..8 => return Some(Self::Resume(paused?.id.clone(), request)),
            8..10 => return Some(Self::Rollback(id?, request, kept.filter(|_| rng.random()))),
            10 if worker.silent => return Some(Self::Remove(worker.offer.name.clone())),
            10 => {
                let draining = worker.draining.is_none() && rng.random_bool(0.5);
                Command::Drain { worker: worker.offer.name.clone(), draining, now }
            }
            11..13 => Command::Pause { id: id?, snapshot, contents, now },
            13..15 => {
                let expires_at = UnixMillis::NEVER;
                Command::Keep { id: id?, snapshot, contents, name: None, now, expires_at }
            }
            15 => Command::DeleteSnapshot { team: TeamName::default(), name: kept? },
            16 => {
                let checkpoint =
                    Checkpoint { snapshot, at: now, label: String::new(), sealed_label: None };
                Command::TakeCheckpoint { id: id?, checkpoint }
            }
            17 => Command::SetPolicy { id: id?, settings: vec![autosave(rng)] },
            _ => Command::End { id: id?, epoch: None, reason: EndReason::Killed { request }, now },
        };
        Some(Self::Plain(command.into()))
    }

    /// Who could be using the runs that this request orders, if it orders any.
    pub fn visibility(&self) -> Option<Visibility> {
        match self {
            Self::Create(.., visibility) => Some(*visibility),
            Self::Fork(..) => Some(Visibility::OwnerOnly),
            Self::Resume(..) | Self::Rollback(..) => Some(Visibility::AnyClient),
            Self::Get(_) | Self::Replace(..) | Self::Remove(_) | Self::Plain(_) => None,
        }
    }

    pub fn placement(&self) -> Placement {
        if let Self::Fork(.., placement) = self { *placement } else { Placement::Auto }
    }

    /// The sandboxes that control's reply locates.
    pub fn sandboxes(&self) -> Vec<SandboxId> {
        match self {
            Self::Create(new, ..) => vec![new.id.clone()],
            Self::Fork(_, _, children, _) => children.iter().map(|it| it.id.clone()).collect(),
            Self::Resume(id, _)
            | Self::Rollback(id, ..)
            | Self::Get(id)
            | Self::Replace(id, ..) => vec![id.clone()],
            Self::Remove(_) | Self::Plain(_) => Vec::new(),
        }
    }

    /// Returns the command to propose, or `None` if the request needs no change.
    pub fn plan(self, planner: Planner) -> Result<Option<Command>, Rejection> {
        match self {
            Self::Create(new_sandbox, template, policy, _) => {
                let spec = Arc::new(Spec { policy, ..Spec::default() });
                planner.create(
                    &new_sandbox,
                    &template,
                    &spec,
                    Size::default(),
                    None,
                    LIFETIME,
                    Placement::Auto,
                )
            }
            Self::Fork(id, snapshot, children, placement) => {
                planner.fork(&Source::Sandbox(id), snapshot, &children, LIFETIME, placement)
            }
            Self::Resume(id, request) => planner.resume(
                &id,
                request,
                Contents::Everything,
                Size::default(),
                LIFETIME,
                Placement::Auto,
            ),
            Self::Rollback(id, request, to) => {
                planner.rollback(&id, request, to.as_ref(), LIFETIME)
            }
            Self::Get(_) => Ok(None),
            Self::Replace(id, epoch, placement) => planner.replace(&id, epoch, placement),
            Self::Remove(worker) => planner.remove_worker(&worker),
            Self::Plain(command) => Ok(Some(*command)),
        }
    }
}
