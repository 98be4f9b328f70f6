//! A sandbox's life, from create to kill.

use std::collections::BTreeMap;

use anyhow::Result;
use forkyard_api_types::{
    ConnectRequest, CreateRequest, PauseRequest, Sandbox, SandboxDetail, TimeoutRequest,
};
use forkyard_model::limits::MAX_LIST_PAGE;
use forkyard_model::{Placement, SandboxId, SnapshotName};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use reqwest::{Method, StatusCode};

use super::{Answer, Api, Failure, signed_seconds};

pub(super) const PLACEMENT_HEADER: &str = "forkyard-placement";

pub type Pairs = BTreeMap<String, String>;

#[derive(Default)]
pub struct Filter {
    pub metadata: Vec<(String, String)>,
    pub template: Option<SnapshotName>,
    pub state: Option<String>,
}

impl Api {
    /// Without `from`, the sandbox starts from the template `base`.
    pub async fn create(
        &self,
        from: Option<&SnapshotName>,
        placement: Placement,
        request: CreateRequest,
    ) -> Result<Answer<Sandbox>> {
        let template_id = Some(from.map_or("base", SnapshotName::as_str).to_owned());
        // The first create at a new size waits for a variant of the template to be stored.
        let request = self.slow_post("/v2/sandboxes", &CreateRequest { template_id, ..request });
        self.call(request.header(PLACEMENT_HEADER, placement.as_str())).await
    }

    pub async fn detail(&self, id: &SandboxId) -> Result<SandboxDetail> {
        self.call(self.request(Method::GET, &format!("/sandboxes/{id}"))).await
    }

    /// Lists sandboxes, newest first. It stops once it has at least `enough`.
    pub async fn list(&self, filter: &Filter, enough: usize) -> Result<Vec<Answer<SandboxDetail>>> {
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

    /// Returns false if the sandbox was paused already.
    pub async fn pause(&self, id: &SandboxId, memory: bool) -> Result<bool> {
        let body = PauseRequest { memory: Some(memory), ..PauseRequest::default() };
        let request = self.slow_post(&format!("/sandboxes/{id}/pause"), &body);
        match self.send(request).await {
            Ok(_) => Ok(true),
            Err(error) if Failure::status(&error) == Some(StatusCode::CONFLICT) => Ok(false),
            Err(error) => Err(error),
        }
    }

    /// Resumes the sandbox if it is paused, and makes sure that it has at least `timeout` seconds
    /// left.
    pub async fn connect(&self, id: &SandboxId, timeout: Option<u64>) -> Result<Answer<Sandbox>> {
        let body =
            ConnectRequest { timeout: timeout.map(signed_seconds), ..ConnectRequest::default() };
        self.resume(id, body).await
    }

    pub async fn resume(&self, id: &SandboxId, body: ConnectRequest) -> Result<Answer<Sandbox>> {
        self.call(self.slow_post(&format!("/v2/sandboxes/{id}/connect"), &body)).await
    }

    pub async fn set_timeout(&self, id: &SandboxId, timeout: u64) -> Result<()> {
        let body = TimeoutRequest { timeout: signed_seconds(timeout) };
        self.send(self.with_body(Method::POST, &format!("/sandboxes/{id}/timeout"), &body))
            .await
            .map(drop)
    }

    pub async fn kill(&self, id: &SandboxId) -> Result<()> {
        self.send(self.request(Method::DELETE, &format!("/sandboxes/{id}"))).await.map(drop)
    }
}
