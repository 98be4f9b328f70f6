//! Checks every request and reply between nodes, and to the pager, against the fixtures.

use forkyard_fixtures::{Message, check_current, check_understood};

use crate::{certificates, control, lender, operator, pager, raft, sealing, worker};

fn messages() -> Vec<Message> {
    let services = [
        control::messages::all(),
        raft::messages::all(),
        operator::messages::all(),
        certificates::messages::all(),
        sealing::messages::all(),
        worker::messages::all(),
        lender::messages::all(),
        pager::messages::all(),
    ];
    services.into_iter().flatten().collect()
}

#[test]
fn the_first_releases_messages_are_understood() {
    check_understood(&messages(), "tests/fixtures/v1.messages").unwrap();
}

#[test]
fn this_builds_messages_keep_their_bytes() {
    check_current(&messages(), "tests/fixtures/v2.messages").unwrap();
}
