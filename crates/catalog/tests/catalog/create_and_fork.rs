//! What new sandboxes start from and inherit.

use std::sync::Arc;

use forkyard_catalog::*;
use forkyard_model::Placement::*;
use forkyard_model::limits::*;
use forkyard_model::*;

use crate::region::*;

#[test]
fn a_key_gives_the_same_sandbox_or_a_conflict() {
    let mut region = Region::even(&["a"], 1);
    let new_sandbox = region.new_sandbox();
    let base = called("base");
    let spec = Arc::default();
    let plan = |region: &Region, made_by| {
        region.planner().create(&new_sandbox, &base, &spec, Size::default(), made_by, MINUTE, Auto)
    };
    let [first, rival] = [1, 2].map(|digest| plan(&region, Some(digest)).unwrap().unwrap());
    region.commit(first);
    assert_eq!(plan(&region, Some(1)), Ok(None));
    assert_eq!(plan(&region, Some(2)), Err(Rejection::KeyReused));
    assert_eq!(region.apply(rival).result, Err(Rejection::KeyReused));
}

#[test]
fn at_the_first_format_level_a_size_is_that_of_the_template_or_refused() {
    let mut region = Region::even(&["a"], 1);
    let new_sandbox = region.new_sandbox();
    let base = called("base");
    let spec = Arc::default();
    let plan = |vcpus, memory_mib| {
        let size = Size { vcpus, memory_mib, ..Size::default() };
        region.planner().create(&new_sandbox, &base, &spec, size, None, MINUTE, Auto)
    };
    assert!(plan(Some(1), Some(512)).unwrap().is_some());
    is_invalid(plan(Some(2), None), "cpuCount is 2");
    is_invalid(plan(None, Some(1024)), "memoryMB is 1024");
}

#[test]
fn each_child_has_its_own_pairs_laid_over_its_parents() {
    let mut region = Region::even(&["a"], 3);
    let metadata = pairs(&[("job", "1")]);
    let env = sealed(&[("A", "old"), ("B", "kept")]);
    let parent =
        region.create_from("base", Spec { metadata, env, ..Spec::default() }, Auto).unwrap();
    let own = NewSandbox {
        metadata: pairs(&[("n", "0")]),
        env: sealed(&[("A", "new")]),
        ..region.new_sandbox()
    };
    let children = [own, region.new_sandbox()];
    let children = region.fork_from(Source::Sandbox(parent.id.clone()), &children, Auto).unwrap();
    assert_eq!(children[0].spec.metadata, pairs(&[("job", "1"), ("n", "0")]));
    assert_eq!(region.assignment("a").runs[1].sealed_env, sealed(&[("A", "new"), ("B", "kept")]));
    assert_eq!((&children[1].spec, &region.current(&parent)), (&parent.spec, &parent));
}

#[test]
fn limits_apply_to_what_a_child_inherits_too() {
    let mut region = Region::even(&["a"], 1001);
    let half = "x".repeat(MAX_ENV_BYTES / 2);
    let spec = Spec { env: sealed(&[("A", &half)]), ..Spec::default() };
    let parent = region.create_from("base", spec, Auto).unwrap();
    let source = Source::Sandbox(parent.id.clone());
    let children =
        [region.new_sandbox(), NewSandbox { env: sealed(&[("B", &half)]), ..region.new_sandbox() }];
    is_invalid(region.fork_from(source.clone(), &children, Auto), "child 1, with what it inherits");
    is_invalid(region.fork(&parent, MAX_FORK_WIDTH, Auto), "fork 255 or fewer");
    assert_eq!(region.catalog.sandboxes().len(), 1);

    let replacing = NewSandbox { env: sealed(&[("A", &half)]), ..region.new_sandbox() };
    region.fork_from(source, &[replacing], Auto).unwrap();
    region.fork(&parent, 255, Auto).unwrap();
}

#[test]
fn a_fork_of_a_paused_sandbox_needs_neither_a_capture_nor_its_worker() {
    let mut region = Region::even(&["a", "b"], 2);
    let parent = region.create(SameHost).unwrap();
    let snapshot = region.pause(&parent);
    region.silence("a", true);
    for child in region.fork(&parent, 2, Auto).unwrap() {
        assert_eq!((child.snapshot, child.worker.as_str()), (snapshot, "b"));
        assert_eq!((child.parent, child.state), (Some(parent.id.clone()), State::Running));
    }
    assert!(region.current(&parent).is_paused());
    assert_eq!(region.assignment("a").captures, []);
}

#[test]
fn a_fork_of_a_template_uses_the_build_for_each_kind_of_worker() {
    let mut region = Region::even(&["a"], 1);
    region.register(offer("k", 1, 512, Accelerator::Kvm));
    let other = region.snapshot_id();
    region.build("k", other);
    let children = [region.new_sandbox(), region.new_sandbox()];
    let children = region.fork_from(Source::Named(called("base")), &children, Auto).unwrap();
    assert_eq!(children.iter().map(|child| child.snapshot).collect::<Vec<_>>(), [BASE, other]);
}
