//! Response bodies.

use std::collections::BTreeMap;
use std::time::Duration;

use forkyard_guest::envd;
use forkyard_model::UnixMillis;
use forkyard_rpc::control::Located;
use forkyard_rpc::worker;
use jiff::Timestamp;
use serde::Serialize;
use utoipa::ToSchema;

use crate::api_error::ApiError;

/// What every answer says of a sandbox.
#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Identity {
    #[serde(rename = "sandboxID")]
    sandbox_id: String,
    #[serde(rename = "templateID")]
    template_id: String,
    /// The template's name again.
    alias: String,
    /// The worker that runs it.
    #[serde(rename = "workerID")]
    worker_id: String,
    /// The worker's name again.
    #[serde(rename = "clientID")]
    client_id: String,
    envd_version: &'static str,
    cpu_count: u32,
    #[serde(rename = "memoryMB")]
    memory_mb: u32,
    /// For `X-Access-Token` on requests into the sandbox. Lists leave it out.
    #[serde(skip_serializing_if = "Option::is_none")]
    envd_access_token: Option<String>,
}

impl Identity {
    fn of(Located { sandbox, .. }: &Located, token: Option<String>) -> Self {
        Self {
            sandbox_id: sandbox.id.to_string(),
            template_id: sandbox.template.to_string(),
            alias: sandbox.template.to_string(),
            worker_id: sandbox.worker.to_string(),
            client_id: sandbox.worker.to_string(),
            envd_version: envd::VERSION,
            cpu_count: sandbox.shape.vcpus,
            memory_mb: sandbox.shape.memory_mib,
            envd_access_token: token,
        }
    }
}

/// A sandbox that is ready for use.
#[derive(Serialize, ToSchema)]
pub struct Sandbox {
    #[serde(flatten)]
    identity: Identity,
    /// From create and fork.
    #[serde(skip_serializing_if = "Option::is_none")]
    timings: Option<Timings>,
}

impl Sandbox {
    pub fn of(located: &Located, token: String, timings: Option<worker::Timings>) -> Self {
        let millis = |time: Duration| time.as_micros() as f64 / 1000.0;
        let timings = timings.map(|timings| Timings {
            wait_ms: millis(timings.wait),
            restore_ms: millis(timings.restore),
            handshake_ms: millis(timings.handshake),
        });
        Self { identity: Identity::of(located, Some(token)), timings }
    }
}

/// Where the start's time went on the worker, in milliseconds.
#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Timings {
    /// Waiting for the snapshot's capture or upload, and for a VMM.
    wait_ms: f64,
    /// Mapping memory and loading the devices.
    restore_ms: f64,
    /// The guest taking its new identity.
    handshake_ms: f64,
}

/// One child of a fork.
#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub enum ForkResult {
    Sandbox(Sandbox),
    Error(ApiError),
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct SandboxDetail {
    #[serde(flatten)]
    identity: Identity,
    #[schema(value_type = String, format = DateTime)]
    started_at: Timestamp,
    #[schema(value_type = String, format = DateTime)]
    end_at: Timestamp,
    #[serde(rename = "diskSizeMB")]
    disk_size_mb: u32,
    /// Always `running`.
    state: &'static str,
    metadata: BTreeMap<String, String>,
    /// Always null. The SDKs need the field.
    paused_retention_seconds: Option<u64>,
    /// Always null. The SDKs need the field.
    expires_at: Option<String>,
    /// The sandbox that it was forked from.
    #[serde(rename = "parentID")]
    parent_id: Option<String>,
    /// Whether the snapshot that it started from is in object storage.
    durable: bool,
    /// Its worker's lease has lapsed, so whether it still runs is unknown.
    worker_silent: bool,
}

impl SandboxDetail {
    pub fn of(located: &Located, token: Option<String>) -> Self {
        let sandbox = &located.sandbox;
        Self {
            identity: Identity::of(located, token),
            started_at: timestamp(sandbox.started_at),
            end_at: timestamp(sandbox.deadline),
            disk_size_mb: sandbox.shape.disk_mib,
            state: "running",
            metadata: sandbox.spec.metadata.clone(),
            paused_retention_seconds: None,
            expires_at: None,
            parent_id: sandbox.parent.as_ref().map(ToString::to_string),
            durable: located.durable,
            worker_silent: located.worker_silent,
        }
    }
}

fn timestamp(UnixMillis(millis): UnixMillis) -> Timestamp {
    let millis = i64::try_from(millis).unwrap_or(i64::MAX);
    Timestamp::from_millisecond(millis).unwrap_or(Timestamp::MAX)
}
