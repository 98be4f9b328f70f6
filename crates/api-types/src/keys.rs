//! API keys and sealing keys.

use forkyard_model::TeamName;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::Time;

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct KeyRequest {
    /// The label says what the key is for.
    pub label: Option<String>,
    /// The scopes are any of `read`, `write`, `secrets`, `audit`, `operator` and `monitor`. The
    /// default is `write` and `secrets`.
    pub scopes: Option<Vec<String>>,
    /// The key stops working after this many seconds. By default it never expires.
    pub ttl_seconds: Option<i64>,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Key {
    #[serde(rename = "keyID")]
    pub key_id: String,
    #[schema(value_type = String)]
    pub team: TeamName,
    pub label: String,
    pub scopes: Vec<String>,
    pub created_at: Time,
    pub expires_at: Option<Time>,
    pub revoked_at: Option<Time>,
    /// The key itself is in the answer that issues it, and is never shown again.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub key: Option<String>,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct SealingKey {
    pub id: String,
    /// The key's position in this gateway's `sealing.keys`, counted from 1. It is null if the
    /// gateway lacks the key.
    pub place: Option<usize>,
    /// This many values in the catalog are sealed under the key. Backups are not counted.
    pub values: u64,
    /// True if the region writes with the key.
    #[serde(default)]
    #[schema(required)]
    pub in_use: bool,
    /// True if the key is in use, and the region may have objects from before it began to encrypt.
    #[serde(default)]
    #[schema(required)]
    pub with_plaintext: bool,
    /// These nodes lack the key, or do not answer. A region begins to use a key only when this list
    /// is empty.
    #[serde(default)]
    #[schema(required)]
    pub lacked_by: Vec<String>,
}
