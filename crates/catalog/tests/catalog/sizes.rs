//! Variants of templates, and runs that boot a disk at another size.

use std::sync::Arc;
use std::time::Duration;

use forkyard_catalog::Rejection::{Conflict, NoVariant, OverQuota};
use forkyard_catalog::*;
use forkyard_model::Contents::{DiskOnly, Everything};
use forkyard_model::Placement::Auto;
use forkyard_model::limits::CACHED_FOR;
use forkyard_model::*;

use crate::invariants;
use crate::region::*;

const LARGE: Shape = Shape { memory_mib: 1024, ..SHAPE };
const BUILD: BuildId = BuildId::from_bytes([1; 16]);
const RIVAL: BuildId = BuildId::from_bytes([2; 16]);

fn memory(mib: u32) -> Size {
    Size { memory_mib: Some(mib), ..Size::default() }
}

fn region() -> Region {
    let mut region = Region::even(&["a"], 8);
    region.commit(Command::RaiseLevel { level: 2 });
    region
}

impl Region {
    fn create_at(&mut self, from: impl ToString, size: Size) -> Result<Sandbox, Rejection> {
        self.age += Duration::from_millis(1);
        let new = self.new_sandbox();
        let spec = Arc::default();
        let plan = self.planner().create(&new, &called(from), &spec, size, None, MINUTE, Auto);
        self.commit(plan?.unwrap());
        Ok(self.catalog.sandbox(&new.id).unwrap().clone())
    }

    fn resize(
        &mut self,
        it: &Sandbox,
        contents: Contents,
        size: Size,
    ) -> Result<Sandbox, Rejection> {
        let plan = self.planner().resume(&it.id, self.revision, contents, size, MINUTE, Auto);
        plan?.into_iter().for_each(|command| self.commit(command));
        Ok(self.current(it))
    }

    #[track_caller]
    fn missing(&mut self, from: &str, mib: u32) -> MissingVariant {
        match self.create_at(from, memory(mib)) {
            Err(NoVariant(missing)) => *missing,
            other => panic!("{other:?}"),
        }
    }

    fn lease(&mut self, from: &str, id: VariantId, build: BuildId) -> Result<(), Rejection> {
        self.template(TemplateChange::MakeVariant { from: called(from), id, build })
    }

    /// Does what a gateway does, up to the commit that ends its lease.
    fn boot_variant(&mut self, from: &str, mib: u32) -> (VariantId, SnapshotId) {
        let id = self.missing(from, mib).id;
        self.lease(from, id, BUILD).unwrap();
        let builder = self.create_at(id.source, Size { may_boot: true, ..memory(mib) }).unwrap();
        let snapshot = self.keep(&builder, "");
        self.kill(&builder);
        (id, snapshot)
    }

    fn end_variant(&mut self, id: VariantId, outcome: Option<Result<SnapshotId, BuildFailure>>) {
        self.template(TemplateChange::EndVariant { id, build: BUILD, outcome }).unwrap();
    }

    fn variant(&mut self, from: &str, mib: u32) -> SnapshotId {
        let (id, snapshot) = self.boot_variant(from, mib);
        self.end_variant(id, Some(Ok(snapshot)));
        snapshot
    }

    fn has(&self, snapshot: SnapshotId) -> bool {
        self.catalog.snapshot(snapshot).is_some()
    }

    fn only_run(&self) -> (SnapshotId, Contents, Shape) {
        let [run] = &self.assignment("a").runs[..] else { panic!("there is not one run") };
        (run.snapshot, run.contents, run.shape)
    }
}

#[test]
fn a_variant_is_restored_under_its_templates_name_and_costs_only_stored_bytes() {
    let mut region = region();
    let variant = region.variant("base", 1024);
    let usage = region.catalog.usage(&region.team);
    assert_eq!(usage, Usage { stored_bytes: 100, ..Usage::default() });
    assert_eq!(region.catalog.team_templates(&region.team).count(), 0);

    let sandbox = region.create_at("base", memory(1024)).unwrap();
    assert_eq!((sandbox.template.as_str(), &sandbox.parent), ("base", &None));
    assert_eq!(region.only_run(), (variant, Everything, LARGE));
    assert_eq!(region.create_at("base", memory(512)).unwrap().snapshot, BASE);
    assert_eq!(region.catalog.rows().collect::<Catalog>(), region.catalog);
}

