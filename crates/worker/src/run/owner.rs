//! The one task that owns a run's machine, from its start or adoption to its end.
//!
//! # States
//!
//! The outer boxes are the variants of [`State`]. The names inside `Active` are those of
//! [`GuestState`], and its arrows are [`Event`]s.
//!
//! ```text
//!     ordered                            found after a restart                 refused
//!        |                                        |                               |
//!   +----v-----+                             +----v-----+                         |
//!   | Starting |-- failed, stopped --.       | Adopting |-- failed, stopped --.   |
//!   +----+-----+                     |       +----+-----+                     |   |
//!        | ready: Serving            v            | guest runs: Serving       v   v
//!        |                         Ending         | else: Suspended           Ending
//!   +----v----------------------------------------v----------------------------+
//!   | Active                                                                   |
//!   |                                                                          |
//!   |    +---------+ ---------------- GateShut ----------------> +-----------+ |
//!   |    | Serving | <--------------- GateOpen ----------------- | Suspended | |
//!   |    +--+---^--+                                             +-+---^---^-+ |
//!   |       |   '---- GateOpen ---- +---------+ <-CaptureRequested-'   |   |   |
//!   |       '---- PauseRequested -> | Blocked | ------- GateShut ------'   |   |
//!   |                               +----+----+                            |   |
//!   |                      PauseCaptured |                                 |   |
//!   |                               +----v----+                            |   |
//!   |                               | Paused  | ----- PauseCalledOff ------'   |
//!   |                               +---------+                                |
//!   +------------------------------------+-------------------------------------+
//!                                        | failed, stopped
//!                                   +----v----+
//!                                   | Ending  |
//!                                   +---------+
//! ```
//!
//! A capture that is not a pause begins and ends in `Serving` or in `Blocked`. A pause that becomes
//! durable takes the run's order away, which stops the run.
//!
//! # Who may change what
//!
//! | What | Written by | Read by |
//! |---|---|---|
//! | The state and the machine | This task | Nobody else |
//! | The [`Status`] | This task | The servers, the run's egress, and the measuring of pressure |
//! | The [requests](super::requests) | The reconciler | This task |
//! | The [`Gate`] | The reconciler, and the renewal of the lease | This task, and whoever is about to serve |
//!
//! The task does one thing at a time. Only its waits, a start and a thaw are ever cancelled: a stop
//! or a shut gate that arrives during a capture is seen after the capture.
//!
//! # What a failure leaves
//!
//! The pager has a record of the run from just before the run is ready until its order is gone, so
//! that no later worker takes a run which has died for one which never started.
//!
//! | Failure | Result |
//! |---|---|
//! | The start is refused, or fails before the record is sent | Control is told `NotStarted`. The guest has served nothing, so the run may be placed again |
//! | The start fails later, the adoption fails, or the VMM or its memory is lost | Control is told `Failed` |
//! | A capture fails | Its snapshot fails, and the run goes on if its guest can |
//! | The pager dies | Control is told nothing here, and learns of the loss from the next incarnation |
//!
//! `Ending` always destroys the machine, and fails the captures that are still queued.
//!
//! # What a crash of the worker leaves
//!
//! | State | What the next worker does |
//! |---|---|
//! | `Starting`, with no record | It ends the VMM, and starts the run afresh |
//! | `Serving`, `Blocked`, `Suspended` | It adopts the guest and thaws it, after resuming it if it was stopped and the gate is open |
//! | `Paused` | It leaves the guest stopped for as long as the pause is ordered |
//! | `Ending`, with a record | It ends the run if its order is gone, and reports it as failed if its VMM is. It never starts it again |

mod active;
mod adopt;
mod end;
mod start;

use std::sync::Arc;

use end::{Ending, Remains};
use forkyard_agent_protocol::link::VOLUME_PORT;
use forkyard_catalog::Requester;
use forkyard_model::SnapshotId;
use forkyard_rpc::worker::Timings;
use forkyard_volume::{Access, serve_guest};
use tokio::sync::watch;
use tracing::Instrument;

