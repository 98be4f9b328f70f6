//! The worker's pager process.

use std::path::Path;
use std::process::Stdio;

use forkyard_rpc::pager::{self, SOCKET_NAME};
use forkyard_rpc::{MAX_MESSAGE_BYTES, unix_channel};
use forkyard_store::Location;
use tokio::io::AsyncReadExt;
use tokio::process::{Child, ChildStdin, Command};

use crate::Config;
use crate::error::{Doing, Error};

pub type Pager = pager::pager_client::PagerClient<tonic::transport::Channel>;

/// The pager ends when this is dropped, or when the worker dies.
pub struct PagerProcess {
    child: Child,
    client: Pager,
    lifeline: Option<ChildStdin>,
}

impl PagerProcess {
    /// `dir` is an empty folder, and `region` the prefix of its objects in `store`.
    pub async fn start(
        worker: &Config,
        store: &Location,
        region: &str,
        dir: &Path,
        cache_dir: &Path,
    ) -> Result<Self, Error> {
        let config = pager::Config {
            worker: worker.name.to_string(),
            dir: dir.to_owned(),
            store: store.to_string(),
            region: region.to_owned(),
            cache_dir: cache_dir.to_owned(),
            cache_bytes: worker.cache_mib.saturating_mul(1 << 20),
        };
        // This is the running binary even after an upgrade has replaced its file.
        let mut child = Command::new("/proc/self/exe")
            .arg0("forkyard")
            .arg("pager")
            .arg(serde_json::to_string(&config).doing("configure the pager")?)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .doing("start the pager")?;
        let client = Pager::new(unix_channel(dir.join(SOCKET_NAME)));
        let client = client.max_decoding_message_size(MAX_MESSAGE_BYTES);
        let (lifeline, output) = (child.stdin.take(), child.stdout.take());
        let mut pager = Self { child, client, lifeline };
        if let Some(mut output) = output
            && output.read_u8().await.is_ok()
        {
            return Ok(pager);
        }
        Err(pager.ended().await)
    }

    pub fn client(&self) -> Pager {
        self.client.clone()
    }

    pub async fn stop(mut self) {
        drop(self.lifeline.take());
        self.ended().await;
    }

    pub async fn ended(&mut self) -> Error {
        Error::PagerEnded(self.child.wait().await.map_or_else(|e| e.to_string(), |s| s.to_string()))
    }
}

/// The pager's metrics, which the worker serves after its own.
#[derive(Clone)]
pub struct PagerMetrics(Pager);

impl PagerMetrics {
    pub(crate) fn of(pager: Pager) -> Self {
        Self(pager)
    }

    pub async fn render(&self) -> String {
        self.0.clone().metrics(()).await.map(tonic::Response::into_inner).unwrap_or_default()
    }
}
