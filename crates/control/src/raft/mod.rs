//! openraft's types and settings, and its traffic between nodes.

mod addresses;
mod compaction;
mod filling;
mod network;
mod service;
mod wire;

use std::collections::BTreeSet;
use std::fmt;
use std::sync::Arc;

use forkyard_catalog::{Command, Rejection};
use openraft::async_runtime::WatchReceiver;
use openraft::type_config::alias;
use openraft::{EmptyNode, SnapshotPolicy};
use serde::{Deserialize, Serialize};

use crate::storage::{Log, Machine};
use crate::{Config, Error};
pub use addresses::{Addresses, Lane};
pub use compaction::compact_when_due;
pub use filling::Filling;
pub use network::Network;
pub use service::Service;

openraft::declare_raft_types!(
    /// A membership has no addresses, so that a node can move.
    pub Types: D = Proposal, R = Result<(), Rejection>, Node = EmptyNode
);

pub type Raft = openraft::Raft<Types, Machine>;
pub type Entry = alias::EntryOf<Types>;
pub type LogId = alias::LogIdOf<Types>;
pub type Vote = alias::VoteOf<Types>;
pub type Membership = openraft::Membership<u64, EmptyNode>;
pub type SnapshotMeta = alias::SnapshotMetaOf<Types>;
/// Its data is the catalog's rows, encoded.
pub type Snapshot = alias::SnapshotOf<Types, Vec<u8>>;

/// A command that prints as its name alone: openraft logs entries, and a spec holds secrets.
#[derive(Clone, Serialize, Deserialize)]
pub struct Proposal(pub Command);

impl Proposal {
    pub fn name(&self) -> &'static str {
        match self.0.itself() {
            Command::Found { .. } => "found",
            Command::Register { .. } => "register",
            Command::Verdict { .. } => "verdict",
            Command::AddTemplate { .. } => "add_template",
            Command::Create { .. } => "create",
            Command::Fork { .. } => "fork",
            Command::Replace { .. } => "replace",
            Command::Pause { .. } => "pause",
            Command::Resume { .. } => "resume",
            Command::Keep { .. } => "keep",
            Command::DeleteSnapshot { .. } => "delete_snapshot",
            Command::TakeCheckpoint { .. } => "take_checkpoint",
            Command::Rollback { .. } => "rollback",
            Command::Publish { .. } => "publish",
            Command::Abandon { .. } => "abandon",
            Command::SetDeadline { .. } => "set_deadline",
            Command::SetPolicy { .. } => "set_policy",
            Command::SetNetwork { .. } => "set_network",
            Command::SetToken { .. } => "set_token",
            Command::End { .. } => "end",
            Command::EndFamily { .. } => "end_family",
            Command::Expire { .. } => "expire",
            Command::WriteOff { .. } => "write_off",
            Command::RemoveWorker { .. } => "remove_worker",
            Command::Drain { .. } => "drain",
            Command::Save { .. } => "save",
            Command::Evacuate { .. } => "evacuate",
            Command::Land { .. } => "land",
            Command::Claim { .. } => "claim",
            Command::Release { .. } => "release",
            Command::Backup { .. } => "backup",
            Command::DeleteBackup { .. } => "delete_backup",
            Command::Restore { .. } => "restore",
            Command::Retire { .. } => "retire",
            Command::RaiseLevel { .. } => "raise_level",
            Command::SetControl { .. } => "set_control",
            Command::PutTeam { .. } => "put_team",
            Command::DeleteTeam { .. } => "delete_team",
            Command::IssueKey { .. } => "issue_key",
            Command::RevokeKey { .. } => "revoke_key",
            Command::PutSecret { .. } => "put_secret",
            Command::DeleteSecret { .. } => "delete_secret",
            Command::Template { .. } => "template",
            Command::Volume { .. } => "volume",
            Command::ClaimBlob { .. } => "claim_blob",
            Command::DropBlob { .. } => "drop_blob",
            Command::By { .. } => "by",
            Command::Traced { .. } => "traced",
        }
    }
}

impl fmt::Display for Proposal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl fmt::Debug for Proposal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

fn settings(config: &Config) -> openraft::Config {
    openraft::Config {
        cluster_name: "forkyard".into(),
        // Also how long a heartbeat's reply may take.
        heartbeat_interval: 300,
        // A follower waits out the leader's lease, which is the maximum, and then a timeout from
        // this range. So it stands for election after 1.6 to 2 s of silence.
        election_timeout_min: 600,
        election_timeout_max: 1000,
        enable_pre_vote: Some(true),
        // The committed index is stored late. A leader that took up its old term after a restart
        // could answer reads from before writes that it had acknowledged.
        enable_leader_restore: Some(false),
        // A follower whose disk was replaced is caught up; otherwise it would stop the leader.
        // `Filling` keeps it from voting meanwhile.
        allow_log_reversion: Some(true),
        broadcast_submitted_on_append: Some(true),
        // An entry can hold 200 KiB.
        max_payload_entries: 64,
        backoff: "50ms 100ms ...300ms".into(),
        install_snapshot_timeout: 120_000,
        snapshot_policy: SnapshotPolicy::Never,
        // `compaction` takes the snapshots, and purges.
        max_in_snapshot_log_to_keep: u64::MAX,
        replication_lag_threshold: config.compact_every.saturating_mul(2),
        ..Default::default()
    }
}

fn failed(error: impl fmt::Display) -> Error {
    Error::Raft(error.to_string())
}

/// Every node that `forms` a region proposes the same members, so none has to start first. Call
/// this before serving: a node that has voted can no longer propose them.
pub async fn start(
    config: &Config,
    network: Network,
    log: Log,
    machine: Machine,
    forms: bool,
) -> Result<(Raft, Filling), Error> {
    let (replica, is_empty) = (network.replica.clone(), log.is_empty());
    let settings = Arc::new(settings(config).validate().map_err(failed)?);
    let raft = Raft::new(config.id, settings, network, log, machine).await.map_err(failed)?;
    let listed = config.peer_ids();
    if forms && !raft.is_initialized().await.map_err(failed)? {
        raft.initialize(listed.clone()).await.map_err(failed)?;
    }
    let formed = raft.with_raft_state(|it| it.membership_state.effective().voter_ids().collect());
    let formed: BTreeSet<_> = formed.await.map_err(failed)?;
    // Once the members have changed, `peers` only gives addresses.
    let has_changed = config.join || !replica.catalog().controls().is_empty();
    if !has_changed && !formed.is_empty() && formed != listed {
        _ = raft.shutdown().await;
        return Err(Error::OtherPeers { dir: config.dir.clone(), formed, listed });
    }
    Ok((raft.clone(), Filling::new(raft, is_empty && !forms)))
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
