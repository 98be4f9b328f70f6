//! Requests that wait for room on a real leader.

use std::time::Duration;

use forkyard_catalog::{EndReason, Rejection};
use forkyard_model::Placement;
use forkyard_rpc::control::*;

use crate::harness::*;

fn turn_of(create: &Create, patience: Duration) -> AwaitTurn {
    AwaitTurn { request: create.room_request(), waited: Duration::ZERO, patience }
}

#[tokio::test]
async fn a_waiting_request_is_called_when_room_appears_and_the_room_is_kept_for_it() {
    let nodes = Nodes::start(1, 1000);
    nodes.worker("w", 1).await;
    let first = nodes.create(1).await.remove(0);
    let waiting = create();
    let brief = turn_of(&waiting, Duration::from_millis(100));
    assert_eq!(nodes.client.await_turn(brief).await.unwrap(), Turn::Never);
    let request = fork(&first, 2, Placement::Auto).room_request().unwrap();
    let too_wide = AwaitTurn { request, ..turn_of(&waiting, HOUR) };
    assert_eq!(nodes.client.await_turn(too_wide).await.unwrap(), Turn::Never);

    let kill = End { id: first.id, epoch: None, reason: EndReason::Killed { request: 1 } };
    let (turn, killed) =
        tokio::join!(nodes.client.await_turn(turn_of(&waiting, HOUR)), nodes.client.end(kill));
    killed.unwrap();
    assert_eq!(turn.unwrap(), Turn::Now);
    assert!(nodes.list().await.is_empty(), "the queue commits nothing");
    let refusal = rejection(nodes.client.create(create()).await);
    assert!(matches!(&refusal, Rejection::NoCapacity(why) if why.contains("waited")), "{refusal}");
    nodes.client.create(waiting).await.unwrap();
}
