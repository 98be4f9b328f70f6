//! Checks the encoding against the bytes in `tests/fixtures`, which never change.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Debug;

use forkyard_catalog::*;
use forkyard_model::{
    Actor, BackupId, BuildId, ClusterId, Encryption, Incarnation, KeyRef, LayerId, LayerUse,
    RequestId, Revision, Sealed, SealingKeyId, Shape, Size, SnapshotId, TeamName, Trace,
    UnixMillis, WorkerName,
};
use serde::de::IgnoredAny;

use super::history::{histories, replay};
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
    if lines != fixture {
        let written = std::env::temp_dir().join(file);
        std::fs::write(&written, lines).unwrap();
        panic!("{file} differs from what is now written, which is in {}", written.display());
    }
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

fn commands() -> Vec<Command> {
    histories().concat().into_iter().map(|proposal| proposal.command).collect()
}

/// The rows that the histories leave, and a level row, which none of them writes.
fn rows() -> Vec<Row> {
    histories().iter().flat_map(|history| replay(history)).chain([Row::Level(2)]).collect()
}

/// The commands of a backup and of a restore in pieces, cut short so that both leave rows.
fn recovery() -> Vec<Command> {
    let id = BackupId([1; 16]);
    let now = UnixMillis(1000);
    let stage = |attempt| {
        let rows = vec![Row::Cluster(ClusterId([2; 16]))];
        RecoveryStep::Stage(Staged { attempt, number: 0, rows }.into())
    };
    let steps = [
        stage(5),
        RecoveryStep::Unstage { attempt: 5 },
        stage(6),
        RecoveryStep::Restore { backup: BackupId([3; 16]), attempt: 6, pieces: 1 },
        RecoveryStep::BeginBackup { id, automatic: true },
        RecoveryStep::FinishBackup { id, revision: Revision(5), objects: 7 },
        stage(7),
    ];
    steps.map(|step| Command::Recovery { step, now }).into()
}

#[test]
fn backups_and_restores_in_pieces_keep_their_bytes() {
    check_plain("v2-recovery-commands.hex", &recovery());
    check_plain("v2-recovery-rows.hex", &replay(&recovery()));
}

/// Commands that choose a first key, make a choice that comes too late, and choose a second key.
fn encryption() -> Vec<Command> {
    let choose = |key, replaces: Option<u8>| Command::ChooseKey {
        key: SealingKeyId([key; 4]),
        replaces: replaces.map(|it| SealingKeyId([it; 4])),
    };
    vec![Command::RaiseLevel { level: 2 }, choose(1, None), choose(2, None), choose(3, Some(1))]
}

#[test]
fn keys_and_sealed_commands_keep_their_bytes() {
    check_plain("v2-encryption-commands.hex", &encryption());
    let chosen = Encryption { key: SealingKeyId([3; 4]), has_plaintext: false };
    assert!(replay(&encryption()).contains(&Row::Encryption(chosen)));
    let stored = rows().into_iter().filter(|row| matches!(row, Row::Level(_) | Row::Snapshot(_)));
    let mut upgraded: Catalog = stored.collect();
    for command in encryption() {
        upgraded.apply(Revision(1), command).result.unwrap();
    }
    assert_eq!(upgraded.encryption(), Some(Encryption { has_plaintext: true, ..chosen }));

    let sealed = Some(Sealed(vec![1, 2, 3]));
    let snapshot = SnapshotId([4; 16]);
    let at = UnixMillis(5);
    let label = String::new();
    let checkpoint = Checkpoint { snapshot, at, label, sealed_label: sealed.clone() };
    let failure = BuildFailure { step: None, message: String::new(), sealed_message: sealed };
    check_plain("v2-encryption-rows.hex", &[(Row::Encryption(chosen), checkpoint, failure)]);
}

fn checkpoints() -> Vec<Command> {
    use CheckpointChange::*;
    let snapshot = SnapshotId([4; 16]);
    let sealed_label = Some(Sealed(vec![1, 2, 3]));
    let checkpoint = Checkpoint { snapshot, at: UnixMillis(5), label: String::new(), sealed_label };
    [Propose(checkpoint), Confirm(snapshot), Withdraw(snapshot)]
        .map(|change| Command::Checkpoint { id: "a".parse().unwrap(), change })
        .into()
}

#[test]
fn changes_to_checkpoints_keep_their_bytes() {
    check_plain("v2-checkpoint-commands.hex", &checkpoints());
}

fn unconfirmed() -> Vec<Command> {
    let id = || "a".parse().unwrap();
    let epoch = forkyard_model::Epoch(2);
    vec![Command::MarkUnconfirmed { id: id(), epoch }, Command::ConfirmRun { id: id(), epoch }]
}

#[test]
fn the_mark_of_an_unconfirmed_start_keeps_its_bytes() {
    check_plain("v2-unconfirmed-commands.hex", &unconfirmed());
}

/// A variant's row in each state, and the commands that carry a size.
fn sizes() -> (Vec<Row>, Vec<Command>) {
    let shape = Shape { vcpus: 2, memory_mib: 1024, disk_mib: 8192 };
    let id = VariantId { source: SnapshotId([1; 16]), shape };
    let snapshot = SnapshotId([2; 16]);
    let build = BuildId::from_bytes([3; 16]);
    let now = UnixMillis(4);
    let failure = BuildFailure { step: None, message: "exit 1".into(), sealed_message: None };
    let states = [
        VariantState::Making { build, until: now },
        VariantState::Ready(snapshot),
        VariantState::Failed { build, failure, until: now },
    ];
    let row = |state| Row::Variant(Variant { team: TeamName::default(), id, state, used_at: now });
    let changes = [
        TemplateChange::MakeVariant { from: "app".parse().unwrap(), id, build },
        TemplateChange::EndVariant { id, build, outcome: Some(Ok(snapshot)) },
    ];
    let changes =
        changes.map(|change| Command::Template { team: TeamName::default(), change, now });
    let mut resume = commands().into_iter().find(|it| it.name() == "resume").unwrap();
    if let Command::Resume { shape: new, .. } = &mut resume {
        *new = Some(shape);
    }
    (states.map(row).into(), changes.into_iter().chain([resume]).collect())
}

