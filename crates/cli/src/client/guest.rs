//! Requests into one sandbox, through the gateway's proxy.

use std::io;

use anyhow::{Context, Result};
use bytes::Bytes;
use forkyard_agent_protocol::link::AGENT_PORT;
use forkyard_agent_protocol::{envd, logs, tunnel};
use forkyard_api_types::{ErrorKind, SandboxSummary};
use forkyard_model::SandboxId;
use futures::Stream;
use reqwest::header::{AUTHORIZATION, CONNECTION, CONTENT_TYPE, UPGRADE};
use reqwest::{Body, Method, RequestBuilder, Response, Upgraded};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{Api, Failure, JsonLines, json_lines, small_json};

#[derive(Clone)]
pub struct Guest {
    pub(super) api: Api,
    id: SandboxId,
    token: String,
    user: String,
}

#[derive(Deserialize)]
struct Stat {
    entry: Entry,
}

#[derive(Deserialize)]
pub struct Entry {
    r#type: String,
    #[serde(default)]
    pub mode: u32,
}

/// A file that is being downloaded.
pub struct Download<'a> {
    guest: &'a Guest,
    body: Response,
}

impl Api {
    /// Gets access to a sandbox, and leaves its state and timeout alone.
    pub async fn open(&self, id: &SandboxId, user: &str) -> Result<Guest> {
        self.guest(user, self.detail(id).await?.summary)
    }

    /// Gets access to a sandbox, resumes it, and makes sure that it has at least `timeout` seconds
    /// left.
    pub async fn open_for(&self, id: &SandboxId, user: &str, timeout: u64) -> Result<Guest> {
        self.guest(user, self.connect(id, Some(timeout)).await?.fields.summary)
    }

    fn guest(&self, user: &str, sandbox: SandboxSummary) -> Result<Guest> {
        let token = sandbox.envd_access_token.context(
            "the gateway gave no access token for the sandbox; use a key with the scope `write`",
        )?;
        Ok(Guest { api: self.clone(), id: sandbox.sandbox_id, token, user: user.to_owned() })
    }
}

impl Guest {
    pub async fn stat(&self, path: &str) -> Result<Entry> {
        let stat: Stat = self.unary("/filesystem.Filesystem/Stat", &json!({"path": path})).await?;
        Ok(stat.entry)
    }

    pub async fn read(&self, path: &str) -> Result<Download<'_>> {
        self.read_from(path, 0).await
    }

    pub async fn read_from(&self, path: &str, offset: u64) -> Result<Download<'_>> {
        let offset = (offset > 0).then_some(offset);
        let request = self.file(Method::GET, path).query(&[("offset", offset)]);
        Ok(Download { guest: self, body: self.api.send(request).await? })
    }

    pub async fn write(
        &self,
        path: &str,
        chunks: impl Stream<Item = io::Result<Bytes>> + Send + 'static,
    ) -> Result<()> {
        let request = self.file(Method::POST, path).body(Body::wrap_stream(chunks));
        self.api.send(request.header(CONTENT_TYPE, "application/octet-stream")).await.map(drop)
    }

    pub async fn logs(&self, follow: bool) -> Result<JsonLines<logs::Line>> {
        let request = self.request(Method::GET, logs::PATH).query(&[("follow", follow)]);
        self.api.send(request).await.map(json_lines)
    }

    /// A connection to one of the guest's TCP ports.
    pub async fn tunnel(&self, port: u16) -> Result<Upgraded> {
        let request = (self.request(Method::GET, tunnel::PATH).query(&[("port", port)]))
            .header(CONNECTION, "upgrade")
            .header(UPGRADE, tunnel::PROTOCOL);
        let answer = self.api.send(request).await?;
        answer.upgrade().await.context("the gateway, or a proxy before it, allows no HTTP upgrade")
    }

    /// Finds out why an answer stopped half way, such as that the sandbox ended or was paused.
    pub async fn disconnect_cause(&self) -> anyhow::Error {
        let lost = format!("the connection to sandbox {} was lost", self.id);
        let why = match self.api.detail(&self.id).await {
            Ok(now) if now.is_paused() => {
                Failure::new(ErrorKind::Request, "it is paused; resume it")
            }
            Ok(_) => {
                Failure::new(ErrorKind::Infrastructure, "it was rolled back, or a node failed")
            }
            Err(error) => error.into(),
        };
        anyhow::Error::new(why).context(lost)
    }

    pub(super) async fn unary<T: DeserializeOwned>(
        &self,
        procedure: &str,
        message: &impl Serialize,
    ) -> Result<T> {
        let answer = self.api.send(self.rpc(procedure).json(message)).await?;
        small_json(answer).await.context("the sandbox's answer is malformed")
    }

    pub(super) fn rpc(&self, procedure: &str) -> RequestBuilder {
        self.request(Method::POST, procedure).header(AUTHORIZATION, envd::authorization(&self.user))
    }

    fn file(&self, method: Method, path: &str) -> RequestBuilder {
        self.request(method, "/files").query(&[("path", path), ("username", &self.user)])
    }

    fn request(&self, method: Method, path: &str) -> RequestBuilder {
        (self.api.keyless(method, path))
            .header("e2b-sandbox-id", self.id.as_str())
            .header("e2b-sandbox-port", AGENT_PORT)
            .header("x-access-token", &self.token)
    }
}

impl Entry {
    pub fn is_folder(&self) -> bool {
        self.r#type == "FILE_TYPE_DIRECTORY"
    }
}

impl Download<'_> {
    pub async fn chunk(&mut self) -> Result<Option<Bytes>> {
        match self.body.chunk().await {
            Ok(chunk) => Ok(chunk),
            Err(_) => Err(self.guest.disconnect_cause().await),
        }
    }
}
