//! What the tools give back. The comments on fields are their descriptions in the schemas.

use rmcp::model::{ContentBlock, IntoContents};
use rmcp::schemars::{self, JsonSchema};
use serde::Serialize;
use serde_json::{Value, json};

use super::arguments::Encoding;
use crate::client::Failure;
use crate::client::sandboxes::Pairs;
use crate::terminal::shorten;

const MAX_MESSAGE_CHARS: usize = 2000;

#[derive(Serialize, JsonSchema)]
pub struct Sandbox {
    /// Its id.
    pub sandbox: String,
}

#[derive(Serialize, JsonSchema)]
pub struct Sandboxes {
    /// Newest first.
    pub sandboxes: Vec<Listed>,
    /// There are more; filter by metadata.
    pub truncated: bool,
}

#[derive(Serialize, JsonSchema)]
pub struct Listed {
    pub sandbox: String,
    /// `running` or `paused`. Every tool works on either.
    pub state: String,
    /// The sandbox that it was forked from.
    pub parent: Option<String>,
    pub metadata: Pairs,
}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Ran {
    /// 128 + N after signal N, and null after a timeout.
    pub exit_code: Option<u8>,
    pub timed_out: bool,
    pub stdout: String,
    pub stderr: String,
    /// How much was cut from the middle of stdout and stderr.
    pub omitted_bytes: u64,
    /// Why it ended, if the code does not say: that memory ran out, for example.
    pub remark: Option<String>,
}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Contents {
    pub content: String,
    pub encoding: Encoding,
    /// Where the rest starts, or null at the end of the file.
    pub next_offset: Option<u64>,
}

#[derive(Serialize, JsonSchema)]
pub struct Written {
    pub bytes: usize,
}

#[derive(Serialize, JsonSchema)]
pub struct Snapshot {
    /// Its id.
    pub snapshot: String,
}

#[derive(Serialize, JsonSchema)]
pub struct Forked {
    /// The ids of the children that are ready.
    pub sandboxes: Vec<String>,
    /// How many are not.
    pub failed: usize,
    /// The `kind` and `message` of the first failure.
    #[schemars(with = "Option<Pairs>")]
    pub error: Option<Value>,
}

#[derive(Serialize, JsonSchema)]
pub struct Undone {
    /// The command that was taken back.
    pub undone: String,
}

#[derive(Serialize, JsonSchema)]
pub struct Killed {
    /// How many sandboxes were ended.
    pub killed: usize,
}

/// Shortens a message, which may be a guest's and of any length.
pub fn message(text: &str) -> String {
    shorten(text, MAX_MESSAGE_CHARS)
}

pub fn described(failure: &Failure) -> Value {
    json!({"kind": failure.kind, "message": message(&failure.message)})
}

/// A failure is given as text alone, because some clients check even an error's structure against
/// the tool's schema.
impl IntoContents for Failure {
    fn into_contents(self) -> Vec<ContentBlock> {
        vec![ContentBlock::text(described(&self).to_string())]
    }
}
