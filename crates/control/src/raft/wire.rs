//! Raft's messages in our own encoding, so that nodes of different builds understand each other.

use std::io;

use forkyard_model::ClusterId;
use openraft::raft::{AppendEntriesRequest, AppendEntriesResponse, VoteRequest, VoteResponse};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use super::Types;
use crate::format::{Position, Progress, Vote, decode_entry, encode_entry};

/// Names the receiver, so that a wrong address in `peers` cannot mix two nodes or two regions.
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
    /// Each as it is stored, with its own version byte.
    entries: Vec<ByteBuf>,
    committed: Option<Position>,
}

impl TryFrom<AppendEntriesRequest<Types>> for Append {
    type Error = io::Error;

    fn try_from(request: AppendEntriesRequest<Types>) -> io::Result<Self> {
        let entries = request.entries.iter().map(|entry| encode_entry(entry).map(ByteBuf::from));
        Ok(Self {
            vote: request.vote.into(),
            previous: request.prev_log_id.map(Into::into),
            entries: entries.collect::<io::Result<_>>()?,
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

impl From<AppendEntriesResponse<Types>> for Appended {
    fn from(response: AppendEntriesResponse<Types>) -> Self {
        match response {
            AppendEntriesResponse::Success => Self::All,
            AppendEntriesResponse::PartialSuccess(last) => Self::UpTo(last.map(Into::into)),
            AppendEntriesResponse::Conflict => Self::Conflict,
            AppendEntriesResponse::HigherVote(vote) => Self::HigherVote(vote.into()),
        }
    }
}

impl From<Appended> for AppendEntriesResponse<Types> {
    fn from(appended: Appended) -> Self {
        match appended {
            Appended::All => Self::Success,
            Appended::UpTo(last) => Self::PartialSuccess(last.map(Into::into)),
            Appended::Conflict => Self::Conflict,
            Appended::HigherVote(vote) => Self::HigherVote(vote.into()),
        }
    }
}

#[derive(Serialize, Deserialize)]
pub struct Candidacy {
    vote: Vote,
    last: Option<Position>,
}

impl From<VoteRequest<Types>> for Candidacy {
    fn from(request: VoteRequest<Types>) -> Self {
        Self { vote: request.vote.into(), last: request.last_log_id.map(Into::into) }
    }
}

impl From<Candidacy> for VoteRequest<Types> {
    fn from(candidacy: Candidacy) -> Self {
        Self::new(candidacy.vote.into(), candidacy.last.map(Into::into))
    }
}

#[derive(Serialize, Deserialize)]
pub struct Ballot {
    vote: Vote,
    last: Option<Position>,
    granted: bool,
}

impl From<VoteResponse<Types>> for Ballot {
    fn from(response: VoteResponse<Types>) -> Self {
        let last = response.last_log_id.map(Into::into);
        Self { vote: response.vote.into(), last, granted: response.vote_granted }
    }
}

impl From<Ballot> for VoteResponse<Types> {
    fn from(ballot: Ballot) -> Self {
        Self::new(super::Vote::from(ballot.vote), ballot.last.map(Into::into), ballot.granted)
    }
}

/// Answered with the receiver's vote.
#[derive(Serialize, Deserialize)]
pub struct Install {
    pub vote: Vote,
    pub progress: Progress,
    pub rows: ByteBuf,
}
