//! Which objects the catalog needs, as snapshots and holds come and go.

use forkyard_catalog::*;
use forkyard_model::*;

use crate::region::*;

pub fn layer_of(snapshot: SnapshotId) -> Object {
    Object::Layer(LayerId { snapshot, part: 0 })
}

impl Region {
    pub fn tidy(&mut self, worker: &str, in_use: &[SnapshotId]) {
        let Assignment { revision, .. } = self.assignment(worker);
        let incarnation = self.catalog.worker(&name(worker)).unwrap().offer.incarnation;
        let in_use = in_use.iter().copied().collect();
        let release = self.catalog.release(&name(worker), incarnation, revision, &in_use);
        release.unwrap().into_iter().for_each(|command| self.commit(command));
    }
}

#[test]
fn a_deleted_snapshots_layer_lives_while_its_run_uses_it() {
    let mut region = Region::even(&["a"], 2);
    let sandbox = region.create_under(Policy::default());
    let kept = region.keep(&sandbox, "");
    region.delete(kept).unwrap();
    region.tidy("a", &[kept]);
    assert!(region.catalog.needs(layer_of(kept)));
    region.tidy("a", &[]);
    assert!(!region.catalog.needs(layer_of(kept)) && !region.catalog.needs(Object::Manifest(kept)));

    let snapshot = region.order_pause(&sandbox).unwrap();
    let id = LayerId { snapshot: kept, part: 0 };
    region.tidy("a", &[]);
    assert!(region.catalog.needs(layer_of(snapshot)));
    let layers = vec![LayerUse { id, stored_bytes: 1 }];
    let now = region.now();
    let publish = Command::Publish { snapshot, incarnation: FIRST, layers, now };
    assert_eq!(region.apply(publish).result, Err(Rejection::Collected(id)));
}

#[test]
fn a_loan_stays_open_for_the_descendants_of_a_borrower() {
    let mut region = Region::even(&["a", "b"], 4);
    let parent = region.create_under(Policy::default());
    let child = region.fork(&parent, 1, Placement::OtherHost).unwrap().remove(0);
    let grandchild = region.child_of(&child);
    region.kill(&child);
    assert!(region.catalog.is_lent(child.snapshot));
    region.silence("a", true);
    let removal = Command::RemoveWorker {
        worker: name("a"),
        judged: Revision(region.revision),
        now: region.now(),
    };
    is_invalid(region.apply(removal).result, "pause or kill them first");
    region.kill(&grandchild);
    assert_eq!(region.catalog.snapshot(child.snapshot), None);
}

#[test]
fn a_restarted_lender_lets_go_of_nothing_until_its_loans_are_resolved() {
    let mut region = Region::even(&["a", "b"], 4);
    let parent = region.create_under(Policy::default());
    let kept = region.keep(&parent, "");
    region.delete(kept).unwrap();
    let child = region.fork(&parent, 1, Placement::OtherHost).unwrap().remove(0);
    region.restart("a", region.revision);
    region.tidy("a", &[]);
    assert!(region.catalog.needs(layer_of(kept)));
    region.kill(&child);
    region.tidy("a", &[]);
    assert!(!region.catalog.needs(layer_of(kept)));
}

#[test]
fn a_late_repeat_does_not_upload_under_a_name_that_is_being_deleted() {
    let mut region = Region::even(&["a"], 2);
    let sandbox = region.create_under(Policy::default());
    let snapshot = region.keep(&sandbox, "");
    region.delete(snapshot).unwrap();
    region.tidy("a", &[]);
    let contents = Contents::Everything;
    let now = region.now();
    let expires_at = UnixMillis::NEVER;
    let repeat = Command::Keep { id: sandbox.id, snapshot, contents, name: None, now, expires_at };
    assert_eq!(region.apply(repeat), Applied { result: Ok(()), changes: vec![], story: vec![] });
}
