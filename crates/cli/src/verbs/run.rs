//! `run`.
//!
//! This process owns the sandbox. It keeps putting the sandbox's short timeout off, so one that it
//! could not kill soon ends by itself.

use std::convert::Infallible;
use std::fs::File;
use std::future::pending;
use std::io::BufWriter;
use std::path::Path;
use std::pin::pin;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use forkyard_agent_protocol::envd::ProcessConfig;
use forkyard_api_types::CreateRequest;
use forkyard_model::{Placement, SandboxId, SnapshotName};
use futures::TryStreamExt;
use reqwest::StatusCode;
use tokio::net::unix::pipe;
use tokio::time::{sleep, timeout};
use tokio_util::io::ReaderStream;

use super::create::SizeOptions;
use super::exec::{Collected, CommandArgs};
use super::working_tree::WorkingTree;
use crate::client::command::{CommandOptions, CommandOutcome};
use crate::client::guest::Guest;
use crate::client::{Api, Failure, signed_seconds};
use crate::options::seconds;
use crate::signals;
use crate::terminal::{CHUNK_BYTES, Progress, print_error};

/// The folder and the archive are both in the user's home.
const FOLDER: &str = "work";
const ARCHIVE: &str = ".forkyard-run.tar";
/// A timeout counts from the request, and cannot be put off until the sandbox's id is known.
const MIN_FIRST_TIMEOUT_SECONDS: u64 = 60;
const KILL_WITHIN: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
pub struct Run {
    /// A template, or a snapshot's name or id [default: base]
    #[arg(long, value_name = "TEMPLATE")]
    from: Option<SnapshotName>,
    /// How long the sandbox lasts if this program is killed or cut off
    #[arg(long, value_name = "TIME", default_value = "1m", value_parser = seconds)]
    linger: u64,
    #[command(flatten)]
    size: SizeOptions,
    #[command(flatten)]
    job: CommandArgs,
}

impl Run {
    pub async fn run(self) -> Result<ExitCode> {
        let api = self.job.shared.api()?;
        let tree = WorkingTree::around(Path::new("."))?;
        let request = CreateRequest {
            timeout: Some(signed_seconds(self.linger.max(MIN_FIRST_TIMEOUT_SECONDS))),
            metadata: Some([("run".to_owned(), self.job.command[0].clone())].into()),
            ..self.size.request()
        };
        let mut stop = pin!(signals::interruption()?);
        let create = api.create(self.from.as_ref(), Placement::Auto, request);
        let mut starting = pin!(Progress::during("Starting", create));
        let id = tokio::select! {
            started = &mut starting => started?.fields.summary.sandbox_id,
            signal = &mut stop => {
                // The start goes on without its client, so only its answer lets it be undone.
                if let Ok(Ok(started)) = timeout(KILL_WITHIN, starting).await {
                    self.discard(&api, &started.fields.summary.sandbox_id).await;
                }
                return Ok(signals::exit_code(signal));
            }
        };
        let work = async {
            let cwd = format!("{FOLDER}/{}", tree.here);
            let prepare = async {
                let guest = api.open(&id, &self.job.user).await?;
                copy(tree, &guest, &cwd).await.map(|()| guest)
            };
            let guest = tokio::select! {
                guest = prepare => guest?,
                signal = &mut stop => return Ok(signals::exit_code(signal)),
            };
            self.job.run(&guest, Some(cwd), stop).await
        };
        let outcome = tokio::select! {
            outcome = work => outcome,
            never = self.keep_alive(&api, &id) => match never {},
        };
        self.discard(&api, &id).await;
        outcome
    }

    async fn keep_alive(&self, api: &Api, id: &SandboxId) -> Infallible {
        let every = Duration::from_secs(self.linger) / 5;
        loop {
            // The next try may mend a failure, and the command's stream reports the sandbox's end.
            _ = tokio::join!(timeout(every, api.set_timeout(id, self.linger)), sleep(every));
        }
    }

    async fn discard(&self, api: &Api, id: &SandboxId) {
        match timeout(KILL_WITHIN, api.kill(id)).await.map_err(Into::into).flatten() {
            Err(error) if Failure::status(&error) != Some(StatusCode::NOT_FOUND) => {
                print_error(&format!("sandbox {id} is left to its timeout: {error:#}"));
            }
            _ => {}
        }
    }
}

async fn copy(tree: WorkingTree, guest: &Guest, cwd: &str) -> Result<()> {
    let progress = Progress::of_bytes("Copying the working tree");
    let (writer, reader) = pipe::pipe()?;
    let writer = BufWriter::with_capacity(CHUNK_BYTES, File::from(writer.into_blocking_fd()?));
    let packing = tokio::task::spawn_blocking(move || tree.pack(writer));
    let chunks = ReaderStream::with_capacity(reader, CHUNK_BYTES);
    let count = progress.counter();
    let upload = guest.write(ARCHIVE, chunks.inspect_ok(move |chunk| count(chunk.len())));
    upload.await.context("cannot copy the working tree")?;
    packing.await??;

    let script = format!(
        r#"mkdir -p "$0" && tar -xp --no-same-owner -f {ARCHIVE} -C {FOLDER} && rm {ARCHIVE}"#
    );
    let mut process = ProcessConfig::shell(&script);
    process.args.push(cwd.to_owned());
    let launch = CommandOptions { process, ..CommandOptions::default() };
    let mut output = Collected::default();
    if let CommandOutcome::Exited { code: 0, .. } =
        guest.run(launch, &mut output, pending::<()>()).await?
    {
        return Ok(());
    }
    let complaints = String::from_utf8_lossy(&output.stderr);
    bail!("cannot unpack the working tree: {}", complaints.lines().next().unwrap_or("tar failed"))
}
