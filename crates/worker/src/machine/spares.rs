//! Empty machines, made ahead so that a start waits for neither a namespace nor a process.
//!
//! They are made one at a time, and only while starting runs leave processors idle: on a small host,
//! making one would slow the very start that it replaces. A wide fork is likely to be followed by
//! another, so the stock grows to the most runs that have lately started at once. A worker that is
//! refusing work keeps none.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use forkyard_model::Contents;
use forkyard_rpc::chain;
use futures::future::OptionFuture;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::{Instant, sleep_until, timeout};

use crate::error::Error;
use crate::host::cores;
use crate::host::pressure::Refusal;
use crate::machine::{Blueprint, Machine, MachineFactory};

const LONGEST_START: Duration = Duration::from_secs(3);
const AFTER_FAILURE: Duration = Duration::from_secs(5);

/// How far the stock grows by itself, and for how long.
const MAX_BURST: usize = 64;
const BURST_REMEMBERED: Duration = Duration::from_secs(300);

pub struct Spares {
    pub factory: MachineFactory,
    refusal: Refusal,
    least: usize,
    machines: Mutex<Vec<(Blueprint, Machine)>>,
    demand: watch::Sender<Demand>,
}

#[derive(Clone, Default)]
struct Demand {
    /// Of the last run, or else of a template.
    blueprint: Option<Blueprint>,
    starting: usize,
    /// The most runs that have been starting at once, and when that is forgotten.
    burst: Option<(usize, Instant)>,
}

/// Holds back the making of spares.
pub struct Starting<'a>(&'a Spares);

impl Starting<'_> {
    /// Lasts until `start` ends, or has taken so long that it is waiting and not working. A guest that
    /// never answers must not keep the others' spares from being made.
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

impl Drop for Starting<'_> {
    fn drop(&mut self) {
        self.0.demand.send_modify(|demand| demand.starting -= 1);
    }
}

impl Spares {
    pub fn start(factory: MachineFactory, refusal: Refusal, least: usize) -> Arc<Self> {
        let (machines, demand) = Default::default();
        let spares = Arc::new(Self { factory, refusal, least, machines, demand });
        tokio::spawn(spares.clone().keep_stocked());
        spares
    }

    /// Says what to stock until a run asks for something else.
    pub fn expect(&self, blueprint: Blueprint) {
        self.demand.send_if_modified(|demand| {
            demand.blueprint.is_none() && demand.blueprint.replace(blueprint).is_none()
        });
    }

    pub fn starting(&self) -> Starting<'_> {
        self.demand.send_modify(|demand| {
            demand.starting += 1;
            let (width, now) = (demand.starting.min(MAX_BURST), Instant::now());
            if demand.burst.is_none_or(|(widest, until)| width >= widest || until <= now) {
                demand.burst = Some((width, now + BURST_REMEMBERED));
            }
        });
        Starting(self)
    }

    pub async fn take(&self, blueprint: &Blueprint, contents: Contents) -> Result<Machine, Error> {
        if contents == Contents::DiskOnly {
            return self.factory.clone().make(blueprint, contents).await;
        }
        let spare = {
            let mut machines = self.machines.lock();
            let unfit = machines.extract_if(.., |(_, machine)| machine.has_ended());
            unfit.for_each(|(_, machine)| drop(tokio::spawn(machine.dismantle())));
            machines.iter().position(|(it, _)| it == blueprint).map(|at| machines.remove(at).1)
        };
        self.demand.send_modify(|demand| demand.blueprint = Some(blueprint.clone()));
        match spare {
            Some(machine) => Ok(machine),
            None => self.factory.clone().make(blueprint, contents).await,
        }
    }

    async fn keep_stocked(self: Arc<Self>) {
        let (mut demand, mut refusal) = (self.demand.subscribe(), self.refusal.clone());
        loop {
            let Demand { blueprint, starting, burst } = demand.borrow_and_update().clone();
            let burst = burst.filter(|(_, until)| *until > Instant::now());
            let widest = burst.filter(|_| self.least > 0).map_or(0, |(widest, _)| widest);
            let is_refusing = refusal.borrow_and_update().is_some();
            let target = if is_refusing { 0 } else { self.least.max(widest) };
            self.shed(blueprint.as_ref(), target);
            let is_quiet = starting < cores().div_ceil(2);
            let Some(blueprint) = blueprint.filter(|it| is_quiet && self.count(it) < target) else {
                let forgotten = OptionFuture::from(burst.map(|(_, until)| sleep_until(until)));
                tokio::select! {
                    _ = demand.changed() => {}
                    Ok(()) = refusal.changed() => {}
                    Some(()) = forgotten => {}
                }
                continue;
            };
            match self.factory.clone().make(&blueprint, Contents::Everything).await {
                Ok(machine) => self.machines.lock().push((blueprint, machine)),
                Err(error) => {
                    tracing::warn!(error = chain(&error), "cannot make a spare VMM");
                    tokio::time::sleep(AFTER_FAILURE).await;
                }
            }
        }
    }

    /// Dismantles those over `target`, beginning with any of another blueprint.
    fn shed(&self, wanted: Option<&Blueprint>, target: usize) {
        let mut machines = self.machines.lock();
        while machines.len() > target {
            let unwanted = machines.iter().position(|(it, _)| Some(it) != wanted);
            tokio::spawn(machines.remove(unwanted.unwrap_or(0)).1.dismantle());
        }
    }

    fn count(&self, blueprint: &Blueprint) -> usize {
        self.machines.lock().iter().filter(|(it, _)| it == blueprint).count()
    }
}
