//! The sandbox that a build works in. It is made when a step first needs it, and its agent's
//! answers are a guest's word.

use std::convert::Infallible;
use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, Bytes};
use axum::extract::Request;
use forkyard_catalog::{BUILD_LEASE, Item, TemplateChange};
use forkyard_guest::build::{self, IN_A_BUILD, Report, Standing, Step};
use forkyard_guest::envd::Base64;
use forkyard_guest::link::AGENT_PORT;
use forkyard_guest::streamed::{MessageError, Messages};
use forkyard_model::{CacheKey, Contents, Placement, Policy, SandboxId, Size, SnapshotId};
use futures::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;
use tokio::io::AsyncRead;
use tokio::time::sleep;
use tokio_util::io::ReaderStream;

use super::{Job, RENEW_EVERY, Trouble, trouble};
use crate::operations::{NewNetwork, NewSandbox, NewSnapshot};

/// The key of a builder's metadata that names its build.
const METADATA_KEY: &str = "forkyard.build";
/// Between a snapshot's being stored and the cache's taking it over.
const KEPT_MEANWHILE: Duration = Duration::from_secs(600);

pub type Archive = Pin<Box<dyn AsyncRead + Send>>;

pub struct Bench<'a> {
    job: &'a Job,
    sandbox: Mutex<Option<SandboxId>>,
}

impl<'a> Bench<'a> {
    pub fn new(job: &'a Job) -> Self {
        Self { job, sandbox: Mutex::default() }
    }

    /// Its timeout is short, so that it does not outlive a gateway that dies.
    pub async fn keep_alive(&self) -> Infallible {
        loop {
            sleep(RENEW_EVERY).await;
            let sandbox = self.sandbox.lock().clone();
            if let Some(id) = sandbox {
                _ = self.job.workshop.operations.set_timeout(id, self.lifetime()).await;
            }
        }
    }

    fn lifetime(&self) -> Duration {
        self.job.workshop.operations.default_lifetime().min(BUILD_LEASE * 3)
    }

    pub async fn clear(&self) {
        let sandbox = self.sandbox.lock().take();
        if let Some(id) = sandbox {
            _ = self.job.workshop.operations.kill(id).await;
        }
    }

    /// The sandbox that is there must be in the state that `at` has.
    async fn ready(&self, at: SnapshotId) -> Result<SandboxId, Trouble> {
        if let Some(id) = self.sandbox.lock().clone() {
            return Ok(id);
        }
        let new = NewSandbox {
            template: at.into(),
            metadata: [(METADATA_KEY.into(), self.job.build.id.to_string())].into(),
            env: [(IN_A_BUILD.into(), "1".into())].into(),
            policy: Policy { private_preview: true, ..Policy::default() },
            network: NewNetwork::default(),
            mounts: Vec::new(),
            size: Size::default(),
            lifetime: self.lifetime(),
            placement: Placement::Auto,
            idempotency: None,
        };
        let id = self.job.workshop.operations.create(new).await?.located.sandbox.id;
        Ok(self.sandbox.lock().insert(id).clone())
    }

    pub async fn take(
        &self,
        at: SnapshotId,
        step: Step,
        as_root: bool,
        archive: Option<Archive>,
    ) -> Result<Standing, Trouble> {
        let id = self.ready(at).await?;
        let mut line = serde_json::to_vec(&build::Request { step, as_root }).map_err(trouble)?;
        line.push(b'\n');
        // The proxy would report a source that fails as a broken connection.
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
        let taken = self.follow(&id, Request::post(build::PATH).body(body).map_err(trouble)?).await;
        let unreadable = unreadable.lock().take();
        unreadable.map_or(taken, |cause| Err(Trouble(format!("cannot read its archive: {cause}"))))
    }

    async fn follow(&self, id: &SandboxId, request: Request) -> Result<Standing, Trouble> {
        let Job { workshop, log, .. } = self.job;
        let answer = workshop.proxy.send_for(&workshop.operations, id, AGENT_PORT, request).await?;
        let (mut reports, mut standing) =
            (Messages::new(answer.into_body().into_data_stream()), None);
        let cut = || Trouble(format!("its sandbox, {id}, stopped answering"));
        loop {
            match reports.next().await {
                Ok(Some(Report::Output(Base64(bytes)))) => log.output(&bytes),
                Ok(Some(Report::Done(done))) => standing = Some(done),
                Ok(None) => return standing.ok_or_else(cut),
                Err(MessageError::Cut) => return Err(cut()),
                Err(error) => return Err(trouble(error)),
            }
        }
    }

    /// Stores the sandbox as it is, and caches that under `key`.
    pub async fn save(
        &self,
        at: SnapshotId,
        key: CacheKey,
        contents: Contents,
    ) -> Result<SnapshotId, Trouble> {
        let (operations, new) = (
            &self.job.workshop.operations,
            NewSnapshot { contents, name: None, ttl: KEPT_MEANWHILE },
        );
        let id = operations.snapshot(self.ready(at).await?, new).await?.snapshot.id;
        operations.change_template(TemplateChange::Cache { key, item: Item::Step(id) }).await?;
        Ok(id)
    }
}
