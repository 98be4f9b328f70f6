//! Random histories, with plans that arrive late or twice, against the catalog's invariants.
//!
//! The seed is fixed. `PROPTEST_RNG_SEED` chooses another, and `PROPTEST_CASES` how many to run.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use forkyard_catalog::Rejection::{OrderClosed, StaleEpoch, UnknownSnapshot};
use forkyard_catalog::*;
use forkyard_model::*;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;

use crate::invariants;
use crate::region::*;

const WORKERS: [&str; 3] = ["a", "b", "c"];

#[derive(Debug, Clone, Copy)]
enum Act {
    Found,
    Register,
    Verdict,
    AddTemplate,
    Create,
    Fork,
    Replace,
    Pause,
    Resume,
    Keep,
    Delete,
    Checkpoint,
    Rollback,
    Publish,
    Abandon,
    SetDeadline,
    SetPolicy,
    End,
    EndFamily,
    Expire,
    Adopt,
    WriteOff,
    RemoveWorker,
    Drain,
    Move,
    HoldSnapshot,
    Release,
    RaiseLevel,
    Backup,
    /// Applies any command that was planned earlier, applied or not.
    Recall,
}

#[derive(Debug, Clone)]
struct Step {
    act: Act,
    /// Chooses the worker, sandbox or earlier command.
    target: Index,
    /// Chooses the snapshot, name or policy.
    detail: Index,
    amount: u8,
    flag: bool,
    placement: Placement,
    /// The command is not applied now, so it is stale when it is recalled.
    held: bool,
}

fn step() -> impl Strategy<Value = Step> {
    use Act::*;
    use Placement::*;
    let act = prop_oneof![
        9 => select(vec![Create, Fork, Pause, Resume, Keep, Checkpoint, Rollback, Recall]),
        4 => Just(Publish),
        2 => Just(Move),
        1 => select(vec![RaiseLevel, Release, Release]),
        2 => select(vec![Adopt, WriteOff, RemoveWorker, Drain, HoldSnapshot, Release, Backup]),
        4 => select(vec![Replace, End, SetDeadline, SetPolicy, Delete, Abandon, Expire]),
        1 => select(vec![Found, Register, Verdict, AddTemplate, EndFamily]),
    ];
    let placement = select(vec![Auto, SameHost, OtherHost, Spread]);
    let choices = (any::<Index>(), any::<Index>(), 1..5_u8, any::<bool>());
    (act, choices, placement, prop::bool::weighted(0.2)).prop_map(
        |(act, (target, detail, amount, flag), placement, held)| Step {
            act,
            target,
            detail,
            amount,
            flag,
            placement,
            held,
        },
    )
}

fn pick<T>(items: impl IntoIterator<Item = T>, index: Index) -> Option<T> {
    let mut items: Vec<_> = items.into_iter().collect();
    (!items.is_empty()).then(|| items.swap_remove(index.index(items.len())))
}

