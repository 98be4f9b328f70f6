//! `create`.

use anyhow::Result;
use forkyard_api_types::{AutoResume, CreateRequest, Hidden, VolumeMount};
use forkyard_model::{Placement, SnapshotName};

use crate::client::signed_seconds;
use crate::options::{Shared, checkpoints, pair, seconds};
use crate::terminal::Progress;

#[derive(clap::Args)]
pub struct Create {
    /// A template, or a snapshot's name or id [default: base]
    from: Option<SnapshotName>,
    /// Set an environment variable for every command
    #[arg(short, long, value_name = "KEY=VALUE", value_parser = pair)]
    env: Vec<(String, String)>,
    /// Attach a label that `ls` can filter by
    #[arg(short, long, value_name = "KEY=VALUE", value_parser = pair)]
    metadata: Vec<(String, String)>,
    /// Mount a volume
    #[arg(short, long, value_name = "NAME:PATH", value_parser = mount)]
    volume: Vec<(String, String)>,
    #[command(flatten)]
    size: SizeOptions,
    #[command(flatten)]
    start: StartOptions,
    /// Pause it when its time is up, in place of ending it
    #[arg(long)]
    pause_on_timeout: bool,
    /// Keep only its disk in that pause, so that it boots when it is resumed
    #[arg(long, requires = "pause_on_timeout", conflicts_with = "wake")]
    disk_only: bool,
    /// Resume it when a command, file or preview request finds it paused
    #[arg(long, requires = "pause_on_timeout")]
    wake: bool,
    /// Delete it once it has been paused this long [default: never]
    #[arg(long, value_name = "TIME", value_parser = seconds)]
    retention: Option<u64>,
    /// Take a checkpoint before each command, for `undo`, and keep the last N
    #[arg(long, value_name = "N", value_parser = checkpoints())]
    checkpoints: Option<u32>,
    #[command(flatten)]
    shared: Shared,
}

/// What `create` and `fork` share.
#[derive(clap::Args)]
pub struct StartOptions {
    /// How long a new sandbox runs: seconds, or a time such as 10m [default: 5m]
    #[arg(short, long, value_name = "TIME", value_parser = seconds)]
    pub timeout: Option<u64>,
    /// Where it runs: same-host, other-host or spread
    #[arg(long, value_name = "WHERE")]
    pub placement: Option<Placement>,
}

/// What `create`, `run` and `resume` share.
#[derive(clap::Args)]
pub struct SizeOptions {
    /// Its processors [default: those of what it starts from]
    #[arg(long, value_name = "N")]
    pub cpus: Option<u32>,
    /// Its memory [default: that of what it starts from]
    #[arg(long, value_name = "MIB")]
    pub memory_mib: Option<u32>,
    /// Its disk, which can only grow [default: that of what it starts from]
    #[arg(long, value_name = "MIB")]
    pub disk_mib: Option<u32>,
    /// Give up the processes and memory of a snapshot or a pause, as a new size requires
    #[arg(long)]
    pub reboot: bool,
}

impl SizeOptions {
    /// A create that asks for this size and nothing else.
    pub fn request(&self) -> CreateRequest {
        CreateRequest {
            cpu_count: self.cpus,
            memory_mb: self.memory_mib,
            disk_size_mb: self.disk_mib,
            reboot: self.reboot.then_some(true),
            ..CreateRequest::default()
        }
    }
}

impl Create {
    pub async fn run(self) -> Result<()> {
        let mounts = self.volume.into_iter().map(|(name, path)| VolumeMount { name, path });
        let request = CreateRequest {
            timeout: self.start.timeout.map(signed_seconds),
            env_vars: Some(Hidden(self.env.into_iter().collect())),
            metadata: Some(self.metadata.into_iter().collect()),
            auto_pause: Some(self.pause_on_timeout),
            auto_pause_memory: self.disk_only.then_some(false),
            auto_resume: self.wake.then_some(AutoResume { enabled: Some(true) }),
            paused_retention_seconds: self.retention.map(signed_seconds),
            checkpoints: self.checkpoints,
            volume_mounts: Some(mounts.collect()),
            ..self.size.request()
        };
        let api = self.shared.api()?;
        let create =
            api.create(self.from.as_ref(), self.start.placement.unwrap_or_default(), request);
        let started = Progress::during("Starting", create).await?;
        self.shared.report(&started, || format!("{}\n", started.fields.summary.sandbox_id))
    }
}

fn mount(text: &str) -> Result<(String, String), &'static str> {
    let (name, path) = text.split_once(':').ok_or("expected NAME:PATH, such as data:/mnt/data")?;
    Ok((name.into(), path.into()))
}
