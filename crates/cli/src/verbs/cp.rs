//! `cp`.

use std::ffi::OsString;
use std::fs::{self, Permissions};
use std::io::ErrorKind;
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, bail, ensure};
use forkyard_agent_protocol::envd;
use forkyard_model::SandboxId;
use futures::{StreamExt, TryStreamExt};
use reqwest::StatusCode;
use serde_json::json;
use tokio::fs::File;
use tokio::io::AsyncWrite;
use tokio_util::io::ReaderStream;

use crate::client::Failure;
use crate::client::guest::{Download, Guest};
use crate::options::Shared;
use crate::terminal::Progress;
use crate::{signals, terminal};

const FILES_ONLY: &str = "is a folder, and cp copies one file; pipe tar through `forkyard exec -i`";

#[derive(clap::Args)]
pub struct Cp {
    /// A local file, ID:PATH, or - for standard input
    source: OsString,
    /// A local file or folder, ID:PATH, or - for standard output
    destination: OsString,
    /// Who owns what is written in the sandbox, and whose home relative paths start at
    #[arg(short, long, default_value = envd::DEFAULT_USER)]
    user: String,
    #[command(flatten)]
    shared: Shared,
}

#[derive(Debug, PartialEq)]
enum Location {
    /// `None` is standard input or output.
    Local(Option<PathBuf>),
    Sandbox(SandboxId, String),
}

impl Location {
    fn of(argument: OsString) -> Result<Self> {
        let text = argument.to_string_lossy();
        if let Some((id, path)) = text.split_once(':')
            && let Ok(id) = id.parse()
        {
            ensure!(argument.to_str().is_some(), "a path in a sandbox must be UTF-8: {text}");
            return Ok(Self::Sandbox(id, path.into()));
        }
        Ok(Self::Local((argument != "-").then(|| argument.into())))
    }
}

impl Cp {
    pub async fn run(self) -> Result<ExitCode> {
        let interruption = signals::interruption()?;
        // Dropping the copy removes a download's temporary file.
        tokio::select! {
            outcome = self.copy() => outcome.map(|()| ExitCode::SUCCESS),
            signal = interruption => Ok(signals::exit_code(signal)),
        }
    }

    async fn copy(self) -> Result<()> {
        let api = self.shared.api()?;
        let (path, bytes) = match (Location::of(self.source)?, Location::of(self.destination)?) {
            (Location::Local(from), Location::Sandbox(id, to)) => {
                upload(&api.open(&id, &self.user).await?, from.as_deref(), to).await?
            }
            (Location::Sandbox(id, from), Location::Local(to)) => {
                ensure!(
                    to.is_some() || !self.shared.json,
                    "the file and --json cannot share standard output; name a destination"
                );
                download(&api.open(&id, &self.user).await?, &from, to).await?
            }
            (Location::Local(_), Location::Local(_)) => {
                bail!("neither path is in a sandbox; write one of them as ID:PATH")
            }
            (Location::Sandbox(..), Location::Sandbox(..)) => bail!(
                "both paths are in sandboxes; use `forkyard cp A:PATH - | forkyard cp - B:PATH`, \
                 or put ./ before a local name that holds a colon"
            ),
        };
        if self.shared.json {
            terminal::print_json(&json!({"path": path, "bytes": bytes}))?;
        }
        Ok(())
    }
}

