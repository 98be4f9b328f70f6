//! What holds of every catalog, and between one and the next. Each is worked out from the rows.

use std::collections::{BTreeMap, BTreeSet};

use forkyard_catalog::*;
use forkyard_model::*;

pub fn check(catalog: &Catalog) {
    check_workers(catalog);
    catalog.sandboxes().for_each(|sandbox| check_sandbox(catalog, sandbox));
    check_snapshots(catalog);
    check_families(catalog);
    check_region_counts(catalog);
    check_usage(catalog);
}

fn check_usage(catalog: &Catalog) {
    let running = catalog.sandboxes().filter(|sandbox| !sandbox.is_at_rest());
    let durable = || catalog.snapshots().filter(|snapshot| snapshot.pending.is_none());
    let is_shared =
        |id| durable().any(|it| it.team.is_none() && it.layers.iter().any(|l| l.id == id));
    let counted = catalog.rows().flat_map(|row| match row {
        Row::Snapshot(it) if it.pending.is_none() || catalog.level() > 1 => it.layers.clone(),
        Row::Hold(hold) if hold.team.is_some() => hold.layers,
        _ => Vec::new(),
    });
    let layers = counted.filter(|layer| !is_shared(layer.id));
    let layers: BTreeSet<_> = layers.map(|layer| (layer.id, layer.stored_bytes)).collect();
    let expected = Usage {
        sandboxes: catalog.sandboxes().len() as u64,
        running: running.fold(Resources::default(), |used, sandbox| used.plus(sandbox.shape)),
        snapshots: kept(catalog).count() as u64,
        stored_bytes: layers.iter().map(|(_, bytes)| *bytes).fold(0, u64::saturating_add),
    };
    assert_eq!(catalog.usage(&TeamName::default()), expected);
}

fn check_region_counts(catalog: &Catalog) {
    let running = catalog.sandboxes().filter(|s| !s.is_paused());
    let expected = RegionCounts {
        paused: catalog.sandboxes().filter(|s| s.is_at_rest()).count(),
        unknown: running.filter(|s| catalog.worker(&s.worker).unwrap().silent).count(),
        pending_snapshots: catalog.snapshots().filter(|s| s.pending.is_some()).count(),
        silent_workers: catalog.workers().filter(|worker| worker.silent).count(),
    };
    assert_eq!(catalog.region_counts(), expected);
}

fn assignment(catalog: &Catalog, name: &WorkerName) -> Assignment {
    catalog.assignment(name, catalog.worker(name).unwrap().offer.incarnation).unwrap()
}

fn kept(catalog: &Catalog) -> impl Iterator<Item = (&Snapshot, &Kept)> {
    catalog.snapshots().filter_map(|snapshot| Some((snapshot, snapshot.kept.as_ref()?)))
}

fn check_workers(catalog: &Catalog) {
    for Worker { offer, .. } in catalog.workers() {
        let runs = || catalog.sandboxes().filter(|s| s.worker == offer.name && !s.is_paused());
        let used = runs().fold(Resources::default(), |used, sandbox| used.plus(sandbox.shape));
        assert_eq!(used, catalog.reserved_on(&offer.name));
        assert!(used.fits_in(offer.capacity));
        let assigned = assignment(catalog, &offer.name).runs;
        assert!(assigned.iter().map(|run| &run.sandbox).eq(runs().map(|sandbox| &sandbox.id)));
    }
}