#[test]
fn one_gateway_makes_a_variant_until_it_is_lost_or_gives_up_or_fails() {
    let mut region = region();
    let MissingVariant { id, is_built: false, state: None } = region.missing("base", 1024) else {
        panic!("nobody has begun")
    };
    region.lease("base", id, RIVAL).unwrap();
    region.wait(MINUTE);
    region.lease("base", id, RIVAL).unwrap();
    region.wait(MINUTE);
    assert!(matches!(region.lease("base", id, BUILD), Err(Conflict(_))));
    region.end_variant(id, None);
    assert!(matches!(region.missing("base", 1024).state, Some(VariantState::Making { .. })));

    region.wait(MINUTE);
    region.lease("base", id, BUILD).unwrap();
    region.end_variant(id, None);
    region.lease("base", id, BUILD).unwrap();
    let failure = BuildFailure { step: None, message: "exit 1".into(), sealed_message: None };
    region.end_variant(id, Some(Err(failure)));
    assert!(matches!(region.missing("base", 1024).state, Some(VariantState::Failed { .. })));
    region.wait(MINUTE);
    assert_eq!(region.missing("base", 1024).state, None);
}

#[test]
fn variants_follow_tags_and_go_with_their_build() {
    let mut region = region();
    region.build_app();
    let first = region.variant("app", 1024);
    let tags: std::collections::BTreeSet<_> = ["v1".parse().unwrap()].into();
    region.template(TemplateChange::Tag { target: called("app"), tags: tags.clone() }).unwrap();
    region.build_app();
    let second = region.variant("app", 1024);
    let tagged = region.create_at("app:v1", memory(1024)).unwrap();
    assert_eq!((tagged.snapshot, tagged.template.as_str()), (first, "app"));
    region.kill(&tagged);

    region.template(TemplateChange::Untag { name: "app".parse().unwrap(), tags }).unwrap();
    assert_eq!([first, second].map(|it| region.has(it)), [false, true]);
    let (id, late) = region.boot_variant("app", 2048);
    region.delete("app").unwrap();
    region.end_variant(id, Some(Ok(late)));
    assert_eq!([second, late].map(|it| region.has(it)), [false; 2]);
    assert!(matches!(region.lease("app", id, BUILD), Err(Conflict(_))));
}

#[test]
fn each_team_has_its_own_variants_of_a_public_template_while_it_is_public() {
    let mut region = region();
    let source = region.build_app();
    let share = |public| TemplateChange::Share { name: "app".parse().unwrap(), public };
    region.template(share(true)).unwrap();
    let owners = region.variant("app", 1024);

    region.act_as("red", Quotas { memory_mib: Some(1024), ..Quotas::default() });
    assert!(region.create_at(source, Size::default()).is_err());
    assert!(region.create_at(owners, Size::default()).is_err());
    let too_large = region.missing("app", 2048).id;
    assert!(matches!(region.lease("app", too_large, BUILD), Err(OverQuota(_))));
    let reds = region.variant("app", 1024);

    region.team = TeamName::default();
    region.template(share(false)).unwrap();
    assert_eq!([owners, reds].map(|it| region.has(it)), [true, false]);
    // The layers count until the worker that made them gives up its hold.
    region.tidy("a", &[]);
    assert_eq!(region.catalog.usage(&"red".parse().unwrap()), Usage::default());
}

#[test]
fn the_variant_unused_longest_goes_first_and_all_go_in_time() {
    let mut region = region();
    let all: Vec<_> = (0..MAX_VARIANTS as u32).map(|n| region.variant("base", 600 + n)).collect();
    let user = region.create_at("base", memory(600)).unwrap();
    region.kill(&user);
    let newest = region.variant("base", 1024);
    assert_eq!(
        [all[0], all[1], all[2], newest].map(|it| region.has(it)),
        [true, false, true, true]
    );

    region.wait(CACHED_FOR + MINUTE);
    assert_eq!(region.catalog.snapshots().len(), 1);
    let pruned = region.variant("base", 1024);
    region.template(TemplateChange::Prune).unwrap();
    assert!(!region.has(pruned));
}

