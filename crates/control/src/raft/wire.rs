//! Raft's messages in our own encoding, so that nodes of different builds understand each other.

#[cfg(test)]
mod tests;

use std::io;

use forkyard_model::ClusterId;
use openraft::raft::{
    AppendEntriesRequest, AppendError, AppendResult, TransferLeaderRequest, VoteRequest,
    VoteResponse,
};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use super::Types;
use crate::format::{Position, Progress, Vote, decode_entry, encode_entry};
use crate::raft_types::APPEND_BYTES;

/// A message that names its receiver, so that a wrong address in `peers` cannot mix two nodes or
/// two regions.
#[derive(Serialize, Deserialize)]
pub struct Addressed<T> {
    pub to: u64,
    pub cluster: Option<ClusterId>,
    pub body: T,
}

#[derive(Serialize, Deserialize)]
pub struct Append {
    vote: Vote,
    previous: Option<Position>,
    /// Each entry is encoded as it is stored, with its own version byte.
    entries: Vec<ByteBuf>,
    committed: Option<Position>,
}

impl Append {
    /// Encodes as many of the first entries as fit in one message, and drops the others from
    /// `request`.
    pub fn take_prefix(request: &mut AppendEntriesRequest<Types>) -> io::Result<Self> {
        let mut entries = Vec::new();
        let mut bytes = 0;
        while let Some(entry) = request.entries.get(entries.len()).filter(|_| bytes < APPEND_BYTES)
        {
            let entry = encode_entry(entry)?;
            bytes += entry.len();
            entries.push(entry.into());
        }
        request.entries.truncate(entries.len());
        Ok(Self {
            vote: request.vote.into(),
            previous: request.prev_log_id.map(Into::into),
            entries,
            committed: request.leader_commit.map(Into::into),
        })
    }
}

impl TryFrom<Append> for AppendEntriesRequest<Types> {
    type Error = io::Error;

    fn try_from(append: Append) -> io::Result<Self> {
        Ok(Self {
            vote: append.vote.into(),
            prev_log_id: append.previous.map(Into::into),
            entries: append.entries.iter().map(|e| decode_entry(e)).collect::<io::Result<_>>()?,
            leader_commit: append.committed.map(Into::into),
        })
    }
}

#[derive(Serialize, Deserialize)]
pub enum Appended {
    All,
    UpTo(Option<Position>),
    Conflict,
    HigherVote(Vote),
}

impl From<AppendResult<Types>> for Appended {
    fn from(result: AppendResult<Types>) -> Self {
        match result {
            Ok(_) => Self::All,
            Err(AppendError::Conflict { log_id: _, hint: _ }) => Self::Conflict,
            Err(AppendError::HigherVote(vote)) => Self::HigherVote(vote.into()),
        }
    }
}

impl Appended {
    pub fn into_result(
        self,
        request: &AppendEntriesRequest<Types>,
    ) -> io::Result<AppendResult<Types>> {
        Ok(match self {
            Self::All => Ok(request.last_log_id()),
            Self::UpTo(last) => Ok(last.map(Into::into)),
            Self::Conflict => {
                let nonsense =
                    || io::Error::other("a peer found a conflict before the first entry");
                Err(AppendError::Conflict {
                    log_id: request.prev_log_id.ok_or_else(nonsense)?,
                    hint: None,
                })
            }
            Self::HigherVote(vote) => Err(AppendError::HigherVote(vote.into())),
        })
    }
}

#[derive(Serialize, Deserialize)]
pub struct RequestVote {
    vote: Vote,
    last: Option<Position>,
    /// Whether the leader asked the candidate to stand, so that voters need not wait out that
    /// leader's lease.
    invited: bool,
}

impl From<VoteRequest<Types>> for RequestVote {
    fn from(request: VoteRequest<Types>) -> Self {
        let last = request.last_log_id.map(Into::into);
        Self {
            vote: request.vote.into(),
            last,
            invited: request.leadership_transfer_from.is_some(),
        }
    }
}

impl RequestVote {
    /// Converts the message for a node whose vote is `own`. A successor stands in the term after
    /// that of the leader who asked it to, so an invitation counts only with the voters of that
    /// term.
    pub fn into_request(self, own: super::Vote) -> VoteRequest<Types> {
        let is_invited = self.invited && self.vote.term.checked_sub(1) == Some(own.leader_id.term);
        let request = VoteRequest::new(self.vote.into(), self.last.map(Into::into));
        VoteRequest { leadership_transfer_from: is_invited.then_some(own), ..request }
    }
}

#[derive(Serialize, Deserialize)]
pub struct VoteReply {
    vote: Vote,
    last: Option<Position>,
    granted: bool,
}

impl From<VoteResponse<Types>> for VoteReply {
    fn from(response: VoteResponse<Types>) -> Self {
        let last = response.last_log_id.map(Into::into);
        Self { vote: response.vote.into(), last, granted: response.vote_granted }
    }
}

impl From<VoteReply> for VoteResponse<Types> {
    fn from(reply: VoteReply) -> Self {
        Self::new(super::Vote::from(reply.vote), reply.last.map(Into::into), reply.granted)
    }
}

/// The leader's request that `successor` stand for election, once it has the log up to `last`.
#[derive(Serialize, Deserialize)]
pub struct Handover {
    vote: Vote,
    successor: u64,
    last: Option<Position>,
}

impl From<TransferLeaderRequest<Types>> for Handover {
    fn from(request: TransferLeaderRequest<Types>) -> Self {
        let last = request.last_log_id().copied().map(Into::into);
        Self { vote: (*request.from_leader()).into(), successor: *request.to_node_id(), last }
    }
}

impl From<Handover> for TransferLeaderRequest<Types> {
    fn from(Handover { vote, successor, last }: Handover) -> Self {
        Self::new(vote.into(), successor, last.map(Into::into))
    }
}

/// A whole snapshot, to or from a node of the first release. It is answered with the receiver's vote.
#[derive(Serialize, Deserialize)]
pub struct Install {
    pub vote: Vote,
    pub progress: Progress,
    pub rows: ByteBuf,
}