fn plan(region: &mut Region, step: &Step, earlier: &[Command]) -> Option<Command> {
    let Step { act, target, detail, amount, flag, placement, .. } = *step;
    let fresh = region.snapshot_id();
    let env = sealed(&[("N", "1")][..flag.into()]);
    let new_sandboxs: Vec<_> =
        (0..amount).map(|_| NewSandbox { env: env.clone(), ..region.new_sandbox() }).collect();
    let catalog = &region.catalog;
    let planner = region.planner();
    let now = region.now();
    let worker = name(target.get::<&str>(&WORKERS));
    let request = now.0;
    let incarnation_of = |name| catalog.worker(name).map_or(FIRST, |it| it.offer.incarnation);
    let judged = catalog.worker(&worker).map(|worker| worker.judged);
    let incarnation = incarnation_of(&worker);
    let sandbox = pick(catalog.sandboxes(), target);
    let paused = pick(catalog.sandboxes().filter(|sandbox| sandbox.is_paused()), target);
    let id = sandbox.map(|sandbox| sandbox.id.clone());
    let snapshot = pick(catalog.snapshots(), detail)?;
    let pending = pick(catalog.snapshots().filter(|s| s.pending.is_some()), detail);
    let upload = |snapshot: &&Snapshot| snapshot.pending.as_ref().is_some_and(|p| p.publish);
    let upload = pick(catalog.snapshots().filter(upload), detail);
    let named = called(detail.get(&["base", "base", "other", "x", "y", &snapshot.id.to_string()]));
    let contents = if amount == 3 { Contents::DiskOnly } else { Contents::Everything };
    let lifetime = Duration::from_secs(u64::from(amount) * 20);
    let policy = Policy {
        on_timeout: if flag { OnTimeout::Pause(contents) } else { OnTimeout::Kill },
        retention: (amount < 3).then_some(lifetime),
        checkpoints: detail.index(4) as u32,
        autosave: (amount > 2).then_some(Duration::from_secs(1)),
        failover: amount > 3,
        ..Policy::default()
    };
    let layer = |snapshot| LayerUse { id: LayerId { snapshot, part: 0 }, stored_bytes: u64::MAX };
    let held = pick(catalog.held(), detail).unwrap_or(fresh);
    let layers = [held, held, if amount == 1 { snapshot.id } else { held }].map(layer).to_vec();
    let long_reason = "é".repeat(usize::from(amount) * 800);
    Some(match act {
        Act::Found => Command::Found { cluster: ClusterId(fresh.0) },
        Act::Register => {
            let kind = if flag && amount == 1 { Accelerator::Kvm } else { Accelerator::Tcg };
            let offer = offer(worker.as_str(), u64::from(amount) * 2, 2560, kind);
            let offer = Offer { incarnation: Incarnation(fresh.0), ..offer };
            region.registration(offer, if flag { region.revision } else { 0 })
        }
        Act::Adopt => {
            let addresses = Addresses { rpc: format!("w:{amount}"), proxy: "w:2".into() };
            region.registration(Offer { addresses, ..(*catalog.worker(&worker)?.offer).clone() }, 0)
        }
        Act::WriteOff => Command::WriteOff { worker, judged: judged?, now },
        Act::RemoveWorker => Command::RemoveWorker { worker, judged: judged?, now },
        Act::Drain => Command::Drain { worker, draining: flag, now },
        Act::Move => {
            planner.next_move(&pick(planner.sandboxes_to_move(), target)?, fresh).ok()??
        }
        Act::HoldSnapshot => Command::HoldSnapshot { worker, incarnation, snapshot: fresh },
        Act::Release => {
            let applied = Revision(region.revision);
            let only_layers: Vec<_> = catalog.held().filter(|_| flag).map(layer).collect();
            catalog.release(&worker, incarnation, applied, &[].into(), &only_layers).ok()??
        }
        Act::RaiseLevel => Command::RaiseLevel { level: 2 },
        Act::Backup if flag => Command::Backup { id: BackupId([amount; 16]), now },
        Act::Backup => Command::DeleteBackup { id: BackupId([amount; 16]) },
        Act::Verdict => Command::Verdict { worker, incarnation, silent: flag, now },
        Act::AddTemplate => {
            let name = if flag { "other" } else { "base" }.parse().unwrap();
            let shape = Shape { vcpus: 2, memory_mib: u32::from(amount) * 256, ..SHAPE };
            Command::AddTemplate {
                name,
                worker,
                incarnation,
                snapshot: fresh,
                shape,
                layers,
                edition: None,
            }
        }
        Act::Create => {
            let spec = Arc::new(Spec { policy, ..Spec::default() });
            let size = Size::default();
            let made_by = flag.then_some(request);
            planner
                .create(&new_sandboxs[0], &named, &spec, size, made_by, lifetime, placement)
                .ok()??
        }
        Act::Fork => {
            let source =
                if flag && amount == 1 { Source::Named(named) } else { Source::Sandbox(id?) };
            planner.fork(&source, fresh, &new_sandboxs, lifetime, placement).ok()??
        }
        Act::Replace => planner.replace(&id?, sandbox?.epoch, placement).ok()??,
        Act::Pause => Command::Pause { id: id?, snapshot: fresh, contents, now },
        Act::Resume => planner
            .resume(
                &paused.or(sandbox)?.id,
                request,
                contents,
                Size::default(),
                lifetime,
                placement,
            )
            .ok()??,
        Act::Keep => {
            let name = pick(["x", "y", ""], detail)?.parse().ok();
            let expires_at = now + lifetime;
            Command::Keep { id: id?, snapshot: fresh, contents, name, now, expires_at }
        }
        Act::Delete => Command::DeleteSnapshot { team: TeamName::default(), name: named },
        Act::Checkpoint => {
            let checkpoint =
                Checkpoint { snapshot: fresh, at: now, label: long_reason, sealed_label: None };
            Command::TakeCheckpoint { id: id?, checkpoint }
        }
        Act::Rollback => {
            let to = if flag { Some(&named) } else { None };
            let able =
                catalog.sandboxes().filter(|sandbox| flag || !sandbox.checkpoints.is_empty());
            planner.rollback(&pick(able, target)?.id, request, to, lifetime).ok()??
        }
        Act::Publish => {
            let Snapshot { id, origin, .. } = upload.unwrap_or(snapshot);
            Command::Publish { snapshot: *id, incarnation: incarnation_of(origin), layers, now }
        }
        Act::Abandon => {
            let Snapshot { id, origin, .. } = pending.unwrap_or(snapshot);
            let incarnation = incarnation_of(origin);
            Command::Abandon { snapshot: *id, incarnation, reason: long_reason, now }
        }
        Act::SetDeadline => {
            Command::SetDeadline { id: id?, deadline: now + lifetime, only_later: flag }
        }
        Act::SetPolicy => {
            let Policy { on_timeout, retention, checkpoints, autosave, failover, .. } = policy;
            let settings = vec![
                Setting::OnTimeout(on_timeout),
                Setting::Retention(retention),
                Setting::Checkpoints(checkpoints),
                Setting::Autosave { every: autosave, failover },
            ];
            Command::SetPolicy { id: id?, settings }
        }
        Act::End => {
            let (epoch, reason) = match amount {
                1 => (None, EndReason::Killed { request }),
                2 => (Some(sandbox?.epoch), EndReason::Failed(long_reason)),
                _ => (flag.then_some(sandbox?.epoch), EndReason::NotStarted(long_reason)),
            };
            Command::End { id: id?, epoch, reason, now }
        }
        Act::EndFamily => Command::EndFamily { root: sandbox?.parent.clone().or(id)?, request },
        Act::Expire => Command::Expire { now, seed: fresh },
        Act::Recall => pick(earlier, target)?.clone(),
    })
}

