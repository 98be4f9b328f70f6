//! `story`, `events` and `usage`.

use std::pin::pin;

use anyhow::{Result, bail};
use forkyard_api_types::StoryLine;
use forkyard_model::SandboxId;
use futures::TryStreamExt;

use crate::options::Shared;
use crate::terminal::table::{NOTHING, bytes, optional, table};
use crate::terminal::{note, printable};

#[derive(clap::Args)]
pub struct Story {
    /// The sandbox, which may have ended
    id: SandboxId,
    #[command(flatten)]
    options: ScopeOptions,
}

#[derive(clap::Args)]
pub struct Events {
    #[command(flatten)]
    options: ScopeOptions,
}

#[derive(clap::Args)]
pub struct Usage {
    /// A sandbox, which may have ended [default: the whole team]
    id: Option<SandboxId>,
    #[command(flatten)]
    options: ScopeOptions,
}

#[derive(clap::Args)]
struct ScopeOptions {
    /// As an operator, look in every team
    #[arg(long)]
    all: bool,
    #[command(flatten)]
    shared: Shared,
}

impl Story {
    pub async fn run(self) -> Result<()> {
        let ScopeOptions { all, shared } = self.options;
        let lines = shared.api()?.story(&self.id, all).await?;
        shared.report(&lines, || lines.iter().map(|line| show(&line.fields)).collect())
    }
}

impl Events {
    pub async fn run(self) -> Result<()> {
        let ScopeOptions { all, shared } = self.options;
        let api = shared.api()?;
        let mut events = pin!(api.follow_events(all).await?);
        while let Some(event) = events.try_next().await? {
            match event {
                Some(line) => shared.report(&line, || show(&line.fields))?,
                None => note("some events may have been missed here"),
            }
        }
        bail!("the gateway ended the stream: it has lost control, or the key no longer works")
    }
}

impl Usage {
    pub async fn run(self) -> Result<()> {
        let ScopeOptions { all, shared } = self.options;
        let usages = shared.api()?.usage(self.id.as_ref(), all).await?;
        let rows = usages.iter().map(|usage| &usage.fields).map(|it| {
            let of = self.id.as_ref().map_or_else(|| optional(&it.team), ToString::to_string);
            let vcpus = it.vcpu_seconds;
            let memory = it.memory_mib_seconds;
            [of, format!("{vcpus:.1}"), memory.to_string(), bytes(it.stored_bytes)]
        });
        shared.report(&usages, || table(["OF", "VCPU-SECONDS", "MIB-SECONDS", "STORED"], rows))
    }
}

/// Each line stands alone, for `grep`.
fn show(line: &StoryLine) -> String {
    let StoryLine { at, sandbox_id: sandbox, worker_id: worker, text, .. } = line;
    let what = line.event.as_ref().unwrap_or(&line.kind);
    let took = line.duration_ms.map(|ms| format!("{ms} ms"));
    let outcome: Vec<_> =
        took.into_iter().chain(line.exit_code.map(|it| format!("exit {it}"))).collect();
    let outcome =
        if outcome.is_empty() { String::new() } else { format!(" [{}]", outcome.join(", ")) };
    let parent = line.parent_id.as_deref().unwrap_or(NOTHING);
    printable(&format!("{at} {sandbox} host={worker} parent={parent} {what}: {text}{outcome}"))
        + "\n"
}