#[test]
fn a_restored_region_has_the_variants_of_teams_templates() {
    let mut old = region();
    old.build_app();
    let of_app = old.variant("app", 1024);
    let of_base = old.variant("base", 1024);
    old.commit(Command::Found { cluster: ClusterId([1; 16]) });
    let mut new = region();
    let rows = old.catalog.rows().collect();
    new.commit(Command::Restore { backup: BackupId([2; 16]), rows, now: new.now() });
    assert_eq!(new.create_at("app", memory(1024)).unwrap().snapshot, of_app);
    assert!(!new.has(of_base));
}

#[test]
fn a_smaller_disk_or_a_size_that_fits_no_worker_is_refused_at_once() {
    let mut region = region();
    let smaller = Size { disk_mib: Some(SHAPE.disk_mib - 1), ..Size::default() };
    is_invalid(region.create_at("base", smaller), "cannot shrink from 1024 to 1023");
    let huge = region.create_at("base", memory(262_144));
    assert!(matches!(&huge, Err(Rejection::NoSuitableWorker(why)) if why.contains("large enough")));
    is_invalid(Region::even(&["a"], 8).create_at("base", smaller), "cluster upgrade");
}

#[test]
fn a_snapshot_boots_at_another_size_only_if_it_may_lose_its_memory() {
    let mut region = region();
    let source = region.create(Auto).unwrap();
    let kept = region.keep(&source, "kept");
    region.kill(&source);
    is_invalid(region.create_at("kept", memory(1024)), "lose its processes");
    let booted = region.create_at("kept", Size { may_boot: true, ..memory(1024) }).unwrap();
    assert_eq!(region.only_run(), (kept, DiskOnly, LARGE));
    assert_eq!(region.child_of(&booted).shape, LARGE);
    invariants::check(&region.catalog);
}

#[test]
fn a_boot_at_a_new_size_that_fails_or_is_lost_leaves_the_pause_whole() {
    let mut region = region();
    let policy = Policy { autosave: Some(MINUTE), failover: true, ..Policy::default() };
    let sandbox = region.create_under(policy);
    let pause = region.pause(&sandbox);
    is_invalid(region.resize(&sandbox, Everything, memory(1024)), "lose its processes");
    for reason in [EndReason::NotStarted, EndReason::Failed] {
        let run = region.resize(&sandbox, DiskOnly, memory(1024)).unwrap();
        assert_eq!(region.only_run(), (pause, DiskOnly, LARGE));
        invariants::check(&region.catalog);
        region.end_run(&run, reason("the kernel panicked".into())).unwrap();
        let left = region.current(&sandbox);
        assert_eq!((left.is_at_rest(), left.snapshot, left.shape), (true, pause, SHAPE));
    }
    region.resize(&sandbox, Everything, memory(512)).unwrap();
    assert_eq!(region.only_run(), (pause, Everything, SHAPE));
}

#[test]
fn a_new_size_counts_towards_quotas_and_lasts_through_the_next_pause() {
    let mut region = region();
    region.act_as("red", Quotas { memory_mib: Some(1024), ..Quotas::default() });
    let sandbox = region.create(Auto).unwrap();
    region.pause(&sandbox);
    assert!(matches!(region.resize(&sandbox, DiskOnly, memory(2048)), Err(OverQuota(_))));
    region.resize(&sandbox, DiskOnly, memory(1024)).unwrap();
    assert_eq!(region.catalog.usage(&region.team).running.memory_mib, 1024);
    assert_eq!(region.resize(&sandbox, DiskOnly, memory(256)).unwrap().shape, LARGE);
    let pause = region.pause(&sandbox);
    region.resume(&sandbox, Everything).unwrap();
    assert_eq!(region.only_run(), (pause, Everything, LARGE));
}