async fn upload(guest: &Guest, from: Option<&Path>, mut to: String) -> Result<(String, u64)> {
    let chunks = match from {
        None => terminal::input().boxed(),
        Some(path) => {
            let name = path.display();
            let file = File::open(path).await.with_context(|| format!("cannot read {name}"))?;
            ensure!(!file.metadata().await?.is_dir(), "{name} {FILES_ONLY}");
            ReaderStream::with_capacity(file, terminal::CHUNK_BYTES).boxed()
        }
    };
    let into_folder = match guest.stat(&to).await {
        Ok(entry) => entry.is_folder(),
        Err(error) if Failure::status(&error) == Some(StatusCode::NOT_FOUND) => to.ends_with('/'),
        Err(error) => return Err(error),
    };
    if into_folder {
        let name = from.and_then(Path::file_name).and_then(|name| name.to_str());
        let name = name.with_context(|| format!("'{to}' is a folder; add a name for the file"))?;
        to = Path::new(if to.is_empty() { "~" } else { &to }).join(name).display().to_string();
    }

    // Whatever feeds standard input may be using the terminal.
    let progress =
        if from.is_some() { Progress::of_bytes("Uploading") } else { Progress::hidden() };
    let count = progress.counter();
    guest.write(&to, chunks.inspect_ok(move |chunk| count(chunk.len()))).await?;
    Ok((to, progress.count()))
}

async fn download(guest: &Guest, from: &str, to: Option<PathBuf>) -> Result<(String, u64)> {
    let entry = guest.stat(from).await?;
    ensure!(!entry.is_folder(), "'{from}' {FILES_ONLY}");
    let contents = guest.read(from).await?;
    let Some(mut to) = to else {
        let bytes = drain(contents, &mut tokio::io::stdout(), &Progress::hidden()).await?;
        return Ok(("-".into(), bytes));
    };
    if to.is_dir() {
        // The name is the one that the user typed, never one that the guest chose.
        to.push(Path::new(from).file_name().context("add a name for the file")?);
    }
    let saved = save(contents, &to, entry.mode).await;
    let bytes = saved.with_context(|| format!("cannot copy to {}", to.display()))?;
    Ok((to.display().to_string(), bytes))
}

/// A file is replaced only once all of its contents are here.
async fn save(contents: Download<'_>, to: &Path, mode: u32) -> Result<u64> {
    let progress = Progress::of_bytes("Downloading");
    let (to, kept) = match fs::metadata(to) {
        Ok(existing) => {
            // Opening the file checks the right to write, as a rename would not.
            let mut file = File::options().write(true).open(to).await?;
            if !existing.is_file() {
                return drain(contents, &mut file, &progress).await;
            }
            (fs::canonicalize(to)?, Some(existing))
        }
        Err(error) if error.kind() == ErrorKind::NotFound => (std::path::absolute(to)?, None),
        Err(error) => return Err(error.into()),
    };
    let names_a_folder = to.as_os_str().as_encoded_bytes().ends_with(b"/");
    let folder = to.parent().filter(|folder| folder.is_dir() && !names_a_folder);
    let mode = kept.as_ref().map_or(mode & 0o777, |_| 0o600);
    let partial = tempfile::Builder::new()
        .prefix(".forkyard-cp-")
        .permissions(Permissions::from_mode(mode))
        .tempfile_in(folder.context("its folder does not exist; make it first")?)?;
    let mut file = File::from_std(partial.as_file().try_clone()?);
    let bytes = drain(contents, &mut file, &progress).await?;
    if let Some(existing) = kept {
        // Only root may give a file away; anyone else comes to own it.
        _ = fchown(&file, Some(existing.uid()), Some(existing.gid()));
        file.set_permissions(Permissions::from_mode(existing.mode() & 0o777)).await?;
    }
    file.sync_all().await?;
    partial.persist(to).map_err(|failure| failure.error)?;
    Ok(bytes)
}

async fn drain(
    mut contents: Download<'_>,
    output: &mut (impl AsyncWrite + Unpin),
    progress: &Progress,
) -> Result<u64> {
    let count = progress.counter();
    while let Some(chunk) = contents.chunk().await? {
        terminal::write(output, &chunk).await?;
        count(chunk.len());
    }
    Ok(progress.count())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_id_before_a_colon_names_a_sandbox() {
        let location = |text: &str| Location::of(text.into()).unwrap();
        assert_eq!(location("AB1:/a:b"), Location::Sandbox("ab1".parse().unwrap(), "/a:b".into()));
        assert_eq!(location("./ab1:x"), Location::Local(Some("./ab1:x".into())));
        assert_eq!(location("-"), Location::Local(None));
    }
}
