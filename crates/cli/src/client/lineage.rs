//! Forks, and the families that they make.

use anyhow::{Context, Result};
use forkyard_model::{Placement, SandboxId, SnapshotName};
use futures::TryStreamExt;
use reqwest::Method;
use reqwest::header::ACCEPT;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::sandboxes::{PLACEMENT_HEADER, Pairs, Started};
use super::{Answer, Api, Failure, JsonLines, json_lines};

pub enum Source {
    Sandbox(SandboxId),
    Snapshot(SnapshotName),
}

pub struct NewFork {
    pub source: Source,
    pub children: Vec<NewChild>,
    pub timeout: Option<u64>,
    pub placement: Placement,
    pub policy: ChildPolicy,
}

/// What is left out is the source's.
#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ChildPolicy {
    pub auto_pause: Option<bool>,
    pub paused_retention_seconds: Option<u64>,
    pub checkpoints: Option<u32>,
    /// With false, the children reach nothing.
    #[serde(rename = "allow_internet_access")]
    pub internet: Option<bool>,
}

/// What is laid over the source's own.
#[derive(Debug, Clone, Default, PartialEq, Serialize)]
pub struct NewChild {
    #[serde(rename = "envVars")]
    pub env: Pairs,
    pub metadata: Pairs,
}

#[derive(Deserialize)]
pub struct Child {
    /// Its place in the request, from 0.
    pub index: usize,
    #[serde(flatten)]
    pub birth: Birth,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Birth {
    Sandbox(Started),
    Error(Failure),
}

/// A fork's children, in the order that they become ready.
pub struct Births {
    lines: JsonLines<Answer<Child>>,
    awaited: usize,
}

#[derive(Deserialize)]
pub struct Family {
    /// Parents first.
    pub sandboxes: Vec<FamilyMember>,
    pub snapshots: Vec<Held>,
    pub truncated: bool,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct FamilyMember {
    #[serde(rename = "sandboxID")]
    pub id: String,
    #[serde(rename = "parentID")]
    pub parent: Option<String>,
    pub state: String,
    pub end_reason: Option<String>,
    #[serde(rename = "workerID")]
    pub worker: Option<String>,
    /// What it started from, or is paused in.
    #[serde(rename = "snapshotID")]
    pub snapshot: Option<String>,
    #[serde(default)]
    pub checkpoints: Vec<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Held {
    #[serde(rename = "snapshotID")]
    pub id: String,
    pub names: Vec<String>,
    #[serde(rename = "sandboxID")]
    pub sandbox: Option<String>,
    pub kept: bool,
    pub durable: bool,
    #[serde(rename = "workerID")]
    pub worker: Option<String>,
    pub exclusive_bytes: Option<u64>,
    pub expires_at: Option<String>,
}

#[derive(Deserialize)]
struct Killed {
    killed: Vec<SandboxId>,
}

impl Api {
    pub async fn fork(&self, new: &NewFork) -> Result<Births> {
        let path = match &new.source {
            Source::Sandbox(id) => format!("/sandboxes/{id}/fork"),
            Source::Snapshot(name) => format!("/snapshots/{name}/fork"),
        };
        let mut body = json!(new.policy);
        (body["children"], body["timeout"]) = (json!(new.children), json!(new.timeout));
        let request = (self.slow_post(&path, &body))
            .header(ACCEPT, "application/x-ndjson")
            .header(PLACEMENT_HEADER, new.placement.as_str());
        Ok(Births { lines: json_lines(self.send(request).await?), awaited: new.children.len() })
    }

    /// With no root, every family.
    pub async fn tree(&self, root: Option<&SandboxId>) -> Result<Answer<Family>> {
        let path = root.map_or("/tree".into(), |id| format!("/sandboxes/{id}/tree"));
        self.call(self.request(Method::GET, &path)).await
    }

    /// Answers with those that it ended.
    pub async fn kill_tree(&self, root: &SandboxId) -> Result<Vec<SandboxId>> {
        let request = self.request(Method::DELETE, &format!("/sandboxes/{root}/tree"));
        Ok(self.call::<Killed>(request).await?.killed)
    }
}

impl Births {
    pub async fn next(&mut self) -> Result<Option<Answer<Child>>> {
        if self.awaited == 0 {
            return Ok(None);
        }
        let line =
            self.lines.try_next().await.and_then(|line| line.context("the answer ended early"));
        let child = line.with_context(|| {
            let awaited = self.awaited;
            format!("{awaited} of the children may have started unseen; list the sandboxes to see")
        })?;
        self.awaited -= 1;
        Ok(Some(child))
    }
}