fn check_sandbox(catalog: &Catalog, sandbox: &Sandbox) {
    let order = |id| catalog.snapshot(id).unwrap().pending.as_ref();
    let snapshot = catalog.snapshot(sandbox.snapshot).unwrap();
    assert!(snapshot.shape == sandbox.shape || !sandbox.is_paused());
    assert_eq!(sandbox.spec.check(), Ok(()));
    assert!(
        sandbox.run_origin.is_none_or(|run_origin| order(run_origin.fallback.snapshot).is_none())
    );
    assert!(sandbox.checkpoints.len() <= sandbox.spec.policy.checkpoints as usize);
    for checkpoint in &sandbox.checkpoints {
        assert_eq!(catalog.snapshot(checkpoint.snapshot).unwrap().origin, sandbox.worker);
        assert!(!order(checkpoint.snapshot).unwrap().publish);
    }
    if let State::Paused { since } = sandbox.state {
        assert!(snapshot.pending.is_none() && sandbox.used_snapshots().count() == 1);
        let retention = sandbox.transit.map(|_| TRANSIT_LIMIT).or(sandbox.spec.policy.retention);
        return assert_eq!(sandbox.deadline, retention.map_or(UnixMillis::NEVER, |r| since + r));
    }
    assert!(sandbox.transit.is_none() || sandbox.pausing().is_some());
    assert_eq!(sandbox.saves.due.is_some(), sandbox.spec.policy.autosave.is_some());
    assert!(sandbox.saves.last.is_none_or(|save| order(save.snapshot).is_none()));
    assert!(sandbox.saves.under_way.is_none_or(|save| order(save.snapshot).unwrap().publish));
    let boots =
        sandbox.run_origin.is_some_and(|run_origin| run_origin.contents == Contents::DiskOnly);
    assert!(boots || snapshot.suits(&catalog.worker(&sandbox.worker).unwrap().offer));
    let can_arrive = snapshot.pending.as_ref().is_none_or(|pending| pending.publish);
    assert!(can_arrive || sandbox.worker == snapshot.origin, "{} is stranded", sandbox.id);
    if let Some(pause) = sandbox.pausing() {
        let Pending { source, epoch, publish, .. } = order(pause).unwrap();
        assert_eq!((source, *epoch, *publish), (&sandbox.id, sandbox.epoch, true));
        assert!(!catalog.is_lent(pause));
    }
}

fn check_snapshots(catalog: &Catalog) {
    let mut used: BTreeSet<_> =
        catalog.templates().flat_map(|t| [&t.snapshots[..], &t.replaced].concat()).collect();
    assert!(used.iter().all(|id| catalog.snapshot(*id).unwrap().pending.is_none()));
    used.extend(catalog.sandboxes().flat_map(Sandbox::used_snapshots));
    used.extend(kept(catalog).map(|(snapshot, _)| snapshot.id));
    used.extend(catalog.snapshots().filter_map(|snapshot| snapshot.pending.as_ref()?.borrows));
    assert!(catalog.snapshots().map(|snapshot| snapshot.id).eq(used));

    for snapshot in catalog.snapshots() {
        let uploading = snapshot.pending.as_ref().map(|pending| pending.publish);
        let is_silent = catalog.worker(&snapshot.origin).is_none_or(|origin| origin.silent);
        assert!(uploading != Some(true) || !is_silent || catalog.is_lent(snapshot.id));
        assert!(snapshot.kept.is_none() || !catalog.is_lent(snapshot.id));
        assert!(uploading != Some(false) || snapshot.kept.is_none());
    }
    for Worker { offer, .. } in catalog.workers() {
        assert!(catalog.uploads_of(&offer.name).all(|id| catalog.held().any(|held| held == id)));
    }
    let holds: usize = catalog.workers().map(|worker| catalog.holds_of(&worker.offer.name)).sum();
    assert_eq!(holds, catalog.held().count());
    let durable = || kept(catalog).filter(|(snapshot, _)| snapshot.pending.is_none());
    let mut names = BTreeSet::new();
    assert!(durable().flat_map(|(_, kept)| &kept.name).all(|name| names.insert(name)));
    let listed = catalog.list_snapshots(&SnapshotFilter::default(), usize::MAX).rows;
    assert_eq!(listed.len(), durable().count());
}

/// The trees hold the living, the sources of kept snapshots, their ancestors, and nothing else.
fn check_families(catalog: &Catalog) {
    let parents: BTreeMap<_, _> = (catalog.rows())
        .filter_map(|row| match row {
            Row::Sandbox(sandbox) => Some((sandbox.id.clone(), sandbox.parent.clone())),
            Row::Ended(Ended { id, parent, .. }) => Some((id, parent)),
            _ => None,
        })
        .collect();
    let mut expected = BTreeSet::new();
    for id in catalog.sandboxes().map(|s| &s.id).chain(kept(catalog).map(|(_, k)| &k.source)) {
        expected.extend(std::iter::successors(Some(id), |id| parents[*id].as_ref()).cloned());
    }
    let mut listed = BTreeSet::new();
    for FamilyMember { id, parent, .. } in
        catalog.family(&TeamName::default(), None).unwrap().sandboxes
    {
        assert!(parent.is_none_or(|parent| listed.contains(&parent)));
        assert!(listed.insert(id));
    }
    assert_eq!(listed, expected);
}

