//! The tools. The comment on each is its description.

use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use forkyard_agent_protocol::envd::{self, ProcessConfig};
use forkyard_api_types::{
    ChildRequest, CreateRequest, ErrorKind, ForkRequest, Hidden, SnapshotRequest,
};
use forkyard_model::limits::MAX_FORK_WIDTH;
use forkyard_model::{Placement, SandboxId};
use rmcp::handler::server::wrapper::Parameters;
use rmcp::{Json, tool, tool_router};
use tokio_util::sync::CancellationToken;

use super::arguments::{self, Encoding, MAX_COMMAND_SECONDS};
use super::excerpt::{self, Excerpts};
use super::{Server, results};
use crate::client::command::{CommandOptions, CommandOutcome, REPORT_SECONDS, unresponsive};
use crate::client::guest::Guest;
use crate::client::lineage::{Source, child_outcome};
use crate::client::sandboxes::Filter;
use crate::client::{Failure, signed_seconds};
use crate::terminal::shorten;

const DEFAULT_COMMAND_SECONDS: u64 = 60;
const TRANSFER_WITHIN: Duration = Duration::from_secs(120);
const MAX_LISTED: usize = 100;
const MAX_LISTED_LABELS: usize = 8;
const MAX_LABEL_CHARS: usize = 100;

#[tool_router(vis = "pub(super)")]
impl Server {
    /// Start a sandbox: a Linux virtual machine where commands run as `user`, who has sudo.
    #[tool(annotations(destructive_hint = false))]
    async fn create(
        &self,
        Parameters(new): Parameters<arguments::Create>,
    ) -> Result<Json<results::Sandbox>, Failure> {
        let request = CreateRequest {
            env_vars: Some(Hidden(new.env)),
            metadata: Some(new.metadata),
            cpu_count: new.cpus,
            memory_mb: new.memory_mib,
            disk_size_mb: new.disk_mib,
            reboot: new.reboot,
            timeout: Some(signed_seconds(self.options.timeout)),
            auto_pause: Some(true),
            paused_retention_seconds: Some(signed_seconds(self.options.retention)),
            checkpoints: Some(self.options.checkpoints),
            ..CreateRequest::default()
        };
        let created = self.api.create(new.from.as_ref(), Placement::Auto, request).await?;
        Ok(Json(results::Sandbox { sandbox: created.fields.summary.sandbox_id.to_string() }))
    }

    /// List the region's sandboxes, other clients' too.
    #[tool(annotations(read_only_hint = true))]
    async fn list(
        &self,
        Parameters(list): Parameters<arguments::List>,
    ) -> Result<Json<results::Sandboxes>, Failure> {
        let filter = Filter { metadata: list.metadata.into_iter().collect(), ..Filter::default() };
        let all = self.api.list(&filter, MAX_LISTED + 1).await?;
        let truncated = all.len() > MAX_LISTED;
        let short = |text: String| shorten(&text, MAX_LABEL_CHARS);
        let sandboxes = all.into_iter().take(MAX_LISTED).map(|one| one.fields).map(|one| {
            let labels = one.metadata.into_iter().take(MAX_LISTED_LABELS);
            let metadata = labels.map(|(key, value)| (short(key), short(value))).collect();
            let sandbox = one.summary.sandbox_id.to_string();
            results::Listed { sandbox, state: one.state, parent: one.parent_id, metadata }
        });
        Ok(Json(results::Sandboxes { sandboxes: sandboxes.collect(), truncated }))
    }

    /// Run a bash command and wait for it. Each has a new shell and no input. End it with `&` to
    /// leave a server running. Long output is cut in the middle: send it to a file and `read` that.
    #[tool]
    async fn run(
        &self,
        Parameters(run): Parameters<arguments::Run>,
        cancellation: CancellationToken,
    ) -> Result<Json<results::Ran>, Failure> {
        let seconds = run.timeout_seconds.unwrap_or(DEFAULT_COMMAND_SECONDS);
        if !(1..=MAX_COMMAND_SECONDS).contains(&seconds) {
            return Err(bad_request(format!("timeoutSeconds must be 1 to {MAX_COMMAND_SECONDS}")));
        }
        let guest = self.enter(&run.sandbox, seconds + REPORT_SECONDS).await?;
        let process =
            ProcessConfig { envs: run.env, cwd: run.cwd, ..ProcessConfig::shell(&run.command) };
        let timeout = Some(Duration::from_secs(seconds));
        let stop = async {
            let overdue = Duration::from_secs(seconds + REPORT_SECONDS);
            tokio::time::timeout(overdue, cancellation.cancelled()).await.is_ok()
        };
        let launch = CommandOptions { process, timeout, ..CommandOptions::default() };
        let mut output = Excerpts::default();
        let (exit_code, remark) = match guest.run(launch, &mut output, stop).await? {
            CommandOutcome::Exited { code, remark } => (Some(code), remark),
            CommandOutcome::TimedOut(how) => (None, Some(how)),
            CommandOutcome::Stopped { by: true, .. } => {
                return Err(bad_request("the call was cancelled"));
            }
            CommandOutcome::Stopped { by: false, .. } => return Err(unresponsive()),
        };
        Ok(Json(results::Ran {
            exit_code,
            timed_out: exit_code.is_none(),
            stdout: output.stdout.text(),
            stderr: output.stderr.text(),
            omitted_bytes: output.stdout.omitted_bytes + output.stderr.omitted_bytes,
            remark: remark.as_deref().map(results::message),
        }))
    }

