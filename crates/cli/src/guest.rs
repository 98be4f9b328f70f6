//! Requests into one sandbox, through the gateway's proxy.

use anyhow::Result;
use forkyard_guest::envd;
use forkyard_guest::link::AGENT_PORT;
use forkyard_model::SandboxId;
use reqwest::header::AUTHORIZATION;
use reqwest::{Method, RequestBuilder, Response};
use serde::{Deserialize, Serialize};

use crate::api::Api;

pub struct Guest {
    api: Api,
    id: SandboxId,
    token: String,
    user: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Detail {
    envd_access_token: String,
}

impl Guest {
    /// Unlike the API's `connect`, this leaves the sandbox's timeout alone.
    pub async fn open(api: Api, id: SandboxId, user: String) -> Result<Self> {
        let detail: Detail =
            api.call(api.request(Method::GET, &format!("/sandboxes/{id}"))).await?;
        Ok(Self { api, id, token: detail.envd_access_token, user })
    }

    pub fn rpc(&self, procedure: &str) -> RequestBuilder {
        self.request(Method::POST, procedure).header(AUTHORIZATION, envd::authorization(&self.user))
    }

    pub fn file(&self, method: Method, path: &str) -> RequestBuilder {
        self.request(method, "/files").query(&[("path", path), ("username", &self.user)])
    }

    pub async fn send(&self, request: RequestBuilder) -> Result<Response> {
        self.api.send(request).await
    }

    pub async fn unary(&self, procedure: &str, message: &impl Serialize) -> Result<Response> {
        self.send(self.rpc(procedure).json(message)).await
    }

    /// Why an answer stopped half way: the sandbox's end, if that is known.
    pub async fn broke_off(&self) -> anyhow::Error {
        let detail = self.api.request(Method::GET, &format!("/sandboxes/{}", self.id));
        let lost = format!("the connection to sandbox {} was lost", self.id);
        match self.api.send(detail).await {
            Ok(_) => anyhow::anyhow!("{lost}; `forkyard ls` shows whether it still runs"),
            Err(error) => error.context(lost),
        }
    }

    fn request(&self, method: Method, path: &str) -> RequestBuilder {
        (self.api.keyless(method, path))
            .header("e2b-sandbox-id", self.id.as_str())
            .header("e2b-sandbox-port", AGENT_PORT)
            .header("x-access-token", &self.token)
    }
}
