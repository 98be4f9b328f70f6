//! The lines of a sandbox's story, and the usage that is counted with them.

use std::time::Duration;

use forkyard_catalog::*;
use forkyard_model::story::{Kind, ReservedTime};
use forkyard_model::*;

use crate::region::*;

const SECOND: Duration = Duration::from_secs(1);

fn story_of(region: &Region, sandbox: &Sandbox) -> Vec<Kind> {
    region.story.iter().filter(|line| line.sandbox == sandbox.id).map(|line| line.kind).collect()
}

#[test]
fn each_change_to_a_sandbox_adds_one_line_to_its_story_in_order() {
    let mut region = Region::even(&["a"], 4);
    let parent = region.create_under(Policy::default());
    let child = region.child_of(&parent);
    let failing = region.order_pause(&child).unwrap();
    region.abandon(failing);
    region.pause(&child);
    region.resume(&child, Contents::Everything).unwrap();
    region.keep(&child, "good");
    region.rollback(&child, Some(called("good"))).unwrap();
    region.kill(&child);
    region.silence("a", true);
    region.silence("a", false);

    use Kind::*;
    assert_eq!(story_of(&region, &parent), [Created, Branched, WorkerSilent, WorkerBack]);
    assert_eq!(
        story_of(&region, &child),
        [Forked, Pausing, CaptureFailed, Pausing, Paused, Resumed, Snapshot, RolledBack, Ended]
    );
    assert!(region.story.is_sorted_by(|one, next| one.number < next.number));
    let mut of_child = region.story.iter().filter(|line| line.sandbox == child.id);
    assert!(
        of_child.all(|line| line.parent == Some(parent.id.clone()) && line.worker == name("a"))
    );
}

#[test]
fn time_counts_unless_a_sandbox_is_paused_and_stays_with_its_team() {
    let mut region = Region::even(&["a"], 4);
    let seconds = |count: u64| ReservedTime { vcpu_ms: count * 1000, mib_seconds: count * 512 };
    let sandbox = region.create_under(Policy::default());
    region.age += 3 * SECOND;
    region.pause(&sandbox);
    region.wait(100 * SECOND);
    assert_eq!(region.current(&sandbox).reserved_time(region.now()), seconds(3));
    assert_eq!(region.stored_bytes(&sandbox).0, 100);

    region.resume(&sandbox, Contents::Everything).unwrap();
    region.wait(2 * SECOND);
    region.keep(&sandbox, "good");
    region.wait(107 * SECOND - region.age);
    region.rollback(&sandbox, Some(called("good"))).unwrap();
    region.create_under(Policy::default());
    region.age += SECOND;
    region.kill(&sandbox);
    assert_eq!(region.story.last().unwrap().spent, Some(seconds(8)));
    region.age += SECOND;
    assert_eq!(region.catalog.reserved_time(&region.team, region.now()), seconds(8 + 2));
}
