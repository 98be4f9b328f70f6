//! Builds the snapshot of `base`: boots the image once, warms it up and captures it.

use std::path::Path;
use std::time::Duration;

use axum::body::Body;
use axum::http::{Request, header};
use forkyard_agent_protocol::build::IN_A_BUILD;
use forkyard_agent_protocol::envd::{
    self, ProcessConfig, ProcessEvent, ProcessResponse, StartRequest,
};
use forkyard_agent_protocol::handshake::Identity;
use forkyard_agent_protocol::streamed::Messages;
use forkyard_base_image::BootImage;
use forkyard_model::{Contents, Incarnation, SnapshotId};
use forkyard_net::Slots;
use forkyard_rpc::pager::{self, Source, Upload};
use forkyard_store::Location;
use forkyard_sys::IoContext;

use super::cache::REGION;
use crate::config::Config;
use crate::control::gate::Gate;
use crate::error::Error;
use crate::guest::GuestClient;
use crate::host::Host;
use crate::host::folder::{SCRATCH, remove_tree};
use crate::host::image::Images;
use crate::machine::{CaptureOptions, FlushFor, Machine, MachineFactory, MachineSpec};
use crate::pager::PagerProcess;

/// Brings the programs that most sandboxes run into the guest's page cache, which they then share.
const WARM_UP: &str =
    "python3 -c 'import json, os, re, subprocess' && git --version && sudo true && ls / && sync";

/// The pages that this typical first command needs become the working set.
const FIRST_COMMAND: &str = "echo | cat";

/// After a command, a guest's kernel has work left for this long, the last of which is to report its
/// free memory. Unless the capture waits for that work, each sandbox would have to do it.
const IDLE_WAIT: Duration = Duration::from_millis(2500);

const COMMAND_DEADLINE: Duration = Duration::from_secs(180);

/// All the settings here that decide what a build of one image gives. They are part of the cache's
/// key.
pub fn recipe() -> String {
    format!("{WARM_UP} {FIRST_COMMAND} {IDLE_WAIT:?}")
}

/// Builds the snapshot with a pager of its own, whose store is `destination`.
pub async fn build(
    config: &Config,
    host: &Host,
    image: &BootImage,
    slots: &Slots,
    spec: &MachineSpec,
    destination: &Location,
) -> Result<SnapshotId, Error> {
    let dir = Path::new(SCRATCH).join("bake");
    remove_tree(&dir)
        .and_then(|()| std::fs::create_dir(&dir))
        .context("make a folder to bake in")?;
    let settings = pager::Config {
        worker: config.name.to_string(),
        node_certificate: config.node_certificate.clone(),
        dir: dir.clone(),
        store: destination.to_string(),
        region: REGION.to_owned(),
        cache_dir: dir.join("cache"),
        cache_bytes: config.cache_mib.saturating_mul(1 << 20),
        reserve_bytes: 0,
        memory: pager::MemoryLimits { shrink_after: None, ..config.memory_limits() },
        incarnation: Incarnation(rand::random()),
        tied: true,
    };
    // Nothing here is ever adopted, so this pager ends with the build or with the worker.
    let (lifeline, _writer) = std::io::pipe().context("start the pager")?;
    let process = PagerProcess::start(&settings, lifeline.into()).await?;
    let mut factory = MachineFactory::new(host, slots.clone(), process.client(), &dir);
    factory.images = Images::starting_with(Some(image.clone()));
    let snapshot = SnapshotId(rand::random());

    tracing::info!("booting the base template");
    let mut first = factory.clone().make(spec, Contents::DiskOnly).await?;
    start_and_run(&mut first, Source::Boot { disk: image.disk.clone() }, WARM_UP).await?;
    first.flush_for(FlushFor::Snapshot).await?;
    tokio::time::sleep(IDLE_WAIT).await;
    let options =
        CaptureOptions { contents: Contents::Everything, flush: None, compact_exempt: None };
    first.capture_and_resume(snapshot, options).await?;
    first.destroy().await;

    tracing::info!("recording the base template's working set");
    let mut second = factory.make(spec, Contents::Everything).await?;
    start_and_run(&mut second, Source::Snapshot(snapshot), FIRST_COMMAND).await?;
    tokio::time::sleep(IDLE_WAIT).await;
    second.record_working_set().await?;
    second.destroy().await;

    tracing::info!("compressing the base template");
    process.client().publish(Upload { snapshot, insist: false }).await?;
    process.stop().await;
    remove_tree(&dir).context("clear up after baking")?;
    Ok(snapshot)
}

async fn start_and_run(machine: &mut Machine, source: Source, command: &str) -> Result<(), Error> {
    machine.start(source, false).await?;
    handshake(machine).await?;
    let guest = GuestClient::behind(machine.dialer(), Gate::default());
    let ran = tokio::select! {
        ran = tokio::time::timeout(COMMAND_DEADLINE, run(&guest, command)) => ran,
        error = machine.failure() => return Err(error),
    };
    let ran = ran.unwrap_or_else(|late| Err(late.into()));
    ran.map_err(|cause| machine.agent_error(format!("could not run `{command}`: {cause}")))?;
    // The second handshake drops the open connection, as the child of a fork would.
    handshake(machine).await
}

async fn handshake(machine: &mut Machine) -> Result<(), Error> {
    let sandbox_id = "template".to_owned();
    let template = "base".to_owned();
    let identity = Identity {
        sandbox_id,
        template,
        entropy: rand::random(),
        env: [(IN_A_BUILD.into(), "1".into())].into(),
        authority: None,
        mounts: Vec::new(),
    };
    machine.handshake(identity).await
}

async fn run(
    guest: &GuestClient,
    command: &str,
) -> Result<(), Box<dyn std::error::Error + Send + Sync>> {
    let start = StartRequest {
        process: ProcessConfig::shell(command),
        pty: None,
        tag: None,
        stdin: Some(false),
    };
    let request = Request::post(envd::START_PATH)
        .header(header::CONTENT_TYPE, envd::STREAM_CONTENT_TYPE)
        .body(Body::from(envd::frame(&start)?))?;
    let mut events = Messages::new(guest.send(request).await?.into_body().into_data_stream());
    while let Some(ProcessResponse { event }) = events.next().await? {
        match event {
            ProcessEvent::End(exit) if exit.exit_code == 0 => return Ok(()),
            ProcessEvent::End(exit) => return Err(format!("exit code {}", exit.exit_code).into()),
            _ => {}
        }
    }
    Err("it did not finish".into())
}
