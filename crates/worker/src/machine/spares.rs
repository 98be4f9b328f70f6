//! Empty machines, made ahead so that a start waits for neither a namespace nor a process.
//!
//! One task makes the spares, one at a time, and only while starting runs leave processors idle: on
//! a small host, making one would slow the very start that it is meant to speed up. A wide fork is
//! likely to be followed by another, so the stock grows to the most runs that have lately started
//! at once. Spares count against the worker's budget, so the stock shrinks as memory runs low. A
//! spare has no record, so after a crash the next worker ends it.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use forkyard_model::Contents;
use forkyard_rpc::chain;
use forkyard_vmm::CpuWeight;
use futures::future::OptionFuture;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::{Instant, sleep_until, timeout};

use super::{Machine, MachineFactory, MachineSpec};
use crate::error::Error;
use crate::host::pressure::Pressure;
use crate::resources::cores;

const LONGEST_START: Duration = Duration::from_secs(3);
const RETRY_DELAY: Duration = Duration::from_secs(5);

/// How far the stock grows by itself, and for how long.
const MAX_BURST: usize = 64;
const BURST_REMEMBERED: Duration = Duration::from_secs(300);

pub struct Spares {
    pub factory: MachineFactory,
    pressure: Arc<Pressure>,
    minimum: usize,
    machines: Mutex<Vec<(MachineSpec, Machine)>>,
    recent_starts: watch::Sender<RecentStarts>,
}

#[derive(Clone, Default)]
struct RecentStarts {
    /// The spec to stock: that of the last run, or else that of a template.
    spec: Option<MachineSpec>,
    starting: usize,
    /// The most runs that have been starting at once, and when that is forgotten.
    burst: Option<(usize, Instant)>,
}

/// Counts one run as starting, which delays the making of spares.
pub struct StartGuard<'a>(&'a Spares);

impl StartGuard<'_> {
    /// Runs `start`. The run counts as starting until `start` ends, or has taken so long that it
    /// must be waiting and not working. A guest that never answers must not keep spares from being
    /// made for others.
    pub async fn during<T>(self, start: impl Future<Output = T>) -> T {
        let mut start = pin!(start);
        let prompt = timeout(LONGEST_START, &mut start).await;
        drop(self);
        match prompt {
            Ok(started) => started,
            Err(_) => start.await,
        }
    }
}

impl Drop for StartGuard<'_> {
    fn drop(&mut self) {
        self.0.recent_starts.send_modify(|recent_starts| recent_starts.starting -= 1);
    }
}

impl Spares {
    pub fn start(factory: MachineFactory, pressure: Arc<Pressure>, minimum: usize) -> Arc<Self> {
        let spares = Arc::new(Self {
            factory,
            pressure,
            minimum,
            machines: Mutex::default(),
            recent_starts: Default::default(),
        });
        tokio::spawn(spares.clone().replenish());
        spares
    }

    /// Says what to stock until a run asks for something else.
    pub fn expect(&self, spec: MachineSpec) {
        self.recent_starts.send_if_modified(|recent_starts| {
            recent_starts.spec.is_none() && recent_starts.spec.replace(spec).is_none()
        });
    }

    pub fn starting(&self) -> StartGuard<'_> {
        self.recent_starts.send_modify(|recent_starts| {
            recent_starts.starting += 1;
            let width = recent_starts.starting.min(MAX_BURST);
            let now = Instant::now();
            if recent_starts.burst.is_none_or(|(widest, until)| width >= widest || until <= now) {
                recent_starts.burst = Some((width, now + BURST_REMEMBERED));
            }
        });
        StartGuard(self)
    }

    /// Takes a spare, which has its full weight, or else launches a VMM with `weight`.
    pub async fn take(
        &self,
        spec: &MachineSpec,
        contents: Contents,
        weight: CpuWeight,
    ) -> Result<Machine, Error> {
        let make = || {
            let mut factory = self.factory.clone();
            factory.weight = weight;
            factory.make(spec, contents)
        };
        if contents == Contents::DiskOnly {
            return make().await;
        }
        let spare = {
            let mut machines = self.machines.lock();
            let unfit = machines.extract_if(.., |(_, machine)| machine.has_ended());
            unfit.for_each(|(_, machine)| drop(tokio::spawn(machine.destroy())));
            machines.iter().position(|(it, _)| it == spec).map(|at| machines.remove(at).1)
        };
        self.recent_starts.send_modify(|recent_starts| recent_starts.spec = Some(spec.clone()));
        match spare {
            Some(machine) => Ok(machine),
            None => make().await,
        }
    }

    async fn replenish(self: Arc<Self>) {
        let mut recent_starts = self.recent_starts.subscribe();
        loop {
            let RecentStarts { spec, starting, burst } = recent_starts.borrow_and_update().clone();
            let burst = burst.filter(|(_, until)| *until > Instant::now());
            let widest = burst.filter(|_| self.minimum > 0).map_or(0, |(widest, _)| widest);
            let allowed = self.pressure.max_spares();
            let target = self.minimum.max(widest).min(allowed);
            self.trim(spec.as_ref(), target);
            let is_quiet = starting < cores().div_ceil(2);
            let Some(spec) = spec.filter(|it| is_quiet && self.count(it) < target) else {
                let forgotten = OptionFuture::from(burst.map(|(_, until)| sleep_until(until)));
                tokio::select! {
                    _ = recent_starts.changed() => {}
                    () = self.pressure.max_spares_changed(allowed) => {}
                    Some(()) = forgotten => {}
                }
                continue;
            };
            match self.factory.clone().make(&spec, Contents::Everything).await {
                Ok(machine) => self.machines.lock().push((spec, machine)),
                Err(error) => {
                    tracing::warn!(error = chain(&error), "cannot make a spare VMM");
                    tokio::time::sleep(RETRY_DELAY).await;
                }
            }
        }
    }

    /// Destroys the spares beyond `target`, beginning with any whose spec is not the wanted one.
    fn trim(&self, wanted: Option<&MachineSpec>, target: usize) {
        let mut machines = self.machines.lock();
        while machines.len() > target {
            let unwanted = machines.iter().position(|(it, _)| Some(it) != wanted);
            tokio::spawn(machines.remove(unwanted.unwrap_or(0)).1.destroy());
        }
    }

    fn count(&self, spec: &MachineSpec) -> usize {
        self.machines.lock().iter().filter(|(it, _)| it == spec).count()
    }
}
