//! The builder: the sandbox that a build works in. It is made when a step first needs it. Its
//! agent's answers come from a guest, and are not trusted.
//!
//! A template's memory contains the agent of the release that made the template, and an old agent
//! would skip the parts of a step that it does not know. Such a sandbox is booted again from its
//! disk, which gives it its worker's agent.

use std::convert::Infallible;
use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, BodyDataStream, Bytes};
use axum::extract::Request;
use forkyard_agent_protocol::build::{
    self, Description, GuestState, IN_A_BUILD, ImageConfig, REVISION, Report, Step,
};
use forkyard_agent_protocol::envd::{Base64, Code};
use forkyard_agent_protocol::link::AGENT_PORT;
use forkyard_agent_protocol::streamed::{MessageError, Messages};
use forkyard_catalog::{BUILD_LEASE, BUILDER_KEY, Item, TemplateChange};
use forkyard_model::{BuildId, CacheKey, Contents, Placement, Policy, SandboxId, Size, SnapshotId};
use futures::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;
use tokio::io::AsyncRead;
use tokio::time::sleep;
use tokio_util::io::ReaderStream;

use super::log::Log;
use super::{RENEW_EVERY, StepError, cache_key, step_error};
use crate::operations::{CreateOptions, NewNetwork, NewSnapshot, Operations, Outcome};
use crate::proxy::Proxy;

/// A step's snapshot is kept for this long, which covers the time until the cache takes it over.
const SNAPSHOT_TTL: Duration = Duration::from_secs(600);

pub type Archive = Pin<Box<dyn AsyncRead + Send>>;

pub struct BuildSandbox<'a> {
    operations: &'a Arc<Operations>,
    proxy: &'a Arc<Proxy>,
    build: BuildId,
    log: &'a Log,
    sandbox: Mutex<Option<SandboxId>>,
}

impl<'a> BuildSandbox<'a> {
    pub fn new(
        operations: &'a Arc<Operations>,
        proxy: &'a Arc<Proxy>,
        build: BuildId,
        log: &'a Log,
    ) -> Self {
        Self { operations, proxy, build, log, sandbox: Mutex::default() }
    }

    /// Keeps renewing the sandbox's timeout. The timeout is short, so that the sandbox does not
    /// outlive a gateway that dies.
    pub async fn keep_alive(&self) -> Infallible {
        loop {
            sleep(RENEW_EVERY).await;
            let sandbox = self.sandbox.lock().clone();
            if let Some(id) = sandbox {
                _ = self.operations.set_timeout(id, self.lifetime()).await;
            }
        }
    }

    fn lifetime(&self) -> Duration {
        self.operations.default_lifetime().min(BUILD_LEASE * 3)
    }

    pub async fn clear(&self) {
        let sandbox = self.sandbox.lock().take();
        if let Some(id) = sandbox {
            _ = self.operations.kill(id).await;
        }
    }

    /// Returns the sandbox, and makes one from `at` if there is none. An existing sandbox must be
    /// in the state that `at` has.
    async fn ready(&self, at: SnapshotId) -> Result<SandboxId, StepError> {
        if let Some(id) = self.sandbox.lock().clone() {
            return Ok(id);
        }
        Ok(self.open(at).await?.0)
    }

    /// Returns what a Dockerfile inherits from `at`. The builder must have no sandbox yet.
    pub async fn config(&self, at: SnapshotId) -> Result<ImageConfig, StepError> {
        Ok(self.open(at).await?.1)
    }

    /// Makes a sandbox whose agent runs steps as this release means them.
    async fn open(&self, at: SnapshotId) -> Result<(SandboxId, ImageConfig), StepError> {
        let id = self.create(at, Size::default()).await?;
        if let Some(config) = self.describe(&id).await? {
            return Ok((id, config));
        }
        self.log.info("its agent is of an earlier release, so it boots again from its disk");
        let disk = self.keep(id, cache_key::of_step(at, "disk")?, Contents::DiskOnly).await?;
        self.clear().await;
        let id = self.create(disk, Size::default()).await?;
        let config = self.describe(&id).await?.ok_or_else(|| {
            StepError("its worker runs an earlier release than this gateway; build again once the workers are upgraded".into())
        })?;
        Ok((id, config))
    }

