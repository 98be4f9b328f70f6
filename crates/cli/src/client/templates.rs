//! Templates and their builds.

use anyhow::{Context, Result};
use forkyard_api_types::{
    BaseDescription, BaseRequest, BuildRequest, BuildStatus, RequestedBuild, ShareRequest,
    StartBuildRequest, Template, UploadLink,
};
use forkyard_model::TemplateName;
use reqwest::{Body, Method, StatusCode};
use tokio_util::io::ReaderStream;

use super::{Answer, Api, Failure, NOT_A_GATEWAY};
use crate::recipe::Upload;
use crate::terminal::CHUNK_BYTES;

impl Api {
    pub async fn describe_base(&self, base: &BaseRequest) -> Result<BaseDescription> {
        match self.call(self.with_body(Method::POST, "/build-bases", base)).await {
            Err(error) if Failure::status(&error) == Some(StatusCode::NOT_FOUND) => Err(error.context(
                "the gateway is of an earlier release, and cannot say what a Dockerfile inherits; upgrade it first",
            )),
            described => described,
        }
    }

    pub async fn request_build(&self, request: &BuildRequest) -> Result<RequestedBuild> {
        self.call(self.with_body(Method::POST, "/v3/templates", request)).await
    }

    /// Uploads an archive, unless the team has uploaded it before.
    pub async fn upload(
        &self,
        RequestedBuild { template_id: template, .. }: &RequestedBuild,
        Upload { hash, file }: Upload,
    ) -> Result<()> {
        let UploadLink { present, url } = self
            .call(self.request(Method::GET, &format!("/templates/{template}/files/{hash}")))
            .await?;
        if !present {
            // Only the link's ticket is used, since this client's own URL is known to reach the
            // gateway.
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
        RequestedBuild { template_id: template, build_id: id, .. }: &RequestedBuild,
        plan: &StartBuildRequest,
    ) -> Result<()> {
        let path = format!("/v2/templates/{template}/builds/{id}");
        self.send(self.with_body(Method::POST, &path, plan)).await.map(drop)
    }

    pub async fn build_status(
        &self,
        RequestedBuild { template_id: template, build_id: id, .. }: &RequestedBuild,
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
        let path = format!("/v2/templates/{name}");
        self.call(self.with_body(Method::PATCH, &path, &ShareRequest { public })).await
    }

    pub async fn prune_build_cache(&self) -> Result<()> {
        self.send(self.request(Method::DELETE, "/build-cache")).await.map(drop)
    }
}
