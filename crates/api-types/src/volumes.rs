//! Volumes and their files.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::Time;

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct VolumeRequest {
    /// The name must be unique in the team. Letter case does not matter.
    pub name: String,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct Volume {
    #[serde(rename = "volumeID")]
    pub volume_id: String,
    pub name: String,
    /// Requests under `/volumecontent` send this token as `Authorization: Bearer`. Lists leave it
    /// out.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub token: Option<String>,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct VolumeMount {
    pub name: String,
    /// The path must be absolute. The volume hides whatever the template has there.
    pub path: String,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct VolumeEntry {
    pub name: String,
    /// The type is `file`, `directory` or `symlink`.
    pub r#type: String,
    pub path: String,
    pub size: u64,
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
    /// The access time is always the same as `mtime`.
    pub atime: Time,
    pub mtime: Time,
    pub ctime: Time,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub target: Option<String>,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct VolumeMetadata {
    pub uid: Option<u32>,
    pub gid: Option<u32>,
    pub mode: Option<u32>,
}
