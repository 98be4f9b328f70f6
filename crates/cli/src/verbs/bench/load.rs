//! The requests of one run. Every sandbox that they make has the run's label, and a timeout.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use bytes::Bytes;
use forkyard_agent_protocol::envd::ProcessConfig;
use forkyard_api_types::{ChildRequest, CreateRequest, ForkRequest};
use forkyard_model::{Placement, SandboxId, SnapshotName};
use futures::{StreamExt, TryStreamExt, stream};
use rand::seq::IndexedRandom;
use reqwest::StatusCode;

use super::Bench;
use super::mix::Kind;
use crate::client::command::{CommandOptions, CommandOutcome, Sink, program};
use crate::client::guest::Guest;
use crate::client::lineage::{Source, child_outcome};
use crate::client::sandboxes::Filter;
use crate::client::{Api, Failure, signed_seconds};

const LABEL: &str = "forkyard-bench";
/// How many requests run at once to start the parents and to clean up, neither of which is timed.
const AT_ONCE: usize = 16;
/// The timeout of a command, and the unit of the margin by which a parent outlasts the run.
const SLACK: Duration = Duration::from_secs(300);

pub struct Load {
    api: Api,
    label: (String, String),
    from: Option<SnapshotName>,
    width: usize,
    placement: Placement,
    command: ProcessConfig,
}

pub type Parent = (SandboxId, Guest);

struct Discard;

impl Sink for Discard {
    async fn take(&mut self, _: Bytes, _: bool) -> Result<()> {
        Ok(())
    }
}

impl Load {
    pub fn new(bench: &Bench) -> Result<Self> {
        let default = ["true".to_owned()];
        Ok(Self {
            api: bench.shared.api()?,
            label: (LABEL.into(), hex::encode(rand::random::<[u8; 8]>())),
            from: bench.from.clone(),
            width: bench.width.into(),
            placement: bench.placement.unwrap_or_default(),
            command: program(if bench.command.is_empty() { &default } else { &bench.command }),
        })
    }

    pub async fn parents(&self, count: u16, duration: Duration) -> Result<Vec<Parent>> {
        let timeout = (duration + SLACK * 2).as_secs();
        let start = async |_| {
            let id = self.create(Placement::Spread, Some(timeout)).await?;
            anyhow::Ok((id.clone(), self.api.open(&id, "user").await?))
        };
        let parents = stream::iter(0..count).map(start).buffer_unordered(AT_ONCE);
        let parents: Vec<_> = parents.try_collect().await.context("cannot start the parents")?;
        // The first of many parents has used up some of its time by now.
        let ids = stream::iter(&parents).map(|(id, _)| Ok(id));
        ids.try_for_each_concurrent(AT_ONCE, |id| self.api.set_timeout(id, timeout)).await?;
        Ok(parents)
    }

    async fn create(&self, placement: Placement, timeout: Option<u64>) -> Result<SandboxId> {
        let request = CreateRequest {
            metadata: Some([self.label.clone()].into()),
            timeout: timeout.map(signed_seconds),
            ..CreateRequest::default()
        };
        Ok(self.api.create(self.from.as_ref(), placement, request).await?.fields.summary.sandbox_id)
    }

    /// Makes one request, and adds the sandboxes that it starts to `made`, even if it fails.
    pub async fn request(
        &self,
        kind: Kind,
        parents: &[Parent],
        made: &mut Vec<SandboxId>,
    ) -> Result<()> {
        let parent = || parents.choose(&mut rand::rng()).context("there is no parent");
        match kind {
            Kind::Create => made.push(self.create(Placement::Auto, None).await?),
            Kind::Fork => self.fork(parent()?.0.clone(), made).await?,
            Kind::Exec => self.exec(&parent()?.1).await?,
        }
        Ok(())
    }

    async fn fork(&self, parent: SandboxId, made: &mut Vec<SandboxId>) -> Result<()> {
        let children = Some(vec![ChildRequest::default(); self.width]);
        let request = ForkRequest { children, ..ForkRequest::default() };
        let mut children =
            self.api.fork(&Source::Sandbox(parent), self.placement, &request).await?;
        let mut outcome = Ok(());
        while let Some(child) = children.next().await? {
            match child_outcome(&child.fields) {
                Ok(id) => made.push(id),
                Err(failure) => outcome = Err(failure.into()),
            }
        }
        outcome
    }

    async fn exec(&self, guest: &Guest) -> Result<()> {
        let launch = CommandOptions {
            process: self.command.clone(),
            timeout: Some(SLACK),
            ..CommandOptions::default()
        };
        match guest.run(launch, &mut Discard, std::future::pending::<()>()).await? {
            CommandOutcome::Exited { code: 0, .. } => Ok(()),
            CommandOutcome::Exited { code, .. } => bail!("the command ended with code {code}"),
            CommandOutcome::TimedOut(_) | CommandOutcome::Stopped { .. } => {
                bail!("the command timed out")
            }
        }
    }

    /// Failures are ignored, since `clean_up` finds the sandboxes that this misses.
    pub async fn kill(self: Arc<Self>, ids: Vec<SandboxId>) {
        for id in ids {
            _ = self.api.kill(&id).await;
        }
    }

    pub async fn clean_up(&self) -> Result<()> {
        let filter = Filter { metadata: vec![self.label.clone()], ..Filter::default() };
        let left = self.api.list(&filter, usize::MAX).await?;
        let kill = async |id| match self.api.kill(id).await {
            Err(error) if Failure::status(&error) != Some(StatusCode::NOT_FOUND) => Err(error),
            _ => Ok(()),
        };
        let ids = stream::iter(&left).map(|sandbox| Ok(&sandbox.fields.summary.sandbox_id));
        ids.try_for_each_concurrent(AT_ONCE, kill).await
    }

    /// What to say if `clean_up` does not finish.
    pub fn leftovers(&self) -> String {
        let (key, run) = &self.label;
        format!("cannot clear up; `forkyard ls -m {key}={run}` lists what is left")
    }
}
