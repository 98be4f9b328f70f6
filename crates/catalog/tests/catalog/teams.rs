//! What teams cannot see of each other, their secrets, and the audit log.

use std::sync::Arc;

use forkyard_catalog::Rejection::{Conflict, UnknownSandbox, UnknownSnapshot, UnknownTeam};
use forkyard_catalog::*;
use forkyard_model::Placement::Auto;
use forkyard_model::limits::{MAX_EVENTS, MAX_TEAM_EVENTS};
use forkyard_model::*;

use crate::region::*;

const TOKEN: SecretRef = SecretRef([1; 16]);

fn secret(team: &TeamName, version: u32) -> Command {
    let secret = Secret {
        team: team.clone(),
        name: "token".parse().unwrap(),
        id: SecretId([1; 16]),
        reference: TOKEN,
        placeholder: None,
        value: Sealed(format!("{team} {version}").into()),
        version,
        metadata: [].into(),
        created_at: UnixMillis(0),
        updated_at: UnixMillis(0),
    };
    Command::PutSecret { secret: secret.into() }
}

fn by(team: &TeamName, command: Command) -> Proposal {
    let actor = Actor { key: KeyRef::Config(1), team: Some(team.clone()) };
    Proposal { audit: Some(Attribution { actor, at: UnixMillis(0) }), trace: None, command }
}

fn actions(catalog: &Catalog, team: Option<&TeamName>) -> Vec<String> {
    catalog
        .events(team, u64::MAX, usize::MAX)
        .iter()
        .map(|it| it.audit_action.action.clone())
        .collect()
}

#[test]
fn another_teams_things_are_as_if_they_never_were_and_its_names_are_free() {
    let mut region = Region::even(&["a"], 8);
    let theirs = region.create(Auto).unwrap();
    let their_snapshot = region.keep(&theirs, "saved");
    region.act_as("red", Quotas::default());
    let own = region.create(Auto).unwrap();
    let red = region.team.clone();

    assert_eq!(region.fork(&theirs, 1, Auto), Err(UnknownSandbox(theirs.id.clone())));
    assert_eq!(
        region.catalog.family(&red, Some(&theirs.id)),
        Err(UnknownSandbox(theirs.id.clone()))
    );
    for name in ["saved".to_owned(), their_snapshot.to_string()] {
        let unknown = Some(UnknownSnapshot(name.clone()));
        let child = [region.new_sandbox()];
        assert_eq!(region.fork_from(Source::Named(called(&name)), &child, Auto).err(), unknown);
        assert_eq!(region.rollback(&own, Some(called(&name))).err(), unknown);
        assert_eq!(region.delete(&name).err(), unknown);
        assert!(region.create_from(&name, Spec::default(), Auto).is_err());
        let filter =
            SnapshotFilter { team: red.clone(), name: Some(called(&name)), ..Default::default() };
        assert!(region.catalog.list_snapshots(&filter, 10).rows.is_empty());
    }
    let own_snapshot = region.keep(&own, "saved");
    for (team, sandbox, snapshot) in
        [(red, own, own_snapshot), (TeamName::default(), theirs, their_snapshot)]
    {
        let filter = Filter { team: Some(team.clone()), ..Filter::default() };
        assert!(region.catalog.list(&filter, 10).rows.iter().map(|it| &it.id).eq([&sandbox.id]));
        let family = region.catalog.family(&team, None).unwrap().sandboxes;
        assert!(family.iter().map(|it| &it.id).eq([&sandbox.id]));
        for name in [None, Some(called("saved"))] {
            let filter = SnapshotFilter { team: team.clone(), name, ..SnapshotFilter::default() };
            assert!(
                region
                    .catalog
                    .list_snapshots(&filter, 10)
                    .rows
                    .iter()
                    .map(|it| it.id)
                    .eq([snapshot])
            );
        }
    }
}

