//! openraft's types as this crate instantiates them, for `raft`, `storage` and `format` to share.

use std::io;

use forkyard_catalog::{Proposal, Rejection, Row};
use openraft::EmptyNode;
use openraft::type_config::alias;

/// An append ends with the entry that takes it past this size.
pub const APPEND_BYTES: usize = 8 << 20;

openraft::declare_raft_types!(
    /// A membership has no addresses, so that a node can move.
    pub Types: D = Proposal, R = Result<(), Rejection>, Node = EmptyNode
);

pub type Entry = alias::EntryOf<Types>;
pub type LogId = alias::LogIdOf<Types>;
pub type Vote = alias::VoteOf<Types>;
pub type Membership = openraft::Membership<u64, EmptyNode>;
pub type SnapshotMeta = alias::SnapshotMetaOf<Types>;
pub type Snapshot = alias::SnapshotOf<Types, Pieces>;
/// The catalog's rows, some at a time. Taking the next may read from the disk.
pub type Pieces = Box<dyn Iterator<Item = io::Result<Vec<Row>>> + Send>;
