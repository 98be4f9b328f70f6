//! `POST /build`: one step of a template's build.
//!
//! The body is a [`Request`] on one line and then, for a step that takes one, a tar archive. The
//! answer is a stream of [`Report`]s in Connect's frames, whose last frame has any error.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::envd::Base64;

pub const PATH: &str = "/build";
pub const MAX_REQUEST_BYTES: u64 = 4 << 20;

/// The revision of the steps. It rises whenever a step gains a field or changes its meaning. A
/// gateway gives no step to an agent of a lower revision, and takes none from the cache that was
/// made under another.
pub const REVISION: u32 = 2;

/// With this variable in a sandbox's environment, the agent leaves the start command to
/// [`Step::Launch`].
pub const IN_A_BUILD: &str = "FORKYARD_IN_A_BUILD";

/// Whether a start command makes the disk's own init process 1.
pub fn is_init(start: &str) -> bool {
    ["/sbin/init", "/usr/sbin/init", "/lib/systemd/systemd", "/usr/lib/systemd/systemd"]
        .contains(&start.trim())
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Request {
    pub step: Step,
    /// Whether to act as a Dockerfile does: until a step says otherwise, the user is root and the
    /// folder is `/`, and what is copied is root's. Without it they are `user` and its home.
    pub as_root: bool,
    /// Variables for a command, such as `HTTP_PROXY`. They are neither stored nor part of a cache key.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub proxies: BTreeMap<String, String>,
}

/// One step. Its text, except for commands, has its variables replaced by
/// [`crate::variables::expand`].
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Step {
    /// Changes nothing, and is answered with a [`Description`]. An agent of revision 1 refuses it as an
    /// invalid argument.
    Describe,
    /// Empties the disk.
    Wipe,
    /// Lays the archive over the root, as a layer of an OCI image.
    Layer,
    /// Makes what the layers have left able to boot.
    Adopt(ImageConfig),
    Env(Vec<(String, String)>),
    /// Variables for the later steps alone.
    Arg(Vec<(String, String)>),
    User(String),
    Workdir(String),
    Run {
        arguments: Vec<String>,
        user: Option<String>,
    },
    /// The archive has what `source`, which may be a pattern, matched in the build's context.
    Copy {
        source: String,
        destination: String,
        owner: Option<String>,
        mode: Option<u32>,
    },
    Unpack {
        destination: String,
        /// The owner to use in place of the archive's own.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        owner: Option<String>,
    },
    /// What is absent is inherited from the template that the build began with.
    Finish {
        /// An empty start command takes away the one that would be inherited.
        start: Option<String>,
        ready: Option<String>,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        instructions: Option<Instructions>,
    },
    /// From here on, the disk starts its servers when it boots.
    Arm,
    /// Starts the servers if they are not running, and waits until they are ready.
    Launch,
}

/// The part of an image's configuration that a template takes, under OCI's names.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct ImageConfig {
    /// Each variable is `NAME=value`.
    pub env: Option<Vec<String>>,
    pub user: Option<String>,
    pub working_dir: Option<String>,
    #[serde(flatten)]
    pub instructions: Instructions,
}

/// What a template or an image keeps only for the Dockerfiles that start from it.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct Instructions {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub entrypoint: Option<Vec<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub shell: Option<Vec<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub on_build: Option<Vec<String>>,
}

impl Instructions {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}

/// An agent, and what the builds so far have decided for its disk.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Description {
    pub revision: u32,
    pub config: ImageConfig,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Report {
    Output(Base64),
    Done(GuestState),
    Described(Description),
}

/// A guest after a step.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct GuestState {
    pub free_disk_mib: u64,
    /// What the steps since its boot have left in its memory, which a snapshot would carry.
    pub used_memory_mib: u64,
    /// Whether the guest has a start command, or an init of its own.
    pub serves: bool,
    /// Whether the guest's own init has yet to be booted.
    pub needs_boot: bool,
}
