//! Checks the messages inside Raft's envelopes against their fixtures.

use forkyard_fixtures::{Message, check_current, check_understood};

use super::*;
use crate::raft::transfer::{Part, SnapshotHeader};

fn messages() -> Vec<Message> {
    vec![
        Message::of::<Addressed<Append>>("append.request"),
        Message::of::<Appended>("append.reply"),
        Message::of::<Addressed<RequestVote>>("vote.request"),
        Message::of::<VoteReply>("vote.reply"),
        Message::of::<Addressed<Handover>>("hand_over.request"),
        Message::of::<Addressed<Install>>("snapshot.request"),
        Message::of::<Vote>("snapshot.reply"),
    ]
}

#[test]
fn the_first_releases_messages_are_understood() {
    check_understood(&messages(), "tests/fixtures/v1-raft.messages").unwrap();
}

#[test]
fn a_snapshots_stream_keeps_its_bytes() {
    let messages = [
        Message::of::<Addressed<SnapshotHeader>>("snapshot_stream.opening"),
        Message::of::<Part>("snapshot_stream.part"),
    ];
    check_current(&messages, "tests/fixtures/v2-raft-stream.messages").unwrap();
}

#[test]
fn an_append_of_large_entries_holds_and_acknowledges_only_the_first_few() {
    let at = |index| Position { term: 1, node: 1, index }.into();
    let entry = |index| {
        let address = Some("a".repeat(APPEND_BYTES / 2));
        let command = forkyard_catalog::Command::SetControl { id: 1, address };
        let payload = openraft::EntryPayload::Normal(command.into());
        crate::raft_types::Entry { log_id: at(index), payload }
    };
    let mut request = AppendEntriesRequest {
        vote: Vote { term: 1, node: 1, committed: true }.into(),
        prev_log_id: Some(at(0)),
        entries: (1..5).map(entry).collect(),
        leader_commit: None,
    };
    assert_eq!(Append::take_prefix(&mut request).unwrap().entries.len(), 2);
    assert_eq!(Appended::All.into_result(&request).unwrap(), Ok(Some(at(2))));
}
