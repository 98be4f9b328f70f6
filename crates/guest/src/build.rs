//! `POST /build`: one step of a template's build.
//!
//! The body is a [`Request`] on one line and then, for a step that takes one, a tar archive. The
//! answer is a stream of [`Report`]s in Connect's frames, whose last frame has any error.

use serde::{Deserialize, Serialize};

use crate::envd::Base64;

pub const PATH: &str = "/build";
pub const MAX_REQUEST_BYTES: u64 = 4 << 20;

/// In a sandbox's environment, it leaves the start command to [`Step::Launch`].
pub const IN_A_BUILD: &str = "FORKYARD_IN_A_BUILD";

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Request {
    pub step: Step,
    /// As in a Dockerfile: until a step says otherwise, the user is root and the folder is `/`, and
    /// what is copied is root's. Without it they are `user` and its home.
    pub as_root: bool,
}

/// But for commands, text has its variables replaced, as by [`crate::variables::expand`].
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Step {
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
    /// With the archive's own owners.
    Unpack {
        destination: String,
    },
    /// What is absent is inherited from the template that the build began with.
    Finish {
        start: Option<String>,
        ready: Option<String>,
    },
    /// From here on, the disk starts its servers when it boots.
    Arm,
    /// Starts them if they are not running, and waits until they are ready.
    Launch,
}

/// The part of an image's configuration that a template takes, under OCI's names.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct ImageConfig {
    /// Each is `NAME=value`.
    pub env: Option<Vec<String>>,
    pub user: Option<String>,
    pub working_dir: Option<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Report {
    Output(Base64),
    Done(Standing),
}

/// A guest after a step.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct Standing {
    pub free_disk_mib: u64,
    /// What the steps since its boot have left in its memory, which a snapshot would carry.
    pub used_memory_mib: u64,
    /// It has a start command, or an init of its own.
    pub serves: bool,
    /// That init has yet to be booted.
    pub needs_boot: bool,
}
