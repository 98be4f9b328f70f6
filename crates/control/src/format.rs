//! The encoding of all that a control node stores or sends to a peer: a version byte, which is 1,
//! and then MessagePack with named fields.
//!
//! openraft's types may change from release to release, so none is encoded directly; each has a
//! counterpart here. A field that changes what a command does needs a new version, since an older
//! node would skip it.

#[cfg(test)]
mod history;
mod pieces;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::io;

use forkyard_catalog::{Command, FORMAT_LEVEL, Proposal, Row};
use openraft::impls::leader_id_adv::LeaderId;
use openraft::{EntryPayload, Membership, StoredMembership};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::raft_types::{self, LogId};
pub use pieces::{compress, decompress, pieces};

const VERSION: u8 = 1;

pub fn encode(value: &impl Serialize) -> io::Result<Vec<u8>> {
    let mut bytes = vec![VERSION];
    rmp_serde::encode::write_named(&mut bytes, value).map_err(io::Error::other)?;
    Ok(bytes)
}

/// `what` names the bytes in an error.
pub fn decode<T: DeserializeOwned>(what: &str, bytes: &[u8]) -> io::Result<T> {
    let cause = match bytes.split_first() {
        Some((&VERSION, body)) => match rmp_serde::from_slice(body) {
            Ok(value) => return Ok(value),
            Err(error) => format!("is damaged or of an unknown kind ({error})"),
        },
        Some((version, _)) => format!("has format version {version}, not {VERSION}"),
        None => "is empty".to_owned(),
    };
    let message = format!("{what} {cause}; if a newer Forkyard wrote it, upgrade this node");
    Err(io::Error::new(io::ErrorKind::InvalidData, message))
}

pub fn check_level(what: &str, level: u32) -> io::Result<()> {
    if level <= FORMAT_LEVEL {
        return Ok(());
    }
    let message = format!(
        "{what} has the region at format level {level}, and this build supports only \
         {FORMAT_LEVEL}; upgrade this node"
    );
    Err(io::Error::new(io::ErrorKind::InvalidData, message))
}

pub fn level_of(rows: &[Row]) -> u32 {
    rows.iter()
        .find_map(|row| if let Row::Level(level) = row { Some(*level) } else { None })
        .unwrap_or(1)
}

/// Joins the pieces of Raft's snapshot into its rows, and fails if this build does not support
/// their format level.
pub fn gather(pieces: impl Iterator<Item = io::Result<Vec<Row>>>) -> io::Result<Vec<Row>> {
    let mut rows = Vec::new();
    for piece in pieces {
        rows.extend(piece?);
    }
    check_level("Raft's snapshot", level_of(&rows)).map(|()| rows)
}

pub fn encode_entry(entry: &raft_types::Entry) -> io::Result<Vec<u8>> {
    let payload = match &entry.payload {
        EntryPayload::Blank => Payload::Blank,
        EntryPayload::Normal(proposal) => Payload::Command(proposal),
        EntryPayload::Membership(membership) => Payload::Members(membership.into()),
    };
    encode(&Entry { at: entry.log_id.into(), payload })
}

pub fn decode_entry(bytes: &[u8]) -> io::Result<raft_types::Entry> {
    let entry: Entry<Proposal> = decode("a log entry", bytes)?;
    if let Payload::Command(proposal) = &entry.payload
        && let Command::RaiseLevel { level } = &proposal.command
    {
        check_level("a log entry", *level)?;
    }
    let payload = match entry.payload {
        Payload::Blank => EntryPayload::Blank,
        Payload::Command(proposal) => EntryPayload::Normal(proposal),
        Payload::Members(members) => EntryPayload::Membership(members.into()),
    };
    Ok(raft_types::Entry { log_id: entry.at.into(), payload })
}

#[derive(Serialize, Deserialize)]
struct Entry<C> {
    at: Position,
    payload: Payload<C>,
}

#[derive(Serialize, Deserialize)]
enum Payload<C> {
    Blank,
    Members(Members),
    Command(C),
}

/// The control node that a folder belongs to.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Owner {
    pub node: u64,
}

/// An entry's index and the leader that wrote it. Positions are ordered as Raft orders them.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Position {
    pub term: u64,
    pub node: u64,
    pub index: u64,
}

impl From<LogId> for Position {
    fn from(id: LogId) -> Self {
        Self { term: id.leader_id.term, node: id.leader_id.node_id, index: id.index }
    }
}

impl From<Position> for LogId {
    fn from(Position { term, node, index }: Position) -> Self {
        Self::new(LeaderId { term, node_id: node }, index)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Vote {
    pub term: u64,
    pub node: u64,
    /// Whether a quorum has granted the vote.
    pub committed: bool,
}

impl From<raft_types::Vote> for Vote {
    fn from(raft_types::Vote { leader_id, committed }: raft_types::Vote) -> Self {
        Self { term: leader_id.term, node: leader_id.node_id, committed }
    }
}

impl From<Vote> for raft_types::Vote {
    fn from(Vote { term, node, committed }: Vote) -> Self {
        Self { leader_id: LeaderId { term, node_id: node }, committed }
    }
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Members {
    /// One set of voters, or two while the membership changes.
    pub voters: Vec<BTreeSet<u64>>,
    pub learners: BTreeSet<u64>,
}

impl From<&raft_types::Membership> for Members {
    fn from(membership: &raft_types::Membership) -> Self {
        let voters = membership.get_joint_config().clone();
        Self { voters, learners: membership.non_write_voter_ids().collect() }
    }
}

impl From<Members> for raft_types::Membership {
    fn from(members: Members) -> Self {
        Membership::new_with_defaults(members.voters, members.learners)
    }
}

/// How much of the log a set of rows stands for.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Progress {
    pub applied: Option<Position>,
    pub members_at: Option<Position>,
    pub members: Members,
}

impl From<&raft_types::SnapshotMeta> for Progress {
    fn from(meta: &raft_types::SnapshotMeta) -> Self {
        Self {
            applied: meta.last_log_id.map(Into::into),
            members_at: meta.last_membership.log_id().map(Into::into),
            members: meta.last_membership.membership().into(),
        }
    }
}

impl From<Progress> for raft_types::SnapshotMeta {
    fn from(Progress { applied, members_at, members }: Progress) -> Self {
        Self {
            last_log_id: applied.map(Into::into),
            last_membership: StoredMembership::new(members_at.map(Into::into), members.into()),
        }
    }
}
