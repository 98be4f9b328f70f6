//! Forks, and the families that they make.

use anyhow::{Context, Result};
use forkyard_api_types::{ErrorKind, ForkRequest, ForkResult, KillTreeResult, Tree};
use forkyard_model::{Placement, SandboxId, SnapshotName};
use futures::TryStreamExt;
use reqwest::Method;
use reqwest::header::ACCEPT;

use super::sandboxes::PLACEMENT_HEADER;
use super::{Answer, Api, Failure, JsonLines, NOT_A_GATEWAY, json_lines};

pub enum Source {
    Sandbox(SandboxId),
    Snapshot(SnapshotName),
}

/// A fork's children, in the order that they become ready.
pub struct ForkStream {
    lines: JsonLines<Answer<ForkResult>>,
    awaited: usize,
}

impl Api {
    pub async fn fork(
        &self,
        source: &Source,
        placement: Placement,
        request: &ForkRequest,
    ) -> Result<ForkStream> {
        let path = match source {
            Source::Sandbox(id) => format!("/sandboxes/{id}/fork"),
            Source::Snapshot(name) => format!("/snapshots/{name}/fork"),
        };
        let awaited = request.children.as_ref().map(Vec::len).or(request.count).unwrap_or(1);
        let request = (self.slow_post(&path, request))
            .header(ACCEPT, "application/x-ndjson")
            .header(PLACEMENT_HEADER, placement.as_str());
        Ok(ForkStream { lines: json_lines(self.send(request).await?), awaited })
    }

    /// Returns the family under `root`, or every family if there is no root.
    pub async fn tree(&self, root: Option<&SandboxId>) -> Result<Answer<Tree>> {
        let path = root.map_or("/tree".into(), |id| format!("/sandboxes/{id}/tree"));
        self.call(self.request(Method::GET, &path)).await
    }

    /// Returns the sandboxes that the request ended.
    pub async fn kill_tree(&self, root: &SandboxId) -> Result<Vec<SandboxId>> {
        let request = self.request(Method::DELETE, &format!("/sandboxes/{root}/tree"));
        Ok(self.call::<KillTreeResult>(request).await?.killed)
    }
}

/// Returns the id of a child that is ready, or why the child did not start.
pub fn child_outcome(child: &ForkResult) -> Result<SandboxId, Failure> {
    match (&child.sandbox, &child.error) {
        (Some(sandbox), _) => Ok(sandbox.summary.sandbox_id.clone()),
        (None, Some(error)) => Err(Failure::new(error.kind, &error.message)),
        (None, None) => Err(Failure::new(ErrorKind::Infrastructure, NOT_A_GATEWAY)),
    }
}

impl ForkStream {
    pub async fn next(&mut self) -> Result<Option<Answer<ForkResult>>> {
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