pub fn check_step(before: &Catalog, command: &Command, after: &Catalog) {
    assert!(before.cluster().is_none() || before.cluster() == after.cluster());
    for snapshot in after.snapshots().filter(|snapshot| snapshot.pending.is_none()) {
        let mut layers = snapshot.layers.iter().map(|layer| Object::Layer(layer.id));
        assert!(layers.all(|layer| before.needs(layer)), "{snapshot:?} has a dead layer");
    }
    for row in after.rows() {
        let Row::Hold(hold) = row else { continue };
        assert!(hold.objects().all(|layer| before.needs(layer)), "{hold:?} has a dead layer");
    }
    for Worker { offer, .. } in before.workers().filter(|w| after.worker(&w.offer.name).is_some()) {
        let (old, new) = (assignment(before, &offer.name), assignment(after, &offer.name));
        assert!(new == old || new.revision > old.revision, "{old:?} became {new:?}");
        let update = new.since(Some(&old));
        assert!(update.assignment.runs.iter().all(|run| !old.runs.contains(run)));
        assert_eq!([old.updated(update), old.updated(new.since(None))], [new.clone(), new.clone()]);
        for run in &new.runs {
            let same = old.runs.iter().find(|r| (&r.sandbox, r.epoch) == (&run.sandbox, run.epoch));
            match (same, before.sandbox(&run.sandbox)) {
                (Some(was), _) => {
                    // A borrower whose lender gives up descends from its own save instead.
                    let save = after.sandbox(&run.sandbox).unwrap().saves.last;
                    let is_rebased = matches!(was.snapshot_location, SnapshotLocation::Lent(_))
                        && save.is_some_and(|save| save.snapshot == run.snapshot);
                    assert!(was.snapshot == run.snapshot || is_rebased);
                    assert_eq!(was.contents, run.contents);
                }
                (None, Ok(was)) => assert!(run.epoch > was.epoch, "{run:?} is started twice"),
                (None, Err(absent)) => assert!(matches!(absent, Rejection::UnknownSandbox(_))),
            }
        }
        let restarted = after.current_worker(&offer.name, offer.incarnation).is_err();
        assert!(!restarted || (new.runs.is_empty() && new.captures.iter().all(|it| !it.compact)));
    }
    for old in before.sandboxes() {
        match after.sandbox(&old.id) {
            Ok(new) => {
                assert!(new.epoch >= old.epoch);
                assert_eq!(
                    (new.token, new.shape, &new.parent),
                    (old.token, old.shape, &old.parent)
                );
                let rests_or_falls_back = new.used_snapshots().any(|held| held == old.snapshot);
                assert!(!old.is_paused() || rests_or_falls_back, "{} lost its pause", old.id);
            }
            // A gateway gives up a sandbox that nobody was given.
            Err(Rejection::Ended { reason: EndReason::NotStarted(_), .. })
                if matches!(command, Command::End { epoch: None, .. }) => {}
            Err(Rejection::Ended { reason, .. }) => check_ending(old, &reason),
            Err(other) => panic!("{other}"),
        }
    }
    let may_drop = matches!(command, Command::DeleteSnapshot { .. } | Command::Expire { .. });
    for (old, _) in kept(before).filter(|(old, _)| old.pending.is_none() && !may_drop) {
        assert!(after.snapshot(old.id).unwrap().kept.is_some());
    }
}

fn check_ending(old: &Sandbox, reason: &EndReason) {
    let allowed = match reason {
        EndReason::Killed { .. } => true,
        EndReason::RetentionPassed => old.is_at_rest() && old.spec.policy.retention.is_some(),
        EndReason::TimedOut => {
            old.state == State::Running && old.spec.policy.on_timeout == OnTimeout::Kill
        }
        EndReason::NotStarted(_) => {
            let has_no_save = old.saves.last.is_none_or(|save| save.snapshot == old.snapshot);
            !old.is_paused() && old.run_origin.is_none() && has_no_save
        }
        EndReason::Failed(_) | EndReason::WorkerRestarted(_) | EndReason::WorkerRemoved(_) => {
            !old.is_paused() && old.saves.last.and(old.spec.policy.autosave).is_none()
        }
        EndReason::NotInBackup => false,
    };
    assert!(allowed, "{old:?} ended because {reason}");
}
