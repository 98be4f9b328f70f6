//! Calls that are made for a team: their audit events, and what they cannot reach.

use forkyard_catalog::{Filter, Rejection};
use forkyard_model::{Actor, KeyRef, Placement, Quotas};
use forkyard_rpc::control::*;

use crate::harness::*;

#[tokio::test]
async fn a_call_for_a_team_is_one_commit_with_its_event_and_reaches_nothing_else() {
    let nodes = Nodes::start(1, 10_000);
    nodes.worker("w", 8).await;
    let as_team =
        |team| nodes.client.acting_for(Some(Actor { key: KeyRef::Config(1), team: Some(team) }));
    let name: TeamName = "red".parse().unwrap();
    nodes.client.put_team(PutTeam { name: name.clone(), quotas: Quotas::default() }).await.unwrap();
    let own = as_team(TeamName::default());
    let red = as_team(name.clone());

    let first = own.create(create()).await.unwrap();
    let children = own.fork(fork(&first.sandbox, 3, Placement::Auto)).await.unwrap();
    let last = own.create(create()).await.unwrap();
    assert_eq!((children.len(), last.revision.0), (3, first.revision.0 + 2));
    let log = ListEvents { team: Some(TeamName::default()), before: None, limit: 10 };
    assert_eq!(own.events(log.clone()).await.unwrap().events.len(), 3);

    let id = first.sandbox.id;
    assert_eq!(rejection(red.get(Get { id: id.clone() }).await), Rejection::UnknownSandbox(id));
    let refusals = [
        rejection(red.create(create()).await),
        rejection(red.events(log).await),
        rejection(red.list(List { filter: Filter::default(), limit: 10 }).await),
        rejection(red.put_team(PutTeam { name, quotas: Quotas::default() }).await),
        rejection(red.overview(()).await),
    ];
    assert!(refusals.iter().all(|it| it.to_string().contains("past its team")), "{refusals:?}");
}
