//! What gateways ask of control about teams' templates and their builds.

pub use forkyard_catalog::{Build, BuildBase, Item};
use forkyard_catalog::{TeamTemplate, TemplateChange};
use forkyard_model::{BuildId, CacheKey, SnapshotName, TeamName, TemplateName};
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ChangeTemplate {
    pub team: TeamName,
    pub change: TemplateChange,
}

/// Lists the team's own templates and the public ones.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ListTemplates {
    pub team: TeamName,
    /// With a name, the answer is that one template, or a rejection.
    pub called: Option<TemplateName>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct TemplateView {
    pub template: TeamTemplate,
    /// The builds, newest first and without their logs. A list of templates has only each one's
    /// default and newest build, and another team's template has only the builds that have tags.
    pub builds: Vec<Build>,
}

pub type TemplateViews = Vec<TemplateView>;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct GetBuild {
    pub team: TeamName,
    pub id: BuildId,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct GetCached {
    pub team: TeamName,
    pub key: CacheKey,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct GetBuildBase {
    pub team: TeamName,
    pub name: SnapshotName,
}
