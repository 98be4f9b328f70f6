//! Turns a Dockerfile, its context and an image's archive into what the build API takes.

mod archive;
mod context;
mod dockerfile;
mod words;

use std::fs::File;
use std::io::Seek;

use anyhow::Result;
pub use context::Context;
pub use dockerfile::from_dockerfile;
use serde::Serialize;
use serde_json::Value;

#[derive(Default)]
pub struct Recipe {
    /// An image or a template.
    pub from: String,
    /// In its place.
    pub layers: Option<Value>,
    pub steps: Vec<Step>,
    pub start: Option<String>,
    pub ready: Option<String>,
    pub uploads: Vec<Upload>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Step {
    r#type: &'static str,
    args: Vec<String>,
    files_hash: Option<String>,
    label: String,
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
