//! Builds the parts that several answers about a sandbox share.

use std::time::Duration;

use forkyard_agent_protocol::envd;
use forkyard_api_types::{Sandbox, SandboxSummary, Timings};
use forkyard_rpc::control::Located;

use crate::api::Api;
use crate::operations::Started;

pub fn summary_without_tokens(
    api: &Api,
    Located { sandbox, durable, .. }: &Located,
) -> SandboxSummary {
    SandboxSummary {
        sandbox_id: sandbox.id.clone(),
        template_id: sandbox.template.to_string(),
        alias: sandbox.template.to_string(),
        worker_id: sandbox.worker.to_string(),
        client_id: sandbox.worker.to_string(),
        envd_version: envd::VERSION.into(),
        cpu_count: sandbox.shape.vcpus,
        memory_mb: sandbox.shape.memory_mib,
        durable: *durable,
        domain: api.domain.as_ref().map(ToString::to_string),
        envd_access_token: None,
        traffic_access_token: None,
    }
}

/// The summary has the sandbox's tokens only if the caller's key has the scope `write`.
pub fn summary(api: &Api, located: &Located) -> SandboxSummary {
    let mut summary = summary_without_tokens(api, located);
    if api.may_write {
        let id = &located.sandbox.id;
        summary.envd_access_token = Some(api.operations.token_of(id));
        summary.traffic_access_token = Some(api.operations.traffic_token_of(id));
    }
    summary
}

pub fn started_sandbox(api: &Api, Started { located, timings }: Started) -> Sandbox {
    let timings = Timings {
        wait_ms: millis(timings.wait),
        restore_ms: millis(timings.restore),
        handshake_ms: millis(timings.handshake),
    };
    Sandbox { summary: summary(api, &located), timings: Some(timings) }
}

/// Answers give durations in milliseconds, to the microsecond.
pub fn millis(time: Duration) -> f64 {
    time.as_micros() as f64 / 1000.0
}