#[test]
fn variants_and_sizes_keep_their_bytes() {
    let (rows, commands) = sizes();
    let size = Size { disk_mib: Some(8192), may_boot: true, ..Size::default() };
    check_plain("v2-sizes.hex", &[(rows, commands, size)]);
}

#[test]
fn narrowed_holds_keep_their_bytes() {
    let snapshot = SnapshotId([4; 16]);
    let worker: WorkerName = "a".parse().unwrap();
    let layers = vec![LayerUse { id: LayerId { snapshot, part: 1 }, stored_bytes: 2 }];
    let release = Command::Release {
        worker: worker.clone(),
        incarnation: Incarnation([3; 16]),
        snapshots: vec![snapshot],
        except: layers.clone(),
    };
    let team = Some(TeamName::default());
    let hold = Hold { snapshot, worker, since: Revision(5), team, layers, narrowed: true };
    check_plain("v2-holds.hex", &[(release, Row::Hold(hold))]);
}

/// The stored names of the variants of an enum that are not among `values`.
fn missing<T: Serialize + DeserializeOwned + Debug>(values: &[T]) -> Vec<String> {
    let refusal = decode::<T>("", &encode(&"?").unwrap()).unwrap_err().to_string();
    let variants = refusal.split_once("expected one of").unwrap().1.split('`').skip(1).step_by(2);
    let name = |value: &T| {
        let bytes = encode(value).unwrap();
        match decode::<BTreeMap<String, IgnoredAny>>("", &bytes) {
            Ok(variant) => variant.into_keys().next().unwrap(),
            Err(_) => decode::<String>("a unit variant", &bytes).unwrap(),
        }
    };
    let present: BTreeSet<_> = values.iter().map(name).collect();
    variants.filter(|variant| !present.contains(*variant)).map(String::from).collect()
}

#[test]
fn the_fixtures_have_every_command_and_every_row() {
    let commands = [commands(), recovery(), encryption(), unconfirmed(), checkpoints()].concat();
    let rows = [rows(), replay(&recovery()), replay(&encryption()), sizes().0].concat();
    assert_eq!([missing(&commands), missing(&rows)].concat(), [""; 0]);
    assert_eq!(missing(&[Cause::Drain]), ["Failover", "Lost"]);
}

#[test]
fn commands_keep_their_bytes() {
    let encode = |proposal: &Proposal| {
        let payload = EntryPayload::Normal(proposal.clone());
        encode_entry(&raft_types::Entry { log_id: AT.into(), payload })
    };
    check("v1-commands.hex", &histories().concat(), encode, |bytes| match decode_entry(bytes)? {
        raft_types::Entry { log_id, payload: EntryPayload::Normal(proposal) } => {
            assert_eq!(log_id, AT.into());
            Ok(proposal)
        }
        other => panic!("{other:?} is not a command"),
    });
}

#[test]
fn a_proposal_with_an_actor_and_a_trace_is_stored_with_the_trace_outermost() {
    #[derive(Serialize)]
    enum Stored {
        Traced { trace: Trace, command: Box<Stored> },
        By { actor: Actor, now: UnixMillis, command: Box<Command> },
    }
    let trace = Trace { request: RequestId([1; 16]), span: 2 };
    let actor = Actor { key: KeyRef::Config(3), team: None };
    let now = UnixMillis(4);
    let command = Command::RaiseLevel { level: 2 };
    let by = Stored::By { actor: actor.clone(), now, command: command.clone().into() };
    let bytes = encode(&Stored::Traced { trace, command: by.into() }).unwrap();

    let proposal =
        Proposal { audit: Some(Attribution { actor, at: now }), trace: Some(trace), command };
    assert_eq!(encode(&proposal).unwrap(), bytes);
    assert_eq!(decode::<Proposal>("a proposal", &bytes).unwrap(), proposal);
}

#[test]
fn commands_keep_their_names_in_metrics() {
    let names: BTreeSet<_> = commands().iter().map(Command::name).collect();
    assert!(names.is_superset(&["claim", "claim_blob", "fork", "write_off"].into()), "{names:?}");
}

#[test]
fn rafts_own_entries_keep_their_bytes() {
    let encode = |members: &Option<Members>| {
        let membership = members.clone().map(|members| EntryPayload::Membership(members.into()));
        let payload = membership.unwrap_or(EntryPayload::Blank);
        encode_entry(&raft_types::Entry { log_id: AT.into(), payload })
    };
    check("v1-raft-entries.hex", &[None, Some(members())], encode, |bytes| {
        Ok(match decode_entry(bytes)?.payload {
            EntryPayload::Blank => None,
            EntryPayload::Membership(membership) => Some((&membership).into()),
            other => panic!("{other:?} is not Raft's own"),
        })
    });
}

/// The rows come from applying the commands, so this test also pins what the commands mean.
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
    check_plain("v1-owner.hex", &[Owner { node: 1 }]);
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
    let entry =
        raft_types::Entry { log_id: AT.into(), payload: EntryPayload::Normal(create.into()) };
    let printed = format!("{entry} {entry:?}");
    assert!(printed.contains("create") && !printed.contains('É'), "{printed}");
}
