//! Templates and their tags. A template's id is its name.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::Time;

/// A template's sizes and status are those of its default build, or else of its newest.
#[derive(Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Template {
    #[serde(rename = "templateID")]
    pub template_id: String,
    pub names: Vec<String>,
    pub aliases: Vec<String>,
    pub tags: Vec<String>,
    pub public: bool,
    #[serde(flatten)]
    pub build: BuildSummary,
    pub build_status: String,
    pub build_count: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub default_build: Option<TemplateBuild>,
    pub created_at: Time,
    pub updated_at: Time,
    /// Forkyard does not record this, so it is always null.
    pub created_by: Option<String>,
    /// Forkyard does not record this, so it is always null.
    pub last_spawned_at: Option<Time>,
    /// Forkyard does not record this, so it is always 0.
    pub spawn_count: u64,
    /// Forkyard does not record this, so it is always false.
    pub is_default: bool,
}

/// A build's number of vCPUs and its sizes are 0 while they are not known.
#[derive(Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
#[schema(as = Sizes)]
pub struct BuildSummary {
    pub cpu_count: u32,
    #[serde(rename = "memoryMB")]
    pub memory_mb: u32,
    #[serde(rename = "diskSizeMB")]
    pub disk_size_mb: u32,
    pub envd_version: String,
    #[serde(rename = "buildID")]
    pub build_id: String,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct TemplateBuild {
    #[serde(flatten)]
    pub summary: BuildSummary,
    pub status: String,
    pub tags: Vec<String>,
    pub created_at: Time,
    pub updated_at: Time,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub finished_at: Option<Time>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct TemplateAlias {
    #[serde(rename = "templateID")]
    pub template_id: String,
    pub public: bool,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(as = Sharing)]
pub struct ShareRequest {
    /// With true, every team may start sandboxes from the template, and so read all that is in it.
    pub public: bool,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct TemplateTag {
    pub tag: String,
    #[serde(rename = "buildID")]
    pub build_id: String,
    pub created_at: Time,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct TagRequest {
    /// The tags go to the build that this `name` or `name:tag` stands for.
    pub target: String,
    pub tags: Vec<String>,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[schema(as = Tagged)]
pub struct TagResult {
    #[serde(rename = "buildID")]
    pub build_id: String,
    pub tags: Vec<String>,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct UntagRequest {
    pub name: String,
    pub tags: Vec<String>,
}