#[test]
fn a_run_is_told_of_each_change_to_its_own_teams_secret() {
    let mut region = Region::even(&["a"], 2);
    let header = HeaderRule { name: "key".into(), value: Sealed(vec![]), secrets: [TOKEN].into() };
    let rules = [("a.test".parse().unwrap(), vec![header])].into();
    let spec =
        Spec { network: Arc::new(Network { rules, ..Network::default() }), ..Spec::default() };
    let team = region.create_from("base", spec, Auto).unwrap().team;
    region.act_as("red", Quotas::default());
    let mut known = region.assignment("a");
    region.commit(secret(&region.team, 1));
    assert_eq!(region.assignment("a"), known);

    let delete = Command::DeleteSecret { team: team.clone(), id: SecretId([1; 16]) };
    for (command, value) in [
        (secret(&team, 1), Some("default 1")),
        (secret(&team, 2), Some("default 2")),
        (delete, None),
    ] {
        region.commit(command);
        let now = region.assignment("a");
        let old = &known.runs[0].egress;
        let new = &now.runs[0].egress;
        assert!(now.revision > known.revision && new.revision > old.revision);
        assert_eq!(new.secrets.get(&TOKEN), value.map(|it| Sealed(it.into())).as_ref());
        known = now;
        // Only the version after the stored one is accepted.
        assert!(matches!(region.apply(secret(&team, 4)).result, Err(Conflict(_))));
    }
}

#[test]
fn a_team_that_is_made_again_finds_nothing_of_the_one_before() {
    let mut region = Region::even(&["a"], 2);
    region.act_as("blue", Quotas::default());
    let sandbox = region.create(Auto).unwrap();
    let blue = region.team.clone();
    region.commit(by(&blue, secret(&blue, 1)));
    let delete = Command::DeleteTeam { name: blue.clone() };
    assert!(matches!(region.apply(delete.clone()).result, Err(Conflict(_))));
    region.kill(&sandbox);
    region.commit(delete);
    assert_eq!(region.create(Auto), Err(UnknownTeam(blue.clone())));

    region.act_as("blue", Quotas::default());
    assert!(region.catalog.check_owner(&blue, &sandbox.id).is_err());
    assert_eq!(region.catalog.secrets(&blue).count(), 0);
    assert_eq!(actions(&region.catalog, Some(&blue)), [""; 0]);
    assert_eq!(actions(&region.catalog, None), ["secret.create"]);
}

#[test]
fn a_change_is_written_once_and_busy_teams_push_out_only_their_own() {
    let mut region = Region::even(&["a"], 1);
    let quiet = TeamName::default();
    region.commit(by(&quiet, secret(&quiet, 1)));
    region.commit(by(&quiet, secret(&quiet, 1)));
    assert!(region.apply(by(&quiet, secret(&quiet, 7))).result.is_err());

    let busy: Vec<TeamName> =
        (0..MAX_EVENTS / MAX_TEAM_EVENTS).map(|n| n.to_string().parse().unwrap()).collect();
    let mut catalog = region.catalog;
    for (index, team) in busy.iter().enumerate() {
        catalog
            .apply(Revision(0), Command::PutTeam { name: team.clone(), quotas: Quotas::default() });
        for version in 1..=MAX_TEAM_EVENTS as u32 + 1 {
            catalog.apply(Revision(0), by(team, secret(team, version))).result.unwrap();
        }
        assert!(index > 0 || actions(&catalog, Some(team)) == ["secret.update"; MAX_TEAM_EVENTS]);
    }
    assert_eq!(catalog.events(None, u64::MAX, usize::MAX).len(), MAX_EVENTS);
    assert_eq!(actions(&catalog, Some(&quiet)), ["secret.create"]);
}

#[test]
fn a_restore_brings_back_teams_secrets_and_the_audit_log_but_never_among_other_teams() {
    let mut old = Region::even(&["a"], 1);
    old.commit(Command::Found { cluster: ClusterId([1; 16]) });
    old.act_as("blue", Quotas { vcpus: Some(3), ..Quotas::default() });
    let blue = old.team.clone();
    old.commit(by(&blue, secret(&blue, 1)));
    let rows = old.catalog.rows().collect();
    let restore = Command::Restore { backup: BackupId([1; 16]), rows, now: old.now() };

    let mut used = Region::default();
    used.act_as("blue", Quotas::default());
    is_invalid(used.apply(restore.clone()).result, "only into a new region");
    let mut new = Region::default();
    new.commit(restore);
    assert_eq!(new.catalog.team(&blue), old.catalog.team(&blue));
    assert!(new.catalog.secrets(&blue).eq(old.catalog.secrets(&blue)));
    assert_eq!(actions(&new.catalog, Some(&blue)), ["secret.create"]);
}
