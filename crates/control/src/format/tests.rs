//! Holds version 1 to the bytes in `tests/fixtures`, which never change.

use std::collections::BTreeSet;
use std::fmt::Debug;
use std::sync::Arc;

use forkyard_catalog::*;
use forkyard_model::*;

use super::*;

const AT: Position = Position { term: 2, node: 3, index: 300 };
const NOW: UnixMillis = UnixMillis(1_700_000_000_000);
const DEADLINE: UnixMillis = UnixMillis(1_700_000_300_000);
const SHAPE: Shape = Shape { vcpus: 1, memory_mib: 512, disk_mib: 4096 };
const INCARNATION: Incarnation = Incarnation([2; 16]);
const BASE: SnapshotId = SnapshotId([3; 16]);
const FORKED: SnapshotId = SnapshotId([4; 16]);

/// Each line of a fixture is a value in hex.
fn check<T: PartialEq + Debug>(
    file: &str,
    values: &[T],
    encode: impl Fn(&T) -> io::Result<Vec<u8>>,
    decode: impl Fn(&[u8]) -> io::Result<T>,
) {
    let path = format!("{}/tests/fixtures/{file}", env!("CARGO_MANIFEST_DIR"));
    let fixture = std::fs::read_to_string(path).unwrap();
    assert_eq!(fixture.lines().count(), values.len());
    for (line, value) in fixture.lines().zip(values) {
        assert_eq!(&decode(&hex::decode(line).unwrap()).unwrap(), value);
        assert_eq!(hex::encode(encode(value).unwrap()), line, "{value:?}");
    }
}

fn check_plain<T: Serialize + DeserializeOwned + PartialEq + Debug>(file: &str, values: &[T]) {
    check(file, values, encode, |bytes| decode(file, bytes));
}

fn id(text: &str) -> SandboxId {
    text.parse().unwrap()
}

fn worker() -> WorkerName {
    "worker-1".parse().unwrap()
}

fn layers() -> Vec<LayerUse> {
    vec![LayerUse { id: LayerId { snapshot: BASE, part: 1 }, stored_bytes: 70_000 }]
}

fn members() -> Members {
    Members { voters: vec![[1, 2, 3].into()], learners: [4].into() }
}

/// A history that uses every command, and leaves every kind of row and of ending.
fn commands() -> Vec<Command> {
    let child = |name, worker| Child { id: id(name), token: TokenDigest::of(b"token"), worker };
    let other: WorkerName = "worker-2".parse().unwrap();
    let offer = |name, accelerator| Offer {
        name,
        incarnation: INCARNATION,
        addresses: Addresses { rpc: "w:1".into(), proxy: "w:2".into() },
        capacity: Resources { vcpus: 8, memory_mib: 8192 },
        compat: Compat {
            vmm: "qemu".into(),
            vmm_version: "10.0".into(),
            accelerator,
            cpu_class: "qemu64".into(),
        },
    };
    let spec = Spec {
        metadata: [("k".into(), "v".into())].into(),
        env: [("A".into(), "é".into())].into(),
    };
    let end = |name, epoch, reason| Command::End { id: id(name), epoch, reason };
    let mut children = ["b", "c", "d", "e", "f"].map(|name| child(name, worker())).to_vec();
    children.push(child("g", other.clone()));
    vec![
        Command::Found { cluster: ClusterId([1; 16]) },
        Command::Register(offer(worker(), Accelerator::Tcg)),
        Command::Register(offer(other.clone(), Accelerator::Tcg)),
        Command::Register(offer("worker-3".parse().unwrap(), Accelerator::Kvm)),
        Command::AddTemplate {
            name: TemplateName::base(),
            worker: worker(),
            incarnation: INCARNATION,
            snapshot: BASE,
            shape: SHAPE,
            layers: layers(),
        },
        Command::Create {
            child: child("a", other.clone()),
            template: TemplateName::base(),
            snapshot: BASE,
            spec: Arc::new(spec),
            now: NOW,
            deadline: DEADLINE,
        },
        Command::Replace { id: id("a"), epoch: Epoch::FIRST, worker: worker() },
        Command::Fork { parent: id("a"), snapshot: FORKED, children, now: NOW, deadline: DEADLINE },
        Command::Abandon { snapshot: FORKED, incarnation: INCARNATION, reason: "full".into() },
        Command::Publish { snapshot: FORKED, incarnation: INCARNATION, layers: layers() },
        Command::SetDeadline { id: id("b"), deadline: NOW, only_later: false },
        Command::Expire { now: NOW },
        end("c", None, EndReason::Killed { request: 7 }),
        end("d", Some(Epoch::FIRST), EndReason::WorkerRestarted(worker())),
        Command::Verdict { worker: other, incarnation: INCARNATION, silent: true },
    ]
}

fn rows() -> Vec<Row> {
    let mut catalog = Catalog::default();
    for (index, command) in (1..).zip(commands()) {
        catalog.apply(Revision(index), command);
    }
    catalog.rows().collect()
}

#[test]
fn commands_keep_their_bytes() {
    let names: BTreeSet<_> = commands().into_iter().map(|c| Proposal(c).name()).collect();
    assert_eq!(names.len(), 12);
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
fn rows_and_rafts_snapshot_keep_their_bytes() {
    check_plain("v1-rows.hex", &rows());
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