use super::egress::RunEgress;
#[cfg(doc)]
use super::guest_state::Event;
use super::guest_state::GuestState;
use super::origin::{OpenedOrder, Origin, RunIdentity};
use super::requests::RequestReceiver;
use super::status::{ReadyRun, Status};
use super::story::Story;
use super::turns::Turns;
use crate::control::gate::Gate;
use crate::control::membership::Membership;
use crate::error::Error;
use crate::guest::GuestClient;
use crate::host::pressure::Pressure;
use crate::machine::{Machine, MachineRecord, Spares};
use crate::snapshot::Snapshot;
use crate::stats;

enum State {
    Starting {
        order: Box<OpenedOrder>,
        snapshot: Arc<Snapshot>,
    },
    Adopting {
        machine: MachineRecord,
        paused_for: Option<SnapshotId>,
    },
    /// The run is ready, and the pager has its record.
    Active {
        machine: Machine,
        guest: GuestState,
    },
    Ending(Ending),
}

impl State {
    fn initial(origin: Origin) -> Self {
        match origin {
            Origin::Ordered { order, snapshot } => Self::Starting { order, snapshot },
            Origin::Adopted { machine, paused_for } => Self::Adopting { machine, paused_for },
            Origin::Refused { reason } => Self::failed(Remains::Nothing, Error::Refusing(reason)),
        }
    }

    fn stopped(remains: Remains) -> Self {
        Self::Ending(Ending { remains, failure: None })
    }

    fn failed(remains: Remains, error: Error) -> Self {
        Self::Ending(Ending { remains, failure: Some(error) })
    }
}

pub struct Owner {
    pub identity: RunIdentity,
    pub requests: RequestReceiver,
    pub status: watch::Sender<Status>,
    pub gate: Gate,
    pub egress: RunEgress,
    pub story: Story,
    pub turns: Arc<Turns>,
    pub pressure: Arc<Pressure>,
    pub spares: Arc<Spares>,
    pub membership: Arc<Membership>,
}

impl Owner {
    pub async fn run(mut self, origin: Origin) {
        metrics::gauge!(stats::RUNS).increment(1);
        let mut state = State::initial(origin);
        loop {
            state = match state {
                State::Starting { order, snapshot } => self.start(*order, snapshot).await,
                State::Adopting { machine, paused_for } => self.adopt(machine, paused_for).await,
                State::Active { machine, guest } => self.serve(machine, guest).await,
                State::Ending(ending) => return self.end(ending).await,
            };
        }
    }

    fn forward_console(&self, machine: &Machine) {
        let story = self.story.clone();
        machine.forward_console(move |bytes| story.console(bytes));
    }

    /// Serves the guest's volumes until the machine is destroyed.
    fn serve_volumes(&self, machine: &Machine) -> Result<(), Error> {
        let access = Access {
            control: self.membership.leader.clone(),
            store: self.membership.store.clone(),
            requester: Requester::Run(self.identity.sandbox.clone(), self.identity.epoch),
        };
        let serve = serve_guest(machine.listen(VOLUME_PORT)?, access);
        let dialer = machine.dialer();
        let until_the_end = async move {
            tokio::select! {
                () = serve => {}
                () = dialer.ended() => {}
            }
        };
        tokio::spawn(until_the_end.in_current_span());
        Ok(())
    }

    /// Tells those who wait for the run that it is ready, and starts to carry its guest's traffic.
    fn publish_ready(&self, machine: &mut Machine, timings: Timings, state: GuestState) {
        let guest = GuestClient::behind(machine.dialer(), self.gate.clone()).into();
        let run = ReadyRun { timings, guest, machine: machine.record() };
        self.status.send_replace(Status::of_ready(run, state.is_blocked()));
        self.egress.open(machine);
    }
}
