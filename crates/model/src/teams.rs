//! Who is asking, what they may do, and how much their team may have.

use std::fmt;
use std::num::NonZeroU32;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::{InvalidName, KeyId, TeamName};

/// One thing that an API key may do.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Scope {
    /// List and describe the team's sandboxes and snapshots, without their tokens.
    Read,
    /// Do all that `Read` allows, and make, enter, change and end sandboxes and snapshots.
    Write,
    Secrets,
    /// Read the team's audit log.
    Audit,
    /// Run the region, which includes issuing any key for any team.
    Operator,
    /// Learn where the nodes serve their metrics, and no more.
    Monitor,
}

impl Scope {
    pub const ALL: [Self; 6] =
        [Self::Read, Self::Write, Self::Secrets, Self::Audit, Self::Operator, Self::Monitor];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Read => "read",
            Self::Write => "write",
            Self::Secrets => "secrets",
            Self::Audit => "audit",
            Self::Operator => "operator",
            Self::Monitor => "monitor",
        }
    }

    pub fn covers(self, needed: Self) -> bool {
        self == needed
            || matches!((self, needed), (Self::Write, Self::Read) | (Self::Operator, Self::Monitor))
    }
}

impl FromStr for Scope {
    type Err = InvalidName;

    fn from_str(text: &str) -> Result<Self, InvalidName> {
        let found = Self::ALL.into_iter().find(|it| it.as_str().eq_ignore_ascii_case(text.trim()));
        found.ok_or_else(|| {
            InvalidName::new("scope", text, "read, write, secrets, audit, operator or monitor")
        })
    }
}

/// The most that a team may have. A quota that is absent sets no limit.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Quotas {
    /// Both running and paused sandboxes count.
    pub sandboxes: Option<u64>,
    /// Only running sandboxes count towards the vCPUs and the memory.
    pub vcpus: Option<u64>,
    pub memory_mib: Option<u64>,
    /// Only kept snapshots count.
    pub snapshots: Option<u64>,
    pub stored_bytes: Option<u64>,
    /// Each gateway applies this rate on its own.
    pub requests_per_second: Option<NonZeroU32>,
}

/// Which API key a request came with.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum KeyRef {
    /// A key from the gateway's config, by its place in `api_keys`, from 1.
    Config(usize),
    Issued(KeyId),
}

impl fmt::Display for KeyRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Config(place) => write!(f, "config-{place}"),
            Self::Issued(id) => id.fmt(f),
        }
    }
}

/// On whose behalf a gateway calls control.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Actor {
    pub key: KeyRef,
    /// The call is confined to this team's things. An operator's call has no team.
    pub team: Option<TeamName>,
}
