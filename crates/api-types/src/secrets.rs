//! Secrets, which header rules put into a guest's requests.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{Hidden, Time};

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct SecretRequest {
    /// The name must be unique in the team. Letter case does not matter.
    pub name: String,
    #[schema(value_type = String, write_only)]
    pub value: Hidden<String>,
    pub metadata: Option<BTreeMap<String, String>>,
    /// With true, a rule reaches the secret only by a placeholder that cannot be guessed, and not
    /// by its name.
    pub randomized_placeholder: Option<bool>,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct SecretUpdate {
    #[schema(value_type = String, write_only)]
    pub value: Hidden<String>,
    /// If metadata is given, it replaces the secret's old metadata.
    pub metadata: Option<BTreeMap<String, String>>,
}

/// Describes a secret. No route returns a secret's value.
#[derive(Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Secret {
    #[serde(rename = "secretID")]
    pub secret_id: String,
    pub name: String,
    pub current_version: u32,
    pub metadata: BTreeMap<String, String>,
    pub created_at: Time,
    pub updated_at: Time,
    pub randomized_placeholder: bool,
    /// This text stands for the secret in a header rule. The answer to an update leaves it out.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub placeholder: Option<String>,
}
