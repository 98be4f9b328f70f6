//! What a region of some size costs its control nodes.

use std::path::Path;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use forkyard_catalog::{EndReason, Filter, Source};
use forkyard_model::limits::MAX_LIST_PAGE;
use forkyard_model::{Placement, SandboxId, SnapshotId};
use forkyard_rpc::Leader;
use forkyard_rpc::control::{End, Fork, Get, List, SetTimeout};
use futures::{StreamExt, TryStreamExt, stream};
use serde_json::{Value, json};
use tokio::time::sleep;

use crate::commits::rate;
use crate::controls::{Controls, eventually};
use crate::fleet::{Fleet, LIFETIME, new_sandbox, place};

const FILL_WIDTH: usize = 50;
const PLACEMENTS: usize = 500;
const CLIENTS: usize = 64;
const CHURN: Duration = Duration::from_secs(5);
const IDLE: Duration = Duration::from_secs(3);
const FAILOVERS: usize = 3;

pub async fn run(binary: &Path, dir: &Path, workers: usize, sandboxes: usize) -> Result<Value> {
    let mut controls = Controls::start(binary, dir)?;
    let client = controls.client("gateway")?;
    let room = (2 * sandboxes / workers) as u64;
    let mut fleet = Fleet::join(&controls, workers, room).await?;
    fleet.pull_assignments();
    for _ in 0..sandboxes / FILL_WIDTH {
        let fork = Fork {
            source: Source::Named("base".parse()?),
            snapshot: SnapshotId(rand::random()),
            children: (0..FILL_WIDTH).map(|_| new_sandbox()).collect(),
            lifetime: LIFETIME,
            placement: Placement::Spread,
        };
        client.fork(fork).await?;
    }
    sleep(IDLE).await;

    let leader = controls.leader().await?;
    let busy_before = controls.processor_time(leader)?;
    sleep(IDLE).await;
    let idle_cores = (controls.processor_time(leader)? - busy_before).div_duration_f64(IDLE);
    let leader_bytes = controls.resident_bytes(leader)?;
    let follower_bytes = controls.resident_bytes((leader + 1) % 3)?;

    let sent_before = fleet.assignment_bytes.load(Ordering::Relaxed);
    let mut placement_ms = Vec::new();
    for _ in 0..PLACEMENTS {
        placement_ms.push(millis(place(&client)).await?);
    }
    let sent = fleet.assignment_bytes.load(Ordering::Relaxed) - sent_before;

    let churn = rate(CLIENTS, CHURN, async || {
        let reason = EndReason::Killed { request: rand::random() };
        Ok(client.end(End { id: place(&client).await?, epoch: None, reason }).await?)
    });
    let churn = churn.await?;
    // The log is compacted after about as many entries as there are sandboxes.
    let slowest =
        slowest_commit(&client, place(&client).await?, sandboxes + sandboxes / 10).await?;

    let mut failover_ms = Vec::new();
    let mut restart_ms = Vec::new();
    for _ in 0..FAILOVERS {
        sleep(IDLE).await;
        let leader = controls.leader().await?;
        controls.kill(leader).await?;
        failover_ms.push(millis(place(&client)).await?);
        let newest = Get { id: place(&client).await? };
        let node = controls.direct(leader)?;
        controls.restart(leader)?;
        let has_newest = async || node.clone().locate(newest.clone()).await.ok()?.into_inner().ok();
        restart_ms.push(millis(eventually("a node to catch up", has_newest)).await?);
    }
    check_none_is_lost(&client, sandboxes + PLACEMENTS + 1 + 2 * FAILOVERS).await?;

    Ok(json!({
        "placement_ms": placement_ms,
        "failover_ms": failover_ms,
        "restart_ms": restart_ms,
        "creates_and_kills_a_second": churn,
        "slowest_commit_ms": slowest,
        "assignment_bytes_a_placement": sent / PLACEMENTS as u64,
        "leader_mib": leader_bytes >> 20,
        "follower_mib": follower_bytes >> 20,
        "idle_leader_cores": idle_cores,
    }))
}

/// Sets a sandbox's timeout `count` times, and returns the slowest commit's time in milliseconds.
async fn slowest_commit(client: &Leader, id: SandboxId, count: usize) -> Result<f64> {
    let request = SetTimeout { id, lifetime: LIFETIME, only_later: false, max_run: None };
    let commit = |_| millis(async { Ok(client.set_timeout(request.clone()).await?) });
    let times = stream::iter(0..count).map(commit).buffer_unordered(CLIENTS);
    times.try_fold(0.0, async |slowest, time| Ok(time.max(slowest))).await
}

async fn millis<T>(work: impl Future<Output = Result<T>>) -> Result<f64> {
    let began = Instant::now();
    work.await?;
    Ok(began.elapsed().as_secs_f64() * 1000.0)
}

async fn check_none_is_lost(client: &Leader, expected: usize) -> Result<()> {
    let mut running = 0;
    let mut filter = Filter::default();
    loop {
        let page = client.list(List { filter: filter.clone(), limit: MAX_LIST_PAGE }).await?;
        running += page.sandboxes.iter().filter(|sandbox| !sandbox.worker_silent).count();
        filter.after = page.next;
        if filter.after.is_none() {
            ensure!(running == expected, "{running} sandboxes are running, not {expected}");
            return Ok(());
        }
    }
}
