//! `pause` and `resume`.

use anyhow::{Result, ensure};
use forkyard_api_types::ConnectRequest;
use forkyard_model::SandboxId;
use serde_json::json;

use super::create::SizeOptions;
use crate::client::signed_seconds;
use crate::options::{Shared, seconds};
use crate::terminal::{Progress, note};

#[derive(clap::Args)]
pub struct Pause {
    /// The sandbox to pause
    id: SandboxId,
    /// Keep only its disk. Its processes end, and it boots when it is resumed
    #[arg(long)]
    disk_only: bool,
    #[command(flatten)]
    shared: Shared,
}

#[derive(clap::Args)]
pub struct Resume {
    /// The sandbox to resume
    id: SandboxId,
    /// The least that it runs from now: seconds, or a time such as 10m [default: 5m]
    #[arg(short, long, value_name = "TIME", value_parser = seconds)]
    timeout: Option<u64>,
    #[command(flatten)]
    size: SizeOptions,
    #[command(flatten)]
    shared: Shared,
}

impl Pause {
    pub async fn run(self) -> Result<()> {
        let api = self.shared.api()?;
        let was_running = Progress::during("Pausing", api.pause(&self.id, !self.disk_only)).await?;
        if !was_running {
            note(&format!("sandbox {} was paused already, and stays as it was", self.id));
        }
        self.shared.report(&json!({"sandboxID": self.id, "wasRunning": was_running}), String::new)
    }
}

impl Resume {
    pub async fn run(self) -> Result<()> {
        let api = self.shared.api()?;
        let SizeOptions { cpus, memory_mib, disk_mib, reboot } = self.size;
        // The API would leave a running sandbox as it is, and report success.
        if reboot || cpus.or(memory_mib).or(disk_mib).is_some() {
            let is_paused = api.detail(&self.id).await?.is_paused();
            ensure!(is_paused, "sandbox {} is running; pause it to reboot or resize it", self.id);
        }
        let request = ConnectRequest {
            timeout: self.timeout.map(signed_seconds),
            memory: reboot.then_some(false),
            cpu_count: cpus,
            memory_mb: memory_mib,
            disk_size_mb: disk_mib,
        };
        let resumed = api.resume(&self.id, request);
        self.shared.report(&Progress::during("Resuming", resumed).await?, String::new)
    }
}
