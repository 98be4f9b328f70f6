//! Random histories, with plans that arrive late or twice, against the catalog's invariants.
//!
//! The seed is fixed. `PROPTEST_RNG_SEED` chooses another, and `PROPTEST_CASES` how many to run.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use forkyard_catalog::*;
use forkyard_model::*;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;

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
    Publish,
    Abandon,
    SetDeadline,
    End,
    Expire,
    /// Any command that was planned earlier, applied or not.
    Recall,
}

#[derive(Debug, Clone)]
struct Step {
    act: Act,
    /// Chooses the worker, sandbox or earlier command.
    target: Index,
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
        4 => select(vec![Create, Fork, Recall]),
        3 => select(vec![Replace, Publish, End, SetDeadline, AddTemplate]),
        2 => select(vec![Found, Register, Verdict, Abandon, Expire]),
    ];
    let placement = select(vec![Auto, SameHost, OtherHost, Spread]);
    (act, any::<Index>(), 1..5_u8, any::<bool>(), placement, prop::bool::weighted(0.2)).prop_map(
        |(act, target, amount, flag, placement, held)| Step {
            act,
            target,
            amount,
            flag,
            placement,
            held,
        },
    )
}

fn pick<T: Clone>(items: &[T], index: Index) -> Option<T> {
    (!items.is_empty()).then(|| index.get(items).clone())
}

fn plan(region: &mut Region, step: &Step, earlier: &[Command]) -> Option<Command> {
    let Step { act, target, amount, flag, placement, .. } = *step;
    let fresh = region.snapshot_id();
    let mut newborns: Vec<_> = (0..amount).map(|_| region.newborn()).collect();
    let (catalog, planner) = (&region.catalog, region.planner());
    let worker = name(target.get::<&str>(&WORKERS));
    let incarnation_of = |name| catalog.worker(name).unwrap().offer.incarnation;
    let incarnation = incarnation_of(&worker);
    let sandbox = pick(&catalog.sandboxes().collect::<Vec<_>>(), target);
    let snapshot = sandbox.and_then(|sandbox| catalog.snapshot(sandbox.snapshot));
    let template = if amount == 4 { "other".parse().unwrap() } else { TemplateName::base() };
    let lifetime = Duration::from_millis(u64::from(amount) * 15);
    let layers =
        vec![LayerUse { id: LayerId { snapshot: fresh, part: 0 }, stored_bytes: u64::MAX }; 2];
    let long_reason = "é".repeat(usize::from(amount) * 800);
    Some(match act {
        Act::Found => Command::Found { cluster: ClusterId(fresh.0) },
        Act::Register => {
            let kind = if flag && amount == 1 { Accelerator::Kvm } else { Accelerator::Tcg };
            let offer = offer(worker.as_str(), u64::from(amount) * 2, 2560, kind);
            Command::Register(Offer { incarnation: Incarnation(fresh.0), ..offer })
        }
        Act::Verdict => Command::Verdict { worker, incarnation, silent: flag },
        Act::AddTemplate => {
            let shape = Shape { vcpus: 2, memory_mib: u32::from(amount) * 256, ..SHAPE };
            Command::AddTemplate {
                name: template,
                worker,
                incarnation,
                snapshot: fresh,
                shape,
                layers,
            }
        }
        Act::Create => {
            planner.create(newborns.pop()?, &template, Arc::default(), lifetime, placement).ok()?
        }
        Act::Fork => planner.fork(&sandbox?.id, fresh, newborns, lifetime, placement).ok()?,
        Act::Replace => planner.replace(&sandbox?.id, sandbox?.epoch, placement).ok()?,
        Act::Publish => {
            let incarnation = incarnation_of(&snapshot?.origin);
            Command::Publish { snapshot: snapshot?.id, incarnation, layers }
        }
        Act::Abandon => {
            let incarnation = incarnation_of(&snapshot?.origin);
            Command::Abandon { snapshot: snapshot?.id, incarnation, reason: long_reason }
        }
        Act::SetDeadline => {
            let deadline = region.now() + lifetime;
            Command::SetDeadline { id: sandbox?.id.clone(), deadline, only_later: flag }
        }
        Act::End => {
            let epoch = flag.then_some(sandbox?.epoch);
            Command::End { id: sandbox?.id.clone(), epoch, reason: EndReason::Failed(long_reason) }
        }
        Act::Expire => Command::Expire { now: region.now() },
        Act::Recall => pick(earlier, target)?,
    })
}

