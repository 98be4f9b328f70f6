//! Empty machines, made ahead so that a start waits for neither a namespace nor a process.
//!
//! They are made one at a time, and only while no run is starting: on a small host, making one
//! would slow the very start that it replaces.

use std::sync::Arc;
use std::time::Duration;

use forkyard_model::{Contents, Shape};
use forkyard_rpc::chain;
use parking_lot::Mutex;
use tokio::sync::watch;

use crate::error::Error;
use crate::machine::{Machine, Workshop};

const AFTER_FAILURE: Duration = Duration::from_secs(5);

pub struct Spares {
    workshop: Workshop,
    target: usize,
    machines: Mutex<Vec<Machine>>,
    demand: watch::Sender<Demand>,
}

#[derive(Default)]
struct Demand {
    /// Of the last run, or else of a template.
    shape: Option<Shape>,
    starting: usize,
}

/// Holds back the making of spares.
pub struct Starting<'a>(&'a Spares);

impl Drop for Starting<'_> {
    fn drop(&mut self) {
        self.0.demand.send_modify(|demand| demand.starting -= 1);
    }
}

impl Spares {
    pub fn start(workshop: Workshop, target: usize) -> Arc<Self> {
        let (machines, demand) = Default::default();
        let spares = Arc::new(Self { workshop, target, machines, demand });
        tokio::spawn(spares.clone().keep_stocked());
        spares
    }

    /// Says what to stock until a run asks for something else.
    pub fn expect(&self, shape: Shape) {
        self.demand.send_if_modified(|demand| {
            demand.shape.is_none() && demand.shape.replace(shape).is_none()
        });
    }

    pub fn starting(&self) -> Starting<'_> {
        self.demand.send_modify(|demand| demand.starting += 1);
        Starting(self)
    }

    pub async fn take(&self, shape: Shape, contents: Contents) -> Result<Machine, Error> {
        if contents == Contents::DiskOnly {
            return self.workshop.clone().make(shape, contents).await;
        }
        let spare = {
            let mut machines = self.machines.lock();
            let unfit = machines.extract_if(.., |machine| machine.has_ended());
            unfit.for_each(|machine| drop(tokio::spawn(machine.dismantle())));
            machines.iter().position(|spare| spare.shape == shape).map(|at| machines.remove(at))
        };
        self.demand.send_modify(|demand| demand.shape = Some(shape));
        match spare {
            Some(machine) => Ok(machine),
            None => self.workshop.clone().make(shape, contents).await,
        }
    }

    async fn keep_stocked(self: Arc<Self>) {
        let mut demand = self.demand.subscribe();
        loop {
            let wanted = {
                let demand = demand.borrow_and_update();
                demand.shape.filter(|_| demand.starting == 0)
            };
            let Some(shape) = wanted.filter(|shape| self.lacks(*shape)) else {
                _ = demand.changed().await;
                continue;
            };
            match self.workshop.clone().make(shape, Contents::Everything).await {
                Ok(machine) => {
                    let mut machines = self.machines.lock();
                    machines.push(machine);
                    // Over the target, the oldest is of another shape.
                    if machines.len() > self.target {
                        let unwanted = machines.iter().position(|spare| spare.shape != shape);
                        tokio::spawn(machines.remove(unwanted.unwrap_or(0)).dismantle());
                    }
                }
                Err(error) => {
                    tracing::warn!(error = chain(&error), "cannot make a spare VMM");
                    tokio::time::sleep(AFTER_FAILURE).await;
                }
            }
        }
    }

    fn lacks(&self, shape: Shape) -> bool {
        self.machines.lock().iter().filter(|spare| spare.shape == shape).count() < self.target
    }
}
