//! Teams' templates, their builds and the build cache.

use forkyard_catalog::Rejection::Conflict;
use forkyard_catalog::*;
use forkyard_model::Placement::Auto;
use forkyard_model::limits::{CACHED_FOR, MAX_OPEN_BUILDS};
use forkyard_model::*;

use crate::region::*;

const RUNNER: u64 = 1;

impl Region {
    pub fn template(&mut self, change: TemplateChange) -> Result<(), Rejection> {
        self.apply(Command::Template { team: self.team.clone(), change, now: self.now() }).result
    }

    fn request(&mut self) -> BuildId {
        let build = BuildId::from_bytes(self.snapshot_id().0);
        let name = "app".parse().unwrap();
        let build_options =
            BuildOptions { tags: [Tag::default()].into(), ..BuildOptions::default() };
        self.template(TemplateChange::Request { build, name, build_options }).unwrap();
        build
    }

    fn step(&mut self) -> SnapshotId {
        let builder = self.create(Auto).unwrap();
        let snapshot = self.keep(&builder, "");
        let key = CacheKey(std::array::from_fn(|at| snapshot.0[at % 16]));
        self.template(TemplateChange::Cache { key, item: Item::Step(snapshot) }).unwrap();
        self.kill(&builder);
        snapshot
    }

    fn end(&mut self, build: BuildId, outcome: Result<SnapshotId, BuildFailure>) {
        let outcome = outcome.map(|it| BuildOutput { warm: it, cold: it, quiet: it });
        self.template(TemplateChange::End { build, runner: RUNNER, outcome, log: None }).unwrap();
    }

    pub fn build_app(&mut self) -> SnapshotId {
        let build = self.request();
        let step = self.step();
        self.end(build, Ok(step));
        step
    }

    fn app(&mut self) -> Result<SnapshotId, Rejection> {
        let sandbox = self.create_from("app", Spec::default(), Auto)?;
        self.kill(&sandbox);
        Ok(sandbox.snapshot)
    }

    #[track_caller]
    fn has_failed(&self, build: BuildId, words: &str) {
        let state = &self.catalog.build(&self.team, build).unwrap().state;
        assert!(matches!(state, BuildState::Failed(it) if it.message.contains(words)), "{state:?}");
    }
}

#[test]
fn a_build_that_fails_or_loses_its_gateway_or_its_cache_leaves_the_old_template() {
    let mut region = Region::even(&["a"], 8);
    let old = region.build_app();

    let failed = region.request();
    region.end(
        failed,
        Err(BuildFailure {
            step: Some("2".into()),
            message: "exit 1".into(),
            sealed_message: None,
        }),
    );
    region.has_failed(failed, "exit 1");

    let lost = region.request();
    region.template(TemplateChange::Run { build: lost, runner: RUNNER, log: None }).unwrap();
    let second = TemplateChange::Run { build: lost, runner: RUNNER + 1, log: None };
    assert!(matches!(region.template(second), Err(Conflict(_))));
    region.wait(2 * MINUTE);
    let step = region.step();
    region.end(lost, Ok(step));
    region.has_failed(lost, "was lost");

    let pruned = region.request();
    region.template(TemplateChange::Prune).unwrap();
    region.end(pruned, Ok(step));
    region.has_failed(pruned, "pruned");
    assert_eq!(region.app(), Ok(old));
}

#[test]
fn a_snapshot_lasts_while_a_tag_the_cache_or_a_sandbox_needs_it() {
    let mut region = Region::even(&["a"], 8);
    let tagged = region.build_app();
    let tags = ["v1".parse().unwrap()].into();
    region.template(TemplateChange::Tag { target: called("app"), tags }).unwrap();
    let all = [tagged, region.build_app(), region.build_app()];
    let left = |region: &Region| all.map(|id| region.catalog.snapshot(id).is_some());
    assert_eq!(left(&region), [true; 3]);

    region.wait(CACHED_FOR + MINUTE);
    assert_eq!(left(&region), [true, false, true]);
    let sandbox = region.create_from("app:v1", Spec::default(), Auto).unwrap();
    region.delete("app").unwrap();
    assert_eq!(left(&region), [true, false, false]);
    region.kill(&sandbox);
    assert_eq!(left(&region), [false; 3]);
}

#[test]
fn another_team_may_use_a_public_template_and_cannot_change_it() {
    let mut region = Region::even(&["a"], 8);
    let theirs = region.build_app();
    let share = |public| TemplateChange::Share { name: "app".parse().unwrap(), public };
    region.act_as("red", Quotas::default());
    assert!(region.app().is_err());
    region.team = TeamName::default();
    region.template(share(true)).unwrap();

    region.act_as("red", Quotas::default());
    assert!(region.delete("app").is_err() && region.template(share(false)).is_err());
    region.request();
    assert_eq!(region.app(), Ok(theirs));
    let own = region.build_app();
    assert_eq!(region.app(), Ok(own));
    assert!(matches!(region.template(share(true)), Err(Conflict(_))));
}

#[test]
fn builds_that_were_never_started_do_not_lock_their_team_out() {
    let mut region = Region::even(&["a"], 8);
    let oldest = region.request();
    region.wait(MINUTE);
    (0..MAX_OPEN_BUILDS).for_each(|_| _ = region.request());
    region.has_failed(oldest, "never started");
}
