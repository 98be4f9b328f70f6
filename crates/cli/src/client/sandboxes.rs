//! A sandbox's life, from create to kill.

use std::collections::BTreeMap;

use anyhow::Result;
use forkyard_model::limits::MAX_LIST_PAGE;
use forkyard_model::{Placement, SandboxId, SnapshotName};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use reqwest::{Method, StatusCode};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{Answer, Api, Failure};

pub(super) const PLACEMENT_HEADER: &str = "forkyard-placement";

pub type Pairs = BTreeMap<String, String>;

/// Times are in seconds, and `None` leaves a choice to the region.
#[derive(Default)]
pub struct NewSandbox {
    /// A template, or a kept snapshot's name or id.
    pub from: Option<SnapshotName>,
    pub timeout: Option<u64>,
    pub env: Pairs,
    pub metadata: Pairs,
    pub placement: Placement,
    pub pause_on_timeout: bool,
    pub disk_only: bool,
    pub wake: bool,
    pub retention: Option<u64>,
    pub checkpoints: Option<u32>,
    /// Each volume's name, and its path.
    pub mounts: Vec<(String, String)>,
}

#[derive(Deserialize)]
pub struct Started {
    #[serde(rename = "sandboxID")]
    pub id: SandboxId,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Listed {
    #[serde(rename = "sandboxID")]
    pub id: SandboxId,
    #[serde(rename = "templateID")]
    pub template: String,
    pub state: String,
    #[serde(rename = "workerID")]
    pub worker: Option<String>,
    pub worker_silent: bool,
    #[serde(rename = "parentID")]
    pub parent: Option<String>,
    pub end_at: String,
    /// When a paused one is deleted.
    pub expires_at: Option<String>,
    pub metadata: Pairs,
}

#[derive(Default)]
pub struct Filter {
    pub metadata: Vec<(String, String)>,
    pub template: Option<SnapshotName>,
    pub state: Option<String>,
}

impl Listed {
    pub fn is_paused(&self) -> bool {
        self.state == "paused"
    }
}

impl Api {
    pub async fn create(&self, new: &NewSandbox) -> Result<Answer<Started>> {
        let mounts = new.mounts.iter().map(|(name, path)| json!({"name": name, "path": path}));
        let body = json!({
            "volumeMounts": mounts.collect::<Vec<_>>(),
            "templateID": new.from.as_ref().map_or("base", SnapshotName::as_str),
            "timeout": new.timeout,
            "envVars": new.env,
            "metadata": new.metadata,
            "autoPause": new.pause_on_timeout,
            "autoPauseMemory": new.disk_only.then_some(false),
            "autoResume": new.wake.then(|| json!({"enabled": true})),
            "pausedRetentionSeconds": new.retention,
            "checkpoints": new.checkpoints,
        });
        let request = self.request(Method::POST, "/v2/sandboxes").json(&body);
        self.call(request.header(PLACEMENT_HEADER, new.placement.as_str())).await
    }

    pub async fn detail<T: DeserializeOwned>(&self, id: &SandboxId) -> Result<T> {
        self.call(self.request(Method::GET, &format!("/sandboxes/{id}"))).await
    }

    /// Newest first: all of them, or at least `enough`.
    pub async fn list(&self, filter: &Filter, enough: usize) -> Result<Vec<Answer<Listed>>> {
        let once = |text: &str| utf8_percent_encode(text, NON_ALPHANUMERIC).to_string();
        let encode = |(key, value): &(String, String)| {
            format!("{}={}", once(&once(key)), once(&once(value)))
        };
        let metadata = filter.metadata.iter().map(encode).collect::<Vec<_>>().join("&");
        let request = || {
            (self.request(Method::GET, "/v2/sandboxes"))
                .query(&[("metadata", &metadata)])
                .query(&[("template", &filter.template)])
                .query(&[("state", &filter.state)])
                .query(&[("limit", enough.min(MAX_LIST_PAGE))])
        };
        self.pages(request, enough).await
    }

    /// False if it was paused already.
    pub async fn pause(&self, id: &SandboxId, memory: bool) -> Result<bool> {
        let request = self.slow_post(&format!("/sandboxes/{id}/pause"), &json!({"memory": memory}));
        match self.send(request).await {
            Ok(_) => Ok(true),
            Err(error) if Failure::status(&error) == Some(StatusCode::CONFLICT) => Ok(false),
            Err(error) => Err(error),
        }
    }

    /// Resumes it if it is paused, and sees that it has at least `timeout` seconds left.
    pub async fn connect<T: DeserializeOwned>(
        &self,
        id: &SandboxId,
        timeout: Option<u64>,
    ) -> Result<T> {
        self.call(self.slow_post(&format!("/v2/sandboxes/{id}/connect"), &Timeout { timeout }))
            .await
    }

    pub async fn set_timeout(&self, id: &SandboxId, timeout: u64) -> Result<()> {
        let request = self.request(Method::POST, &format!("/sandboxes/{id}/timeout"));
        self.send(request.json(&Timeout { timeout: Some(timeout) })).await.map(drop)
    }

    pub async fn kill(&self, id: &SandboxId) -> Result<()> {
        self.send(self.request(Method::DELETE, &format!("/sandboxes/{id}"))).await.map(drop)
    }
}

#[derive(Serialize)]
struct Timeout {
    timeout: Option<u64>,
}
