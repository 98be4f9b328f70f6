//! What a backup keeps, and what a new region makes of it.

use forkyard_catalog::*;
use forkyard_model::*;

use crate::invariants;
use crate::needed_objects::layer_of;
use crate::region::*;

const BACKUP: BackupId = BackupId([7; 16]);
const OLD: ClusterId = ClusterId([1; 16]);

fn region(cluster: ClusterId, worker: &str) -> Region {
    let mut region = Region::even(&[worker], 8);
    region.commit(Command::Found { cluster });
    region
}

#[test]
fn a_backup_keeps_its_objects_until_it_is_deleted() {
    let mut region = region(OLD, "a");
    let sandbox = region.create_under(Policy::default());
    let pause = region.pause(&sandbox);
    region.commit(Command::Backup { id: BACKUP, now: region.now() });
    region.kill(&sandbox);
    region.tidy("a", &[]);
    assert!(region.catalog.needs(layer_of(pause)) && region.catalog.needs(Object::Manifest(pause)));
    region.commit(Command::DeleteBackup { id: BACKUP });
    assert!(!region.catalog.needs(layer_of(pause)));
}

#[test]
fn a_restored_region_has_all_that_was_durable_and_collects_nothing_until_told() {
    let mut old = region(OLD, "a");
    let [running, paused, resumed] = [(); 3].map(|()| old.create_under(Policy::default()));
    let kept = old.keep(&running, "kept");
    let child = old.child_of(&running);
    let pauses = [&paused, &resumed].map(|sandbox| old.pause(sandbox));
    old.resume(&resumed, Contents::Everything).unwrap();
    old.order_keep(&child, "unfinished", MINUTE).unwrap();
    let restore =
        Command::Restore { backup: BACKUP, rows: old.catalog.rows().collect(), now: old.now() };
    is_invalid(old.apply(restore.clone()).result, "only into a new region");

    let mut new = region(ClusterId([2; 16]), "b");
    new.commit(restore.clone());
    invariants::check(&new.catalog);
    assert_eq!(new.apply(restore), Applied { result: Ok(()), changes: vec![], story: vec![] });
    assert_eq!(
        [&running, &child].map(|it| new.ending(it).unwrap()),
        [EndReason::NotInBackup, EndReason::NotInBackup]
    );
    assert_eq!([&paused, &resumed].map(|it| new.current(it).snapshot), pauses);
    assert_eq!(new.current(&resumed).last_move.unwrap().cause, Cause::Lost);
    assert_eq!(new.resume(&paused, Contents::Everything).unwrap().worker, name("b"));
    assert_eq!(new.rollback(&paused, Some(called("kept"))).unwrap().snapshot, kept);

    assert!(!new.catalog.may_collect());
    is_invalid(new.apply(Command::Retire { region: ClusterId([3; 16]) }).result, "not from");
    is_invalid(new.apply(Command::Retire { region: OLD }).result, "cluster backup");
    new.commit(Command::Backup { id: BACKUP, now: new.now() });
    new.commit(Command::Retire { region: OLD });
    assert!(new.catalog.may_collect());
}

fn restored_from(old: &Region, cluster: ClusterId) -> Region {
    let mut new = region(cluster, "b");
    let rows = old.catalog.rows().collect();
    new.commit(Command::Restore { backup: BACKUP, rows, now: old.now() });
    new.commit(Command::Backup { id: BACKUP, now: old.now() });
    new
}

#[test]
fn retiring_a_region_does_not_retire_the_one_that_it_was_restored_from() {
    let drill = ClusterId([2; 16]);
    let mut last = restored_from(&restored_from(&region(OLD, "a"), drill), ClusterId([3; 16]));
    last.commit(Command::Retire { region: drill });
    assert!(!last.catalog.may_collect());
    last.commit(Command::Retire { region: OLD });
    assert!(last.catalog.may_collect());
}

#[test]
fn an_undo_does_not_make_a_restored_sandbox_look_newer_than_it_is() {
    let mut old = region(OLD, "a");
    let sandbox = old.create_under(Policy { checkpoints: 1, ..Policy::default() });
    old.pause(&sandbox);
    old.resume(&sandbox, Contents::Everything).unwrap();
    let resumed_at = old.now();
    old.wait(MINUTE / 2);
    old.checkpoint(&sandbox).unwrap();
    old.rollback(&sandbox, None).unwrap();
    let restored = restored_from(&old, ClusterId([2; 16])).current(&sandbox);
    assert_eq!(restored.last_move.unwrap().restored_to, Some(resumed_at));
}

fn recover(region: &mut Region, step: RecoveryStep) -> Result<(), Rejection> {
    region.apply(Command::Recovery { step, now: region.now() }).result
}

fn stage(region: &mut Region, attempt: u64, number: u32, rows: &[Row]) -> Result<(), Rejection> {
    recover(region, RecoveryStep::Stage(Staged { attempt, number, rows: rows.to_vec() }.into()))
}

#[test]
fn a_restore_in_pieces_changes_nothing_until_it_has_all_those_of_one_attempt() {
    let mut old = region(OLD, "a");
    let sandbox = old.create_under(Policy::default());
    old.pause(&sandbox);
    let rows: Vec<_> = old.catalog.rows().collect();
    let (first, second) = rows.split_at(3);
    let restore = |attempt| RecoveryStep::Restore { backup: BACKUP, attempt, pieces: 2 };

    let mut new = region(ClusterId([2; 16]), "b");
    stage(&mut new, 1, 0, first).unwrap();
    assert!(matches!(recover(&mut new, restore(1)), Err(Rejection::Conflict(_))));
    stage(&mut new, 2, 0, first).unwrap();
    assert!(matches!(stage(&mut new, 1, 1, second), Err(Rejection::Conflict(_))));
    recover(&mut new, RecoveryStep::Unstage { attempt: 1 }).unwrap();
    stage(&mut new, 2, 1, second).unwrap();
    assert!(new.catalog.is_unused());

    // A node that starts from a Raft snapshot rebuilds its catalog like this.
    new.catalog = new.catalog.rows().collect();
    for _ in 0..2 {
        recover(&mut new, restore(2)).unwrap();
    }
    invariants::check(&new.catalog);
    assert!(new.current(&sandbox).is_paused());
    assert_eq!(new.catalog.staged_attempt(), None);
}

#[test]
fn an_automatic_backup_stops_no_restore_and_only_a_whole_one_from_after_it_allows_retiring() {
    let back_up = |region: &mut Region| {
        recover(region, RecoveryStep::BeginBackup { id: BACKUP, automatic: true }).unwrap();
        RecoveryStep::FinishBackup { id: BACKUP, revision: Revision(region.revision), objects: 2 }
    };
    let mut new = region(ClusterId([2; 16]), "b");
    let finish = back_up(&mut new);
    recover(&mut new, finish).unwrap();
    let rows = region(OLD, "a").catalog.rows().collect();
    new.commit(Command::Restore { backup: BACKUP, rows, now: new.now() });
    let finish = back_up(&mut new);
    is_invalid(new.apply(Command::Retire { region: OLD }).result, "cluster backup");
    recover(&mut new, finish).unwrap();
    assert_eq!(new.catalog.backup(BACKUP).unwrap().objects, []);
    new.commit(Command::Retire { region: OLD });
}
