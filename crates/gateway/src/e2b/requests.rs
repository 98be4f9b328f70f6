//! Request bodies. A field that asks for what Forkyard cannot do is refused by name, and so is an
//! unknown one; `null` is the same as leaving a field out.

use std::collections::BTreeMap;
use std::time::Duration;

use forkyard_model::limits::DEFAULT_LIFETIME;
use forkyard_model::{InvalidSpec, Placement, Spec, TemplateName};
use serde::Deserialize;
use serde_json::Value;
use utoipa::ToSchema;

use crate::api_error::ApiError;
use crate::operations::{NewSandbox, Size};

#[derive(Deserialize, ToSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct CreateRequest {
    /// `base` unless given.
    #[serde(rename = "templateID")]
    template_id: Option<String>,
    /// Seconds until the sandbox ends; 300 unless given.
    timeout: Option<i64>,
    metadata: Option<BTreeMap<String, String>>,
    env_vars: Option<BTreeMap<String, String>>,
    /// Must be the template's.
    cpu_count: Option<u32>,
    /// Must be the template's.
    #[serde(rename = "memoryMB")]
    memory_mb: Option<u32>,
    /// Either value is accepted. Guests have no route out.
    #[serde(rename = "allow_internet_access")]
    _allow_internet_access: Option<bool>,
    /// Either value is accepted. Every sandbox needs its access token.
    #[serde(rename = "secure")]
    _secure: Option<bool>,
    /// Must be false.
    auto_pause: Option<bool>,
    /// Means nothing without `autoPause`.
    #[serde(rename = "autoPauseMemory")]
    _auto_pause_memory: Option<bool>,
    auto_resume: Option<AutoResume>,
    /// Must be null.
    paused_retention_seconds: Option<i64>,
    /// Must be empty.
    network: Option<BTreeMap<String, Value>>,
    /// Must be empty.
    volume_mounts: Option<Vec<Value>>,
    /// Must be empty.
    mcp: Option<BTreeMap<String, Value>>,
    /// Must be empty.
    iam: Option<BTreeMap<String, Value>>,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct AutoResume {
    /// Must be false.
    enabled: Option<bool>,
}

impl CreateRequest {
    pub fn into_new(self, placement: Placement) -> Result<NewSandbox, ApiError> {
        if let Some((field, reason)) = self.unsupported() {
            let message = format!("{field} is not supported: {reason}; leave it out");
            return Err(ApiError::bad_request(message));
        }
        let template = self.template_id.map_or(Ok(TemplateName::base()), |name| name.parse());
        Ok(NewSandbox {
            template: template.map_err(ApiError::bad_request)?,
            spec: Spec {
                metadata: self.metadata.unwrap_or_default(),
                env: self.env_vars.unwrap_or_default(),
            },
            size: Size { vcpus: self.cpu_count, memory_mib: self.memory_mb },
            lifetime: lifetime(self.timeout)?,
            placement,
        })
    }

    fn unsupported(&self) -> Option<(String, &'static str)> {
        if let Some(key) = first_setting(&self.network) {
            return Some((format!("network.{key}"), "guests have no route in or out"));
        }
        let no_pause = "sandboxes cannot be paused";
        let resumes = self.auto_resume.as_ref().and_then(|resume| resume.enabled);
        let mounts = self.volume_mounts.as_ref().is_some_and(|mounts| !mounts.is_empty());
        let mcp = self.mcp.as_ref().is_some_and(|servers| !servers.is_empty());
        [
            ("autoPause", self.auto_pause == Some(true), no_pause),
            ("autoResume", resumes == Some(true), no_pause),
            ("pausedRetentionSeconds", self.paused_retention_seconds.is_some(), no_pause),
            ("volumeMounts", mounts, "there are no volumes"),
            ("mcp", mcp, "there is no MCP gateway"),
            ("iam", first_setting(&self.iam).is_some(), "there is no workload identity"),
        ]
        .into_iter()
        .find_map(|(field, asked, reason)| asked.then(|| (field.to_owned(), reason)))
    }
}

/// The first key whose value asks for anything.
fn first_setting(settings: &Option<BTreeMap<String, Value>>) -> Option<&String> {
    let asks = |value: &Value| match value {
        Value::Null => false,
        Value::Array(items) => !items.is_empty(),
        Value::Object(fields) => !fields.is_empty(),
        _ => true,
    };
    settings.iter().flatten().find_map(|(key, value)| asks(value).then_some(key))
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct ForkRequest {
    /// 1 unless given.
    #[schema(minimum = 1, maximum = 1000)]
    pub count: Option<usize>,
    /// Seconds until each child ends; 300 unless given.
    pub timeout: Option<i64>,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct TimeoutRequest {
    /// Seconds from now until the sandbox ends.
    pub timeout: i64,
}

#[derive(Deserialize, ToSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct ConnectRequest {
    /// The sandbox lives at least this many seconds more; 300 unless given.
    pub timeout: Option<i64>,
    /// Means nothing to a sandbox that is running.
    #[serde(rename = "memory")]
    _memory: Option<bool>,
    /// Must be the sandbox's.
    cpu_count: Option<u32>,
    /// Must be the sandbox's.
    #[serde(rename = "memoryMB")]
    memory_mb: Option<u32>,
}

impl ConnectRequest {
    pub fn size(&self) -> Size {
        Size { vcpus: self.cpu_count, memory_mib: self.memory_mb }
    }
}

pub fn lifetime(timeout: Option<i64>) -> Result<Duration, InvalidSpec> {
    timeout.map_or(Ok(DEFAULT_LIFETIME), forkyard_model::lifetime)
}
