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

/// The team's own and the public ones.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ListTemplates {
    pub team: TeamName,
    /// With it, the answer is that one, or a rejection.
    pub called: Option<TemplateName>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct TemplateView {
    pub template: TeamTemplate,
    /// Newest first, and without their logs. A list has only the default and the newest, and
    /// another team's template only those that have tags.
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
