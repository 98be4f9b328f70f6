//! Turns a Dockerfile, its context and an image's archive into what the build API takes.

mod archive;
mod context;
mod dockerfile;
mod predefined;
mod start;
mod words;

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Seek;

use anyhow::Result;
pub use archive::SavedImage;
pub use context::Context;
pub use dockerfile::from_dockerfile;
use forkyard_agent_protocol::build::Instructions;
use forkyard_api_types::BuildStep;

#[derive(Default)]
pub struct Recipe {
    pub steps: Vec<BuildStep>,
    /// An empty start command removes the one that would be inherited.
    pub start: Option<String>,
    pub ready: Option<String>,
    /// The instructions are given only if they differ from the inherited ones.
    pub instructions: Option<Instructions>,
    pub proxies: BTreeMap<String, String>,
    pub uploads: Vec<Upload>,
}

/// A tar archive, perhaps compressed.
pub struct Upload {
    pub hash: String,
    pub file: File,
}

impl Upload {
    fn of(mut file: File) -> Result<Self> {
        file.rewind()?;
        let hash = blake3::Hasher::new().update_reader(&file)?.finalize().to_string();
        file.rewind()?;
        Ok(Self { hash, file })
    }
}
