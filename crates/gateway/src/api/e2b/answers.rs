//! What several routes say of a sandbox.

use std::time::Duration;

use forkyard_agent_protocol::envd;
use forkyard_rpc::control::Located;
use serde::Serialize;
use utoipa::ToSchema;

use crate::api::Api;
use crate::operations::Started;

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
    /// The worker that runs it or, while it is paused, that last did.
    #[serde(rename = "workerID")]
    worker_id: String,
    /// The worker's name again.
    #[serde(rename = "clientID")]
    client_id: String,
    envd_version: &'static str,
    cpu_count: u32,
    #[serde(rename = "memoryMB")]
    memory_mb: u32,
    /// Whether the snapshot that it started from, or will resume from, is in object storage.
    durable: bool,
    /// Its preview URLs are `PORT-ID.domain`.
    #[serde(skip_serializing_if = "Option::is_none")]
    domain: Option<String>,
    /// For `X-Access-Token` on requests into the sandbox. Lists leave it out, and so does any answer
    /// to a key without the scope `write`.
    #[serde(skip_serializing_if = "Option::is_none")]
    envd_access_token: Option<String>,
    /// For `E2B-Traffic-Access-Token` on previews that are private, or that control a stock template.
    /// It is left out wherever `envdAccessToken` is.
    #[serde(skip_serializing_if = "Option::is_none")]
    traffic_access_token: Option<String>,
}

impl Identity {
    pub fn without_tokens(api: &Api, Located { sandbox, durable, .. }: &Located) -> Self {
        Self {
            sandbox_id: sandbox.id.to_string(),
            template_id: sandbox.template.to_string(),
            alias: sandbox.template.to_string(),
            worker_id: sandbox.worker.to_string(),
            client_id: sandbox.worker.to_string(),
            envd_version: envd::VERSION,
            cpu_count: sandbox.shape.vcpus,
            memory_mb: sandbox.shape.memory_mib,
            durable: *durable,
            domain: api.domain.as_ref().map(ToString::to_string),
            envd_access_token: None,
            traffic_access_token: None,
        }
    }

    pub fn of(api: &Api, located: &Located) -> Self {
        if !api.may_write {
            return Self::without_tokens(api, located);
        }
        let id = &located.sandbox.id;
        Self {
            envd_access_token: Some(api.operations.token_of(id)),
            traffic_access_token: Some(api.operations.traffic_token_of(id)),
            ..Self::without_tokens(api, located)
        }
    }
}

/// A sandbox that is ready for use.
#[derive(Serialize, ToSchema)]
pub struct Sandbox {
    #[serde(flatten)]
    identity: Identity,
    /// Connect leaves it out.
    #[serde(skip_serializing_if = "Option::is_none")]
    timings: Option<Timings>,
}

impl Sandbox {
    pub fn of(api: &Api, located: &Located) -> Self {
        Self { identity: Identity::of(api, located), timings: None }
    }

    pub fn started(api: &Api, Started { located, timings }: Started) -> Self {
        let millis = |time: Duration| time.as_micros() as f64 / 1000.0;
        let timings = Timings {
            wait_ms: millis(timings.wait),
            restore_ms: millis(timings.restore),
            handshake_ms: millis(timings.handshake),
        };
        Self { timings: Some(timings), ..Self::of(api, &located) }
    }
}

/// Where the start's time went on the worker, in milliseconds.
#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Timings {
    /// Waiting for the snapshot's capture, for a VMM, and for its turn among its siblings.
    wait_ms: f64,
    /// Mapping memory and loading the devices.
    restore_ms: f64,
    /// The guest taking its new identity.
    handshake_ms: f64,
}