    /// Asks the agent for its image's configuration. Returns `None` if the agent is of an earlier
    /// revision.
    async fn describe(&self, id: &SandboxId) -> Result<Option<ImageConfig>, StepError> {
        let request = build::Request { step: Step::Describe, as_root: false, proxies: [].into() };
        match self.send(id, line_of(&request)?.into()).await?.next().await {
            Ok(Some(Report::Described(Description { revision, config }))) => {
                Ok((revision >= REVISION).then_some(config))
            }
            Err(MessageError::Failed(error)) if error.code == Code::InvalidArgument => Ok(None),
            Ok(_) | Err(MessageError::Cut) => Err(stopped_answering(id)),
            Err(error) => Err(step_error(error)),
        }
    }

    /// Makes the sandbox from `at`. The builder must have none yet.
    pub async fn create(&self, at: SnapshotId, size: Size) -> Outcome<SandboxId> {
        let new = CreateOptions {
            template: at.into(),
            metadata: [(BUILDER_KEY.into(), self.build.to_string())].into(),
            env: [(IN_A_BUILD.into(), "1".into())].into(),
            policy: Policy { private_preview: true, ..Policy::default() },
            network: NewNetwork::default(),
            mounts: Vec::new(),
            size,
            lifetime: self.lifetime(),
            placement: Placement::Auto,
            idempotency: None,
        };
        let id = self.operations.create(new).await?.located.sandbox.id;
        Ok(self.sandbox.lock().insert(id).clone())
    }

    pub async fn run_step(
        &self,
        at: SnapshotId,
        request: &build::Request,
        archive: Option<Archive>,
    ) -> Result<GuestState, StepError> {
        let id = self.ready(at).await?;
        let line = line_of(request)?;
        // An error in reading the archive is noted here, since the proxy would report it as a
        // broken connection.
        let unreadable = Arc::new(Mutex::new(None));
        let body = match archive {
            None => Body::from(line),
            Some(archive) => {
                let noted = unreadable.clone();
                let rest = ReaderStream::with_capacity(archive, 256 << 10)
                    .inspect_err(move |error| *noted.lock() = Some(forkyard_rpc::chain(error)));
                Body::from_stream(stream::iter([io::Result::Ok(Bytes::from(line))]).chain(rest))
            }
        };
        let outcome = self.follow(&id, body).await;
        let unreadable = unreadable.lock().take();
        unreadable
            .map_or(outcome, |cause| Err(StepError(format!("cannot read its archive: {cause}"))))
    }

    async fn send(
        &self,
        id: &SandboxId,
        body: Body,
    ) -> Result<Messages<BodyDataStream>, StepError> {
        let request = Request::post(build::PATH).body(body).map_err(step_error)?;
        let answer = self.proxy.send_for(self.operations, id, AGENT_PORT, request).await?;
        Ok(Messages::new(answer.into_body().into_data_stream()))
    }

    async fn follow(&self, id: &SandboxId, body: Body) -> Result<GuestState, StepError> {
        let mut reports = self.send(id, body).await?;
        let mut guest_state = None;
        loop {
            match reports.next().await {
                Ok(Some(Report::Output(Base64(bytes)))) => self.log.output(&bytes),
                Ok(Some(Report::Done(done))) => guest_state = Some(done),
                Ok(None) => return guest_state.ok_or_else(|| stopped_answering(id)),
                Ok(Some(Report::Described(_))) | Err(MessageError::Cut) => {
                    return Err(stopped_answering(id));
                }
                Err(error) => return Err(step_error(error)),
            }
        }
    }

    /// Takes a snapshot of the sandbox, and caches it under `key`.
    pub async fn save(
        &self,
        at: SnapshotId,
        key: CacheKey,
        contents: Contents,
    ) -> Result<SnapshotId, StepError> {
        self.keep(self.ready(at).await?, key, contents).await
    }

    async fn keep(
        &self,
        sandbox: SandboxId,
        key: CacheKey,
        contents: Contents,
    ) -> Result<SnapshotId, StepError> {
        let id = self.snapshot(sandbox, contents).await?;
        self.operations
            .change_template(TemplateChange::Cache { key, item: Item::Step(id) })
            .await?;
        Ok(id)
    }

    /// Takes a snapshot that is kept until a step's cache or a variant takes it over.
    pub async fn snapshot(&self, sandbox: SandboxId, contents: Contents) -> Outcome<SnapshotId> {
        let new = NewSnapshot { contents, name: None, ttl: SNAPSHOT_TTL };
        Ok(self.operations.snapshot(sandbox, new).await?.snapshot.id)
    }
}

fn line_of(request: &build::Request) -> Result<Vec<u8>, StepError> {
    let mut line = serde_json::to_vec(request).map_err(step_error)?;
    line.push(b'\n');
    Ok(line)
}

fn stopped_answering(id: &SandboxId) -> StepError {
    StepError(format!("its sandbox, {id}, stopped answering"))
}
