//! The control node: Raft, its storage, and the leader's loops. `docs/internals/control.md` describes it.

mod backups;
mod budget;
mod collection;
mod config;
mod context;
mod error;
mod format;
mod leader;
mod members;
mod node;
mod queue;
mod raft;
mod raft_types;
mod renewal;
mod replica;
mod sealing;
mod service;
mod stats;
mod storage;
mod store;
mod stories;
mod story_archive;

use std::sync::Arc;

use forkyard_rpc::control::control_server::ControlServer;
use forkyard_rpc::operator::operator_server::OperatorServer;
use forkyard_rpc::raft::raft_server::RaftServer;
use forkyard_rpc::sealing::sealing_server::SealingServer;
use forkyard_rpc::{Health, MAX_MESSAGE_BYTES};
use forkyard_tls::{Credentials, Expected, Listener, Role};
use tokio::net::TcpListener;
use tokio::sync::mpsc;
use tonic::service::Routes;

pub use config::{Config, Peer};
pub use error::Error;

/// Serves until a fatal error. The process may be killed at any instant.
pub async fn run(config: Config, health: Health) -> Result<(), Error> {
    config.check()?;
    health.set_not_ready("it is reading its log");
    serve(&config, &health).await.map_err(|error| storage::blame_full_disk(&config.dir, error))
}

async fn serve(config: &Config, health: &Health) -> Result<(), Error> {
    let credentials =
        Credentials::load_renewed(&config.node_certificate, &config.dir, Expected::CONTROL)?;
    let replica = Arc::new(replica::Replica::default());
    let renewals = renewal::service(&credentials, &replica);
    let addresses = Arc::new(raft::Addresses::new(config, &credentials, replica.clone())?);
    let (log, machine) = storage::open(config, replica.clone()).await?;
    let listener = TcpListener::bind(config.listen)
        .await
        .map_err(|source| Error::Listen { address: config.listen, source })?;
    let transfers = raft::Transfers::default();
    let network = raft::Network {
        addresses: addresses.clone(),
        replica: replica.clone(),
        transfers: transfers.clone(),
    };
    let (raft, filling) = raft::start(config, network, log.clone(), machine).await?;
    let store = store::StoreAccess::new(config);
    let budget = budget::Budget::of_mib(config.catalog_mib);
    let node = Arc::new(node::Node::new(addresses, raft.clone(), replica, store, budget));
    let filling = Arc::new(filling);
    let operator = members::OperatorService::new(config, node.clone(), filling.clone(), health);

    let (fatal, mut unreadable) = mpsc::channel(1);
    let peers = RaftServer::new(raft::Service {
        raft: raft.clone(),
        replica: node.replica.clone(),
        addresses: node.addresses.clone(),
        filling,
        fatal,
    });
    let clients = ControlServer::new(service::Service(node.clone()));
    let routes = Routes::new(peers.max_decoding_message_size(MAX_MESSAGE_BYTES))
        .add_service(clients.max_decoding_message_size(MAX_MESSAGE_BYTES))
        .add_service(renewals)
        .add_service(SealingServer::new(sealing::Service(node.clone())))
        .add_service(OperatorServer::from_arc(operator.clone()));
    let listener = Listener::for_nodes(listener, &credentials, Expected::AnyOf(&Role::ALL));
    let server = forkyard_rpc::serve(listener, routes);
    tracing::info!(id = config.id, address = %config.listen, "the control node is listening");

    let outcome = tokio::select! {
        never = server => match never {},
        error = raft::stopped(&raft) => Err(error),
        error = operator.until_removed() => Err(error),
        Err(error) = operator.found_if_new(config) => Err(error),
        Some(error) = unreadable.recv() => Err(error),
        never = leader::lead_when_elected(&node) => match never {},
        never = raft::compact_when_due(&raft, &node.replica, &log, &transfers, config.compact_every) => match never {},
        never = renewal::keep_own_renewed(&credentials) => match never {},
        never = stats::report(&raft, &node.replica, node.budget.bytes, node.leadership.subscribe()) => match never {},
    };
    _ = raft.shutdown().await;
    outcome
}
