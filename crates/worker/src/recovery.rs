//! What a worker finds on its host when it starts.
//!
//! If the pager is alive and has runs or captures, the worker carries on as the same incarnation. A
//! machine that has no record is thrown away here. The rest waits for the first assignment, which
//! says what is still wanted.

use std::collections::HashSet;
use std::process::Stdio;
use std::time::Duration;

use forkyard_model::{ClusterId, Incarnation};
use forkyard_rpc::chain;
use forkyard_rpc::pager::{PagerSnapshot, StoreKey, VmId};
use forkyard_store::{AccessKey, Location};
use forkyard_sys::IoContext;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, WaitOptions, waitpid};

use crate::config::Config;
use crate::error::Error;
use crate::host::folder::{CACHE, Folder, SCRATCH};
use crate::machine::MachineFactory;
use crate::machine::RunRecord;
use crate::pager::{self, Pager, PagerProcess};

const TRY_THE_STORE_EVERY: Duration = Duration::from_secs(10);

/// What an earlier worker left with the pager.
#[derive(Default)]
pub struct Recovered {
    pub runs: Vec<RunRecord>,
    pub snapshots: Vec<PagerSnapshot>,
    /// The VMs that have no record: spares, and runs that were still starting.
    unrecorded: Vec<VmId>,
}

/// Takes over the host's pager if it has anything to keep, and otherwise starts a new one.
pub async fn find_or_start_pager(
    config: &Config,
    folder: &Folder,
    cluster: ClusterId,
) -> Result<(PagerProcess, Recovered), Error> {
    let mut incarnation = Incarnation(rand::random());
    if let Some((pager, found)) = PagerProcess::find(SCRATCH.as_ref()).await? {
        let is_only_here = |kept: &PagerSnapshot| kept.changed.is_some() || kept.owed;
        if !found.records.is_empty() || found.snapshots.iter().any(is_only_here) {
            let runs = found.records.iter().map(|record| RunRecord::decode(&record.note));
            let runs = runs.collect::<Result<Vec<_>, _>>()?;
            let recorded: HashSet<_> = runs.iter().map(|run| run.machine.vm).collect();
            let unrecorded = found.vms.into_iter().filter(|vm| !recorded.contains(vm)).collect();
            tracing::info!(runs = runs.len(), "adopting what the last worker left");
            return Ok((pager, Recovered { runs, snapshots: found.snapshots, unrecorded }));
        }
        // The pager is replaced, because it may be of an older release or config. The incarnation
        // can stay, because no run that is still ordered has served.
        incarnation = found.incarnation;
        pager.stop().await;
    }
    folder.clear_scratch()?;
    let settings = forkyard_rpc::pager::Config {
        worker: config.name.to_string(),
        node_certificate: config.node_certificate.clone(),
        dir: SCRATCH.into(),
        store: config.store.to_string(),
        region: cluster.to_string(),
        cache_dir: CACHE.into(),
        cache_bytes: config.cache_mib.saturating_mul(1 << 20),
        reserve_bytes: config.disk_reserve_bytes(),
        memory: config.memory_limits(),
        incarnation,
        tied: config.tied_to_pid.is_some(),
    };
    let lifeline = config.tied_to_pid.map(lifeline).transpose()?.unwrap_or(Stdio::null());
    Ok((PagerProcess::start(&settings, lifeline).await?, Recovered::default()))
}

/// Gives the pager this worker's key for the store, once that key is seen to work. Until then, an
/// adopted pager keeps the last worker's key.
pub async fn update_store_key(store: Location, mut pager: Pager) {
    while let Err(error) = store.prepare().await {
        tracing::error!(error = chain(&error), "the store cannot be used for now");
        tokio::time::sleep(TRY_THE_STORE_EVERY).await;
    }
    if let Some(AccessKey { key_id: id, secret_key: secret, token }) = store.key() {
        // This call fails only if the pager has ended, and then the worker starts again.
        _ = pager.rekey(StoreKey { store: store.to_string(), id, secret, token }).await;
    }
}

fn lifeline(pid: u32) -> Result<Stdio, Error> {
    let is_alive = |pidfd: &_| {
        poll(&mut [PollFd::new(pidfd, PollFlags::IN)], Some(&Timespec::default())) == Ok(0)
    };
    let gone = || Error::Config(format!("`tied_to_pid` is {pid}, and that process has ended"));
    pager::pidfd(pid).ok().filter(is_alive).map(Stdio::from).ok_or_else(gone)
}

impl Recovered {
    /// Ends every machine that has no record, in the background. Call this before any machine is
    /// made.
    pub fn discard_unrecorded(&self, factory: &MachineFactory) -> Result<(), Error> {
        let kept: Vec<_> = self.runs.iter().map(|run| run.machine).collect();
        Ok(factory.discard(&self.unrecorded, &kept).context("clear the last worker's VMMs")?)
    }
}

/// Reaps the children that this process already has. A worker that has started itself again is
/// still the parent of its last pager's VMMs. Call this before any child is started.
pub fn reap_earlier_children() {
    let children = format!("/proc/self/task/{}/children", std::process::id());
    let children = std::fs::read_to_string(children).unwrap_or_default();
    std::thread::spawn(move || {
        for child in children.split_whitespace().filter_map(|pid| Pid::from_raw(pid.parse().ok()?))
        {
            _ = waitpid(Some(child), WaitOptions::empty());
        }
    });
}