fn config() -> ProptestConfig {
    let mut config = ProptestConfig { failure_persistence: None, ..ProptestConfig::default() };
    if config.rng_seed == RngSeed::Random {
        config.rng_seed = RngSeed::Fixed(1);
    }
    config
}

proptest! {
    #![proptest_config(config())]

    #[test]
    fn every_history_keeps_the_invariants(steps in prop::collection::vec(step(), 1..150)) {
        let mut region = Region::even(&WORKERS, 4);
        let mut stored: BTreeMap<_, _> = region.catalog.rows().map(|row| (row.key(), row)).collect();
        let mut earlier = Vec::new();
        for step in steps {
            region.age += Duration::from_secs(1);
            for Worker { offer, .. } in region.catalog.workers() {
                region.leases.renew(offer.name.clone(), offer.incarnation, None, region.age);
            }
            let Some(command) = plan(&mut region, &step, &earlier) else { continue };
            earlier.push(command.clone());
            if step.held {
                continue;
            }
            let before = region.catalog.clone();
            let applied = region.apply(command.clone());
            if applied.result.is_err() {
                let planned = matches!(step.act, Act::Create | Act::Fork | Act::Replace
                    | Act::Resume | Act::Rollback | Act::Move | Act::Release);
                prop_assert!(!planned, "a fresh plan was rejected: {:?}", applied.result);
                prop_assert_eq!((&applied.changes, &region.catalog), (&vec![], &before));
            }
            invariants::check(&region.catalog);
            invariants::check_step(&before, &command, &region.catalog);

            for change in applied.changes {
                match change {
                    Change::Put(row) => stored.insert(row.key(), row),
                    Change::Delete(key) => stored.remove(&key),
                };
            }
            let after = region.catalog.clone();
            prop_assert_eq!(&after.rows().collect::<Catalog>(), &after);
            prop_assert_eq!(&stored.values().rev().cloned().collect::<Catalog>(), &after);

            let repeat = region.apply(command);
            prop_assert_eq!((repeat.changes, &region.catalog), (vec![], &after));
            // A snapshot that was abandoned or deleted may be forgotten at once, and a run that has
            // failed is no longer its sandbox's if that went back to a save.
            if !matches!(repeat.result, Err(OrderClosed(_) | UnknownSnapshot(_) | StaleEpoch(_))) {
                prop_assert_eq!(repeat.result, applied.result);
            }
        }
    }
}