    /// Read a file, up to 32 KiB at a time.
    #[tool(annotations(read_only_hint = true))]
    async fn read(
        &self,
        Parameters(read): Parameters<arguments::Read>,
    ) -> Result<Json<results::Contents>, Failure> {
        let guest = self.enter(&read.sandbox, 0).await?;
        let page = async {
            excerpt::page(guest.read_from(&read.path, read.offset).await?, read.offset).await
        };
        Ok(Json(with_deadline(page).await?))
    }

    /// Make or replace a file, and make any folders that it needs.
    #[tool(annotations(idempotent_hint = true))]
    async fn write(
        &self,
        Parameters(write): Parameters<arguments::Write>,
    ) -> Result<Json<results::Written>, Failure> {
        let content = match write.encoding {
            Encoding::Text => write.content.into_bytes(),
            Encoding::Base64 => STANDARD
                .decode(write.content.split_whitespace().collect::<String>())
                .map_err(|error| bad_request(format!("content is not base64: {error}")))?,
        };
        let guest = self.enter(&write.sandbox, 0).await?;
        let bytes = content.len();
        with_deadline(guest.write(&write.path, futures::stream::iter([Ok(content.into())])))
            .await?;
        Ok(Json(results::Written { bytes }))
    }

    /// Save a sandbox's files, processes and memory, to roll back to or to start others from.
    #[tool(annotations(destructive_hint = false))]
    async fn snapshot(
        &self,
        Parameters(new): Parameters<arguments::Snapshot>,
    ) -> Result<Json<results::Snapshot>, Failure> {
        let ttl_seconds = new.ttl_seconds.or(new.name.is_none().then_some(self.options.retention));
        let wanted = SnapshotRequest {
            name: new.name.map(|name| name.to_string()),
            ttl_seconds: ttl_seconds.map(signed_seconds),
            memory: Some(true),
        };
        let kept = self.api.snapshot(&new.sandbox, &wanted).await?;
        Ok(Json(results::Snapshot { snapshot: kept.fields.snapshot_id }))
    }

    /// Make independent copies of a sandbox or a snapshot, with its files and running processes.
    /// It is quick, so use it to try several approaches side by side.
    #[tool(annotations(destructive_hint = false))]
    async fn fork(
        &self,
        Parameters(fork): Parameters<arguments::Fork>,
    ) -> Result<Json<results::Forked>, Failure> {
        let source = match (fork.sandbox, fork.snapshot) {
            (Some(id), None) => Source::Sandbox(id),
            (None, Some(name)) => Source::Snapshot(name),
            _ => return Err(bad_request("give either `sandbox` or `snapshot`")),
        };
        let count @ 1..=MAX_FORK_WIDTH = fork.count.unwrap_or(1) else {
            return Err(bad_request(format!("count must be 1 to {MAX_FORK_WIDTH}")));
        };
        let request = ForkRequest {
            children: Some(vec![ChildRequest::default(); count]),
            timeout: Some(signed_seconds(self.options.timeout)),
            auto_pause: Some(true),
            paused_retention_seconds: Some(signed_seconds(self.options.retention)),
            checkpoints: Some(self.options.checkpoints),
            allow_internet_access: fork.no_egress.then_some(false),
            ..ForkRequest::default()
        };
        let mut children = self.api.fork(&source, Placement::Auto, &request).await?;
        let mut sandboxes = Vec::new();
        let mut failure = None;
        loop {
            match children.next().await.map(|child| child.map(|child| child_outcome(&child.fields)))
            {
                Ok(Some(Ok(id))) => sandboxes.push(id.to_string()),
                Ok(Some(Err(error))) => failure = failure.or(Some(error)),
                end => break failure = failure.or(end.err().map(Failure::from)),
            }
        }
        match failure {
            Some(failure) if sandboxes.is_empty() => Err(failure),
            _ => {
                let error = failure.as_ref().map(results::described);
                Ok(Json(results::Forked { failed: count - sandboxes.len(), sandboxes, error }))
            }
        }
    }

    /// Take a sandbox back to a snapshot. It keeps its id, and loses all that has happened since.
    #[tool]
    async fn rollback(
        &self,
        Parameters(back): Parameters<arguments::Rollback>,
    ) -> Result<Json<results::Sandbox>, Failure> {
        self.api.rollback(&back.sandbox, &back.snapshot).await?;
        Ok(Json(results::Sandbox { sandbox: back.sandbox.to_string() }))
    }

    /// Take a sandbox back to just before its last `run`: files, processes and memory. Files written
    /// since then are lost too. Call it again to go further back.
    #[tool]
    async fn undo(
        &self,
        Parameters(undo): Parameters<arguments::Undo>,
    ) -> Result<Json<results::Undone>, Failure> {
        Ok(Json(results::Undone { undone: self.api.undo(&undo.sandbox).await?.fields.undone }))
    }

    /// End a sandbox for good. Its snapshots stay.
    #[tool]
    async fn kill(
        &self,
        Parameters(kill): Parameters<arguments::Kill>,
    ) -> Result<Json<results::Killed>, Failure> {
        let killed = match kill.tree {
            true => self.api.kill_tree(&kill.sandbox).await?.len(),
            false => self.api.kill(&kill.sandbox).await.map(|()| 1)?,
        };
        Ok(Json(results::Killed { killed }))
    }

    /// Makes sure that the sandbox runs, and will for at least `seconds`.
    async fn enter(&self, id: &SandboxId, seconds: u64) -> anyhow::Result<Guest> {
        self.api.open_for(id, envd::DEFAULT_USER, seconds.max(self.options.timeout)).await
    }
}

async fn with_deadline<T>(transfer: impl Future<Output = anyhow::Result<T>>) -> Result<T, Failure> {
    Ok(tokio::time::timeout(TRANSFER_WITHIN, transfer).await.map_err(|_| unresponsive())??)
}

fn bad_request(message: impl ToString) -> Failure {
    Failure::new(ErrorKind::Request, message)
}
