//! Asking for a template's build, uploading its files, and following it.

use forkyard_model::{BuildId, TemplateName};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::Time;

#[derive(Default, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct BuildRequest {
    /// The name has the form `name` or `name:tag`.
    #[serde(alias = "alias")]
    pub name: String,
    /// These tags move to the build when it succeeds. A build with no tag at all gets `default`.
    pub tags: Option<Vec<String>>,
    /// The default is the number of vCPUs of what the build starts from.
    pub cpu_count: Option<u32>,
    /// The default is the memory of what the build starts from.
    #[serde(rename = "memoryMB")]
    pub memory_mb: Option<u32>,
    /// The default is the disk size of the template that the build starts from, or 16,384 for an
    /// image. A disk cannot shrink.
    #[serde(rename = "diskSizeMB")]
    pub disk_size_mb: Option<u32>,
    /// This much is added to the disk, unless `diskSizeMB` is given. The build fails if less is
    /// left free.
    pub min_free_disk_mb: Option<u32>,
    /// If this is given, it must equal `cpuCount`.
    pub max_cpu_count: Option<u32>,
    /// If this is given, it must equal `memoryMB`.
    #[serde(rename = "maxMemoryMB")]
    pub max_memory_mb: Option<u32>,
}

/// A build that waits to be started.
#[derive(Serialize, Deserialize, ToSchema)]
#[schema(as = BuildTicket)]
pub struct RequestedBuild {
    /// A template's id is its name.
    #[serde(rename = "templateID")]
    #[schema(value_type = String)]
    pub template_id: TemplateName,
    #[serde(rename = "buildID")]
    #[schema(value_type = String)]
    pub build_id: BuildId,
    pub public: bool,
    pub names: Vec<String>,
    pub aliases: Vec<String>,
    pub tags: Vec<String>,
}

/// The name that a client gives an upload.
#[derive(Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct UploadHash(pub String);

impl TryFrom<String> for UploadHash {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let is_valid = (1..=128).contains(&text.len())
            && text.bytes().all(|byte| byte.is_ascii_alphanumeric());
        is_valid.then_some(Self(text)).ok_or("a hash has 1 to 128 letters and digits")
    }
}

impl From<UploadHash> for String {
    fn from(UploadHash(text): UploadHash) -> Self {
        text
    }
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct UploadLink {
    /// True if the team has uploaded the archive already.
    pub present: bool,
    /// PUT the archive to this URL within an hour.
    pub url: String,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct BuildStatus {
    #[serde(rename = "templateID")]
    pub template_id: String,
    #[serde(rename = "buildID")]
    pub build_id: String,
    /// The status is `waiting`, `building`, `ready` or `error`.
    pub status: String,
    /// These are the messages of `logEntries`.
    pub logs: Vec<String>,
    /// The log is empty for a key without the scope `write`, since commands may contain secrets.
    pub log_entries: Vec<BuildLogEntry>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<BuildFailure>,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[schema(as = LogEntry)]
pub struct BuildLogEntry {
    pub timestamp: Time,
    pub message: String,
    /// The level is `info` or `error`.
    pub level: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub step: Option<String>,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[schema(as = Reason)]
pub struct BuildFailure {
    pub message: String,
    /// The step that failed is `base`, a step's number counted from 1, or `finalize`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub step: Option<String>,
}
