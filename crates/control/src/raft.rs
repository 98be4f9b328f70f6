//! openraft's settings, and its traffic between nodes.

mod addresses;
mod compaction;
mod filling;
mod network;
mod service;
mod transfer;
mod wire;

use std::collections::BTreeSet;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use openraft::SnapshotPolicy;
use openraft::async_runtime::WatchReceiver;

use crate::raft_types::{LogId, Pieces, Snapshot, Types, Vote};
use crate::storage::{Log, StateMachine};
use crate::{Config, Error};
pub use addresses::{Addresses, Lane};
pub use compaction::compact_when_due;
pub use filling::Filling;
pub use network::{Network, Transfers};
pub use service::Service;

pub type Raft = openraft::Raft<Types, StateMachine>;

/// How long a node has to answer before it counts as absent.
pub const ASK_WITHIN: Duration = Duration::from_millis(1500);

fn settings() -> openraft::Config {
    openraft::Config {
        cluster_name: "forkyard".into(),
        // This is also how long a heartbeat's reply may take.
        heartbeat_interval: 300,
        // A follower waits out the leader's lease, which is the maximum, and then a timeout from
        // this range. So it stands for election after 1.6 to 2 s of silence.
        election_timeout_min: 600,
        election_timeout_max: 1000,
        enable_pre_vote: Some(true),
        // `Filling` turns elections on.
        enable_elect: false,
        // A leader that restarts would otherwise stand at once, without a pre-vote.
        enable_leader_restore: Some(false),
        // A follower whose disk was replaced is caught up; otherwise it would stop the leader.
        // `Filling` keeps it from voting meanwhile.
        allow_log_reversion: Some(true),
        broadcast_submitted_on_append: Some(true),
        // `Append::take_prefix` also limits a message by its bytes, so large entries go fewer at a
        // time.
        max_payload_entries: 64,
        backoff: Some("50ms 100ms ...300ms".into()),
        // This limit applies to each piece of a snapshot, and to its install.
        install_snapshot_timeout: 120_000,
        snapshot_policy: SnapshotPolicy::Never,
        // `compaction` takes the snapshots, and purges.
        max_in_snapshot_log_to_keep: u64::MAX,
        ..Default::default()
    }
}

fn failed(error: impl fmt::Display) -> Error {
    Error::Raft(error.to_string())
}

pub async fn start(
    config: &Config,
    network: Network,
    log: Log,
    machine: StateMachine,
) -> Result<(Raft, Filling), Error> {
    let replica = network.replica.clone();
    let is_filling = log.is_filling().map_err(failed)?;
    if is_filling {
        log.set_filling(true).await.map_err(failed)?;
    }
    let settings = Arc::new(settings().validate().map_err(failed)?);
    let raft =
        Raft::new(config.id, settings, network, log.clone(), machine).await.map_err(failed)?;
    let listed = config.peer_ids();
    let formed = raft.with_raft_state(|it| it.membership_state.effective().voter_ids().collect());
    let formed: BTreeSet<_> = formed.await.map_err(failed)?;
    // Once the members have changed, `peers` only gives addresses.
    // A node that is filling may not have come to those changes yet.
    let has_changed = config.join || is_filling || !replica.catalog().controls().is_empty();
    if !has_changed && !formed.is_empty() && formed != listed {
        _ = raft.shutdown().await;
        return Err(Error::OtherPeers { dir: config.dir.clone(), formed, listed });
    }
    Ok((raft.clone(), Filling::new(raft, log, is_filling)))
}

/// Resolves when Raft has met an error that it cannot go on from.
pub async fn stopped(raft: &Raft) -> Error {
    let mut metrics = raft.metrics();
    loop {
        let closed = metrics.changed().await.is_err();
        if let Err(fatal) = &metrics.borrow_watched().running_state {
            return failed(fatal);
        }
        if closed {
            return failed("its task panicked");
        }
    }
}
