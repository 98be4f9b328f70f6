//! How a guest asks its worker for what is in a volume, over TCP.
//!
//! Each [`Request`] is a line of JSON, and so is its [`Reply`]. The bytes of a write follow the
//! request, and those of a read follow the reply. The guest chooses the numbers of new nodes and
//! versions, so any request can be repeated after a broken connection.

use serde::{Deserialize, Serialize};

/// A request of this size has room for the longest link with every character escaped.
pub const MAX_REQUEST_BYTES: u64 = 32 << 10;
pub const MAX_READ_BYTES: u32 = 1 << 20;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mount {
    pub volume: String,
    pub path: String,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Request {
    pub volume: String,
    pub inode: u64,
    pub action: Action,
}

/// What a request does to its node. An action with a `name` is done to a folder.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Action {
    Stat,
    Find {
        name: String,
    },
    /// Lists one page of a folder, in order of name. The last page is empty.
    List {
        after: String,
    },
    Read {
        version: u64,
        offset: u64,
        length: u32,
    },
    /// Replaces all of a file. With `after`, only if that is still its version.
    Write {
        after: Option<u64>,
        version: u64,
        bytes: u64,
        modified_ms: Option<u64>,
    },
    Make {
        name: String,
        new: u64,
        kind: Kind,
        attributes: Attributes,
    },
    Set(Attributes),
    Move {
        parent: u64,
        name: String,
        replace: bool,
    },
    Remove {
        name: String,
        child: u64,
    },
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Kind {
    File,
    Folder,
    Link(String),
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Attributes {
    pub mode: Option<u32>,
    pub uid: Option<u32>,
    pub gid: Option<u32>,
    pub modified_ms: Option<u64>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Stat {
    pub inode: u64,
    pub name: String,
    pub kind: Kind,
    pub bytes: u64,
    pub version: u64,
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
    pub modified_ms: u64,
    pub changed_ms: u64,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Reply {
    Nodes(Vec<Stat>),
    /// This many bytes follow.
    Data(u32),
    /// Linux's number for the error. With `EAGAIN`, asking again later may work.
    Error(i32),
}