fn check_capacity(catalog: &Catalog) {
    for Worker { offer, .. } in catalog.workers() {
        let runs = catalog.sandboxes().filter(|sandbox| sandbox.worker == offer.name);
        let used = runs.fold(Resources::default(), |used, sandbox| used.plus(sandbox.shape));
        assert_eq!(used, catalog.reserved_on(&offer.name));
        assert!(used.fits_in(offer.capacity));
    }
}

fn check_snapshots(catalog: &Catalog) {
    let mut used: Vec<_> = catalog.templates().flat_map(|t| t.snapshots.clone()).collect();
    assert!(used.iter().all(|id| catalog.snapshot(*id).unwrap().pending.is_none()));
    for sandbox in catalog.sandboxes() {
        let snapshot = catalog.snapshot(sandbox.snapshot).unwrap();
        assert_eq!(snapshot.compat, catalog.worker(&sandbox.worker).unwrap().offer.compat);
        let can_arrive = snapshot.pending.as_ref().is_none_or(|pending| pending.publish);
        assert!(can_arrive || sandbox.worker == snapshot.origin, "{} is stranded", sandbox.id);
        used.push(snapshot.id);
    }
    assert!(catalog.snapshots().all(|snapshot| used.contains(&snapshot.id)));
}

fn check_history(before: &Catalog, after: &Catalog) {
    let assignment = |catalog: &Catalog, name| {
        catalog.assignment(name, catalog.worker(name).unwrap().offer.incarnation).unwrap()
    };
    for Worker { offer, .. } in before.workers() {
        let (old, new) = (assignment(before, &offer.name), assignment(after, &offer.name));
        assert!(new == old || new.revision > old.revision, "{old:?} became {new:?}");
    }
    for new in after.sandboxes() {
        match before.sandbox(&new.id) {
            Ok(old) => assert!(
                new.epoch > old.epoch || (new.epoch, &new.worker) == (old.epoch, &old.worker)
            ),
            Err(absent) => assert_eq!(absent, Rejection::UnknownSandbox(new.id.clone())),
        }
    }
    assert!(before.cluster().is_none() || before.cluster() == after.cluster());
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
    fn every_history_keeps_the_invariants(steps in prop::collection::vec(step(), 1..100)) {
        let mut region = Region::even(&WORKERS, 4);
        let mut stored: BTreeMap<_, _> = region.catalog.rows().map(|row| (row.key(), row)).collect();
        let mut earlier = Vec::new();
        for step in steps {
            region.age += Duration::from_millis(1);
            let Some(command) = plan(&mut region, &step, &earlier) else { continue };
            earlier.push(command.clone());
            if step.held {
                continue;
            }
            let before = region.catalog.clone();
            let applied = region.apply(command.clone());
            if applied.result.is_err() {
                let planned = matches!(step.act, Act::Create | Act::Fork | Act::Replace);
                prop_assert!(!planned, "a fresh plan was rejected: {:?}", applied.result);
                prop_assert_eq!((&applied.changes, &region.catalog), (&vec![], &before));
            }
            check_capacity(&region.catalog);
            check_snapshots(&region.catalog);
            check_history(&before, &region.catalog);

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
            // An abandoned snapshot whose children were all elsewhere is forgotten at once.
            if !matches!(repeat.result, Err(Rejection::OrderClosed(_))) {
                prop_assert_eq!(repeat.result, applied.result);
            }
        }
    }
}
