//! Holds version 1 to the bytes in `tests/fixtures`, which never change.

use std::collections::BTreeSet;
use std::fmt::Debug;

use forkyard_catalog::*;
use forkyard_model::*;

use super::history::commands;
use super::*;

const AT: Position = Position { term: 2, node: 3, index: 300 };

/// Each line of a fixture is a value in hex.
fn check<T: PartialEq + Debug>(
    file: &str,
    values: &[T],
    encode: impl Fn(&T) -> io::Result<Vec<u8>>,
    decode: impl Fn(&[u8]) -> io::Result<T>,
) {
    let path = format!("{}/tests/fixtures/{file}", env!("CARGO_MANIFEST_DIR"));
    let lines: String = values.iter().map(|v| hex::encode(encode(v).unwrap()) + "\n").collect();
    let fixture = std::fs::read_to_string(path).unwrap();
    assert!(lines == fixture, "{file} differs from what is now written:\n{lines}");
    for (line, value) in fixture.lines().zip(values) {
        assert_eq!(&decode(&hex::decode(line).unwrap()).unwrap(), value);
    }
}

fn check_plain<T: Serialize + DeserializeOwned + PartialEq + Debug>(file: &str, values: &[T]) {
    check(file, values, encode, |bytes| decode(file, bytes));
}

fn members() -> Members {
    Members { voters: vec![[1, 2, 3].into()], learners: [4].into() }
}

fn rows() -> Vec<Row> {
    let mut catalog = Catalog::default();
    for (index, command) in (1..).zip(commands()) {
        assert_eq!(catalog.apply(Revision(index), command).result, Ok(()), "entry {index}");
    }
    catalog.rows().collect()
}

#[test]
fn commands_keep_their_bytes() {
    let names: BTreeSet<_> = commands().into_iter().map(|c| Proposal(c).name()).collect();
    assert_eq!(names.len(), 21);
    let encode = |command: &Command| {
        let payload = EntryPayload::Normal(Proposal(command.clone()));
        encode_entry(&raft::Entry { log_id: AT.into(), payload })
    };
    check("v1-commands.hex", &commands(), encode, |bytes| match decode_entry(bytes)? {
        raft::Entry { log_id, payload: EntryPayload::Normal(Proposal(command)) } => {
            assert_eq!(log_id, AT.into());
            Ok(command)
        }
        other => panic!("{other:?} is not a command"),
    });
}

#[test]
fn rafts_own_entries_keep_their_bytes() {
    let encode = |members: &Option<Members>| {
        let membership = members.clone().map(|members| EntryPayload::Membership(members.into()));
        let payload = membership.unwrap_or(EntryPayload::Blank);
        encode_entry(&raft::Entry { log_id: AT.into(), payload })
    };
    check("v1-raft-entries.hex", &[None, Some(members())], encode, |bytes| {
        Ok(match decode_entry(bytes)?.payload {
            EntryPayload::Blank => None,
            EntryPayload::Membership(membership) => Some((&membership).into()),
            other => panic!("{other:?} is not Raft's own"),
        })
    });
}

/// The rows come from applying the commands, so this also holds those to their meaning.
#[test]
fn rows_keep_their_bytes() {
    check_plain("v1-rows.hex", &rows());
}

#[test]
fn rafts_snapshot_keeps_its_bytes() {
    check_plain("v1-snapshot-rows.hex", &[rows()]);
    let members_at = Some(Position { term: 0, node: 1, index: 0 });
    check_plain(
        "v1-snapshot.hex",
        &[Progress { applied: Some(AT), members_at, members: members() }],
    );
}

#[test]
fn slots_keep_their_bytes() {
    check_plain("v1-owner.hex", &[Owner { node: 1, peers: [1, 2, 3].into() }]);
    check_plain("v1-vote.hex", &[Vote { term: 2, node: 3, committed: true }]);
    check_plain("v1-position.hex", &[None, Some(AT)]);
}

#[test]
fn an_unknown_version_or_command_is_an_error_that_names_the_cure() {
    let mut newer = encode(&Entry { at: AT, payload: Payload::<()>::Blank }).unwrap();
    newer[0] = 2;
    let unknown = encode(&Entry { at: AT, payload: Payload::Command("Teleport") }).unwrap();
    for (bytes, cause) in [(newer, "version 2"), (unknown, "Teleport"), (vec![], "empty")] {
        let error = decode_entry(&bytes).unwrap_err().to_string();
        assert!(error.contains(cause) && error.contains("upgrade"), "{error}");
    }
}

#[test]
fn an_entry_prints_without_its_environment() {
    let create = commands().into_iter().find(|c| matches!(c, Command::Create { .. })).unwrap();
    let entry = raft::Entry { log_id: AT.into(), payload: EntryPayload::Normal(Proposal(create)) };
    let printed = format!("{entry} {entry:?}");
    assert!(printed.contains("create") && !printed.contains('é'), "{printed}");
}
