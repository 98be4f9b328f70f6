//! What the tools take. The comments on fields are their descriptions in the schemas.

use forkyard_model::limits::MAX_FORK_WIDTH;
use forkyard_model::{SandboxId, SnapshotName};
use rmcp::schemars::{self, JsonSchema};
use serde::{Deserialize, Serialize};

use crate::client::sandboxes::Pairs;

pub const MAX_COMMAND_SECONDS: u64 = 3600;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct Create {
    /// A template, or a snapshot's name or id. The default, `base`, is Debian with Python and git.
    #[schemars(with = "Option<String>")]
    pub from: Option<SnapshotName>,
    /// Environment variables for every command.
    #[serde(default)]
    pub env: Pairs,
    /// Labels that `list` can filter by.
    #[serde(default)]
    pub metadata: Pairs,
    /// Processors. Each size defaults to that of `from`, and the first use of a new size is slower.
    pub cpus: Option<u32>,
    /// Memory, in MiB.
    pub memory_mib: Option<u32>,
    /// Disk, in MiB. It can only grow.
    pub disk_mib: Option<u32>,
    /// Let a snapshot start at another size, with its files but without its processes and memory.
    pub reboot: Option<bool>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct List {
    /// Only sandboxes with all of these labels.
    #[serde(default)]
    pub metadata: Pairs,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct Run {
    /// The sandbox's id.
    #[schemars(with = "String")]
    pub sandbox: SandboxId,
    /// A bash command line.
    pub command: String,
    /// The folder that it starts in. The default is the user's home.
    pub cwd: Option<String>,
    /// Environment variables for this command alone.
    #[serde(default)]
    pub env: Pairs,
    /// The command is killed after this long. The default is 60.
    #[schemars(range(min = 1, max = MAX_COMMAND_SECONDS))]
    pub timeout_seconds: Option<u64>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Read {
    /// The sandbox's id.
    #[schemars(with = "String")]
    pub sandbox: SandboxId,
    /// A relative path starts at the user's home.
    pub path: String,
    /// The byte to start at.
    #[serde(default)]
    pub offset: u64,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Write {
    /// The sandbox's id.
    #[schemars(with = "String")]
    pub sandbox: SandboxId,
    /// A relative path starts at the user's home.
    pub path: String,
    /// The whole of the file.
    pub content: String,
    #[serde(default)]
    pub encoding: Encoding,
}

/// How `content` stands for a file's bytes.
#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[schemars(inline)]
pub enum Encoding {
    #[default]
    Text,
    Base64,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct Snapshot {
    /// The sandbox's id.
    #[schemars(with = "String")]
    pub sandbox: SandboxId,
    /// A name to use in place of the snapshot's id: letters, digits, '-', '_' and '.'.
    #[schemars(with = "Option<String>")]
    pub name: Option<SnapshotName>,
    /// Delete it after this long. By default a named one is kept, and another lasts as long as a
    /// paused sandbox does.
    pub ttl_seconds: Option<u64>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Fork {
    /// The id of the sandbox to fork. Give this or `snapshot`.
    #[schemars(with = "Option<String>")]
    pub sandbox: Option<SandboxId>,
    /// The name or id of the snapshot to fork.
    #[schemars(with = "Option<String>")]
    pub snapshot: Option<SnapshotName>,
    /// How many children to make. The default is 1.
    #[schemars(range(min = 1, max = MAX_FORK_WIDTH))]
    pub count: Option<usize>,
    /// Cut the children off from the network, so that none repeats a request that is under way.
    #[serde(default)]
    pub no_egress: bool,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Rollback {
    /// The sandbox's id.
    #[schemars(with = "String")]
    pub sandbox: SandboxId,
    /// The snapshot's name or id.
    #[schemars(with = "String")]
    pub snapshot: SnapshotName,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Undo {
    /// The sandbox's id.
    #[schemars(with = "String")]
    pub sandbox: SandboxId,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Kill {
    /// The sandbox's id.
    #[schemars(with = "String")]
    pub sandbox: SandboxId,
    /// End all that were forked from it too, and from those.
    #[serde(default)]
    pub tree: bool,
}
