//! Forking a sandbox or a snapshot.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{Autosave, ErrorBody, Hidden, Network, Sandbox};

#[derive(Default, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct ForkRequest {
    /// The fork makes this many children, all alike. The default is 1.
    #[schema(minimum = 1, maximum = 1000)]
    pub count: Option<usize>,
    /// The fork makes one child for each entry. Give this or `count`, not both.
    #[schema(min_items = 1, max_items = 1000)]
    pub children: Option<Vec<ChildRequest>>,
    /// Each child is killed or paused after this many seconds. The default is 300.
    pub timeout: Option<i64>,
    /// With true, each child is paused, with its memory, at its timeout. The default is the
    /// source's setting.
    pub auto_pause: Option<bool>,
    /// A paused child is deleted after this many seconds. The default is the source's setting.
    pub paused_retention_seconds: Option<i64>,
    /// Each child keeps this many checkpoints. The default is the source's setting.
    #[schema(maximum = 64)]
    pub checkpoints: Option<u32>,
    /// The default is the source's setting.
    pub autosave: Option<Autosave>,
    /// With false and no `network`, the children reach nothing, whatever the source may reach.
    #[serde(rename = "allow_internet_access")]
    pub allow_internet_access: Option<bool>,
    /// If either this or `allow_internet_access` is given, the two replace the source's policy.
    pub network: Option<Network>,
}

/// A child's metadata and variables are laid over those of its source.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct ChildRequest {
    pub metadata: Option<BTreeMap<String, String>>,
    #[schema(value_type = Option<BTreeMap<String, String>>)]
    pub env_vars: Option<Hidden<BTreeMap<String, String>>>,
}

/// The outcome of one child of a fork. It has either `sandbox` or `error`.
#[derive(Serialize, Deserialize, ToSchema)]
pub struct ForkResult {
    /// The child's position in the request, counted from zero.
    pub index: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sandbox: Option<Sandbox>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<ErrorBody>,
}
