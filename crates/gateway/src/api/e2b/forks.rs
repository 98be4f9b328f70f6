//! Forks a sandbox.

use std::collections::BTreeMap;

use axum::Json;
use axum::body::Body;
use axum::response::{IntoResponse, Response};
use forkyard_catalog::Source;
use forkyard_model::{Contents, OnTimeout, Setting};
use futures::StreamExt;
use http::header::{ACCEPT, CONTENT_TYPE};
use http::{HeaderMap, StatusCode};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::answers::Sandbox;
use super::autosave::Autosave;
use super::network::Network;
use crate::api::extract::{Id, Object, Placed, Unkeyed};
use crate::api::fields::{Hidden, kept_for};
use crate::api::{Answer, Api};
use crate::api_error::ApiError;
use crate::operations::{Forked, NewChild, NewFork};

const LINES: &str = "application/x-ndjson";

#[derive(Deserialize, ToSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct ForkRequest {
    /// How many children, all alike; 1 unless given.
    #[schema(minimum = 1, maximum = 1000)]
    count: Option<usize>,
    /// In place of `count`.
    #[schema(min_items = 1, max_items = 1000)]
    children: Option<Vec<ChildRequest>>,
    /// Seconds until each child's timeout; 300 unless given.
    timeout: Option<i64>,
    /// Whether each is paused, with its memory, at its timeout; as the source unless given.
    auto_pause: Option<bool>,
    /// How long each is kept once paused; as the source unless given.
    paused_retention_seconds: Option<i64>,
    /// How many checkpoints each keeps; as the source unless given.
    #[schema(maximum = 64)]
    checkpoints: Option<u32>,
    /// As the source unless given.
    autosave: Option<Autosave>,
    /// With false and no `network`, the children reach nothing, whatever the source may.
    #[serde(rename = "allow_internet_access")]
    allow_internet_access: Option<bool>,
    /// This and `allow_internet_access` replace the source's policy, if either is given.
    network: Option<Network>,
}

/// What is laid over the source's own.
#[derive(Deserialize, ToSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct ChildRequest {
    metadata: Option<BTreeMap<String, String>>,
    #[schema(value_type = Option<BTreeMap<String, String>>)]
    env_vars: Option<Hidden<BTreeMap<String, String>>>,
}

/// One child of a fork. It has either `sandbox` or `error`.
#[derive(Serialize, ToSchema)]
pub struct ForkResult {
    /// Its place in the request, from zero.
    index: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    sandbox: Option<Sandbox>,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<ApiError>,
}

/// Fork a sandbox, which stays as it is: running or paused
#[utoipa::path(post, path = "/sandboxes/{sandboxID}/fork", request_body = ForkRequest,
    params(
        ("sandboxID" = String, Path),
        ("Forkyard-Placement" = Option<String>, Header, description = "same-host, other-host or spread"),
    ),
    responses((status = 201,
        description = "Every child, in order; or, if `Accept` says so, a line for each once it is ready",
        content((Vec<ForkResult> = "application/json"), (ForkResult = "application/x-ndjson")),
    )),
)]
pub async fn fork(
    api: Api,
    Id(parent): Id,
    placed: Placed,
    _: Unkeyed,
    headers: HeaderMap,
    Object(request): Object<ForkRequest>,
) -> Answer<Response> {
    let children = request.commit(&api, Source::Sandbox(parent), placed).await?;
    Ok(answer(api, children, &headers).await)
}

impl ForkRequest {
    pub async fn commit(
        self,
        api: &Api,
        source: Source,
        Placed(placement): Placed,
    ) -> Answer<Forked> {
        let on_timeout = self.auto_pause.map(|pauses| match pauses {
            true => OnTimeout::Pause(Contents::Everything),
            false => OnTimeout::Kill,
        });
        let retention = kept_for("pausedRetentionSeconds", self.paused_retention_seconds)?;
        let settings = [
            on_timeout.map(Setting::OnTimeout),
            retention.map(Some).map(Setting::Retention),
            self.checkpoints.map(Setting::Checkpoints),
            self.autosave.map(Autosave::setting),
        ];
        let settings = settings.into_iter().flatten().collect();
        let child = |ChildRequest { metadata, env_vars }| NewChild {
            metadata: metadata.unwrap_or_default(),
            env: env_vars.unwrap_or_default().0,
        };
        let children = match (self.children, self.count) {
            (Some(_), Some(_)) => {
                return Err(ApiError::bad_request("give either count or children, not both"));
            }
            (Some(children), None) => children.into_iter().map(child).collect(),
            (None, count) => NewChild::identical(count.unwrap_or(1))?,
        };
        let lifetime = api.lifetime(self.timeout)?;
        let network = match (self.network, self.allow_internet_access) {
            (None, None) => None,
            (network, internet) => Some(network.unwrap_or_default().replacement(internet)?),
        };
        let new = NewFork { source, children, settings, network, lifetime, placement };
        Ok(api.operations.fork(new).await?)
    }
}

pub async fn answer(api: Api, children: Forked, headers: &HeaderMap) -> Response {
    let results = children.map(move |(index, outcome)| match outcome {
        Ok(started) => {
            ForkResult { index, sandbox: Some(Sandbox::started(&api, started)), error: None }
        }
        Err(error) => ForkResult { index, sandbox: None, error: Some(error.into()) },
    });
    let mut accepted = headers.get_all(ACCEPT).iter().filter_map(|value| value.to_str().ok());
    if accepted.any(|types| types.to_ascii_lowercase().contains(LINES)) {
        let lines = results.map(|result| serde_json::to_string(&result).map(|json| json + "\n"));
        let body = Body::from_stream(lines);
        return (StatusCode::CREATED, [(CONTENT_TYPE, LINES)], body).into_response();
    }
    let mut results: Vec<_> = results.collect().await;
    results.sort_by_key(|result| result.index);
    (StatusCode::CREATED, Json(results)).into_response()
}
