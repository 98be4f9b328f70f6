//! Templates and their builds.

use anyhow::{Context, Result};
use forkyard_agent_protocol::build::ImageConfig;
use forkyard_model::{BuildId, TemplateName};
use reqwest::{Body, Method, StatusCode};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio_util::io::ReaderStream;

use super::{Answer, Api, Failure, NOT_A_GATEWAY};
use crate::recipe::Upload;
use crate::terminal::CHUNK_BYTES;

#[derive(Serialize, Deserialize)]
pub struct Build {
    #[serde(rename = "templateID")]
    pub template: TemplateName,
    #[serde(rename = "buildID")]
    pub id: BuildId,
}

#[derive(Deserialize)]
pub struct BuildStatus {
    pub status: String,
    pub logs: Vec<String>,
    pub reason: Option<Reason>,
}

#[derive(Deserialize)]
pub struct Reason {
    pub message: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Template {
    #[serde(rename = "templateID")]
    pub name: String,
    pub tags: Vec<String>,
    pub public: bool,
    pub cpu_count: u32,
    #[serde(rename = "memoryMB")]
    pub memory_mib: u32,
    #[serde(rename = "diskSizeMB")]
    pub disk_mib: u32,
    pub build_status: String,
    pub updated_at: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct BaseDescription {
    pub config: ImageConfig,
    pub pinned_image: Option<String>,
}

#[derive(Deserialize)]
struct Link {
    present: bool,
    url: String,
}

impl Api {
    pub async fn describe_base(&self, base: &impl Serialize) -> Result<BaseDescription> {
        match self.call(self.request(Method::POST, "/build-bases").json(base)).await {
            Err(error) if Failure::status(&error) == Some(StatusCode::NOT_FOUND) => Err(error.context(
                "the gateway is of an earlier release, and cannot say what a Dockerfile inherits; upgrade it first",
            )),
            described => described,
        }
    }

    pub async fn request_build(&self, request: &Value) -> Result<Build> {
        self.call(self.request(Method::POST, "/v3/templates").json(request)).await
    }

    /// Unless the team has uploaded it before.
    pub async fn upload(
        &self,
        Build { template, .. }: &Build,
        Upload { hash, file }: Upload,
    ) -> Result<()> {
        let Link { present, url } = self
            .call(self.request(Method::GET, &format!("/templates/{template}/files/{hash}")))
            .await?;
        if !present {
            // By the address that is known to reach the gateway.
            let (_, ticket) = url.rsplit_once('/').context(NOT_A_GATEWAY)?;
            let contents =
                ReaderStream::with_capacity(tokio::fs::File::from_std(file), CHUNK_BYTES);
            self.send(
                self.keyless(Method::PUT, &format!("/uploads/{ticket}"))
                    .body(Body::wrap_stream(contents)),
            )
            .await?;
        }
        Ok(())
    }

    pub async fn start_build(
        &self,
        Build { template, id }: &Build,
        plan: &impl Serialize,
    ) -> Result<()> {
        self.send(
            self.request(Method::POST, &format!("/v2/templates/{template}/builds/{id}")).json(plan),
        )
        .await
        .map(drop)
    }

    pub async fn build_status(
        &self,
        Build { template, id }: &Build,
        seen: usize,
    ) -> Result<BuildStatus> {
        let request =
            self.request(Method::GET, &format!("/templates/{template}/builds/{id}/status"));
        self.call(request.query(&[("logsOffset", seen)])).await
    }

    pub async fn has_template(&self, name: &forkyard_model::SnapshotName) -> Result<bool> {
        match self.send(self.request(Method::GET, &format!("/templates/aliases/{name}"))).await {
            Err(error) if Failure::status(&error) == Some(StatusCode::NOT_FOUND) => Ok(false),
            answer => answer.map(|_| true),
        }
    }

    pub async fn templates(&self) -> Result<Vec<Answer<Template>>> {
        self.pages(|| self.request(Method::GET, "/v2/templates"), usize::MAX).await
    }

    pub async fn template(&self, name: &TemplateName) -> Result<Answer<Template>> {
        self.call(self.request(Method::GET, &format!("/v2/templates/{name}"))).await
    }

    pub async fn share_template(
        &self,
        name: &TemplateName,
        public: bool,
    ) -> Result<Answer<Template>> {
        self.call(
            self.request(Method::PATCH, &format!("/v2/templates/{name}"))
                .json(&json!({"public": public})),
        )
        .await
    }

    pub async fn prune_build_cache(&self) -> Result<()> {
        self.send(self.request(Method::DELETE, "/build-cache")).await.map(drop)
    }
}
