//! A machine is one VMM, with its network slot and its VM in the pager.
//!
//! A machine is made empty, is given one guest, and is then destroyed. No part of it is reused. It
//! has one owner at a time: first the [`Spares`] or the factory's caller, and then the task of its
//! run. Dropping a machine ends nothing, so a worker that stops or crashes leaves its machines for
//! the next worker to adopt.
//!
//! Two different things can keep a guest from running, and each has its own pair of verbs:
//!
//! | Who acts | On what | Verbs |
//! |---|---|---|
//! | The VMM | The guest's vCPUs | *stop* and *resume* |
//! | The guest's agent | The guest's processes, around a capture | *freeze* and *thaw* |

mod adoption;
mod agent;
mod capture;
mod factory;
mod pager_vm;
mod record;
mod spares;

use std::collections::BTreeSet;
use std::time::Duration;

pub use adoption::AdoptedMachine;
use agent::AgentClient;
pub use capture::{CaptureOptions, Captured, FlushFor};
pub use factory::{MachineFactory, MachineSpec};
use forkyard_agent_protocol::handshake::{Feature, Identity};
use forkyard_model::Shape;
use forkyard_net::{Dialer, Outlet, Slot};
use forkyard_rpc::chain;
use forkyard_rpc::pager::{Bind, DeviceState, Record, Source};
use forkyard_sys::IoContext;
use forkyard_vmm::{Scheduling, Vmm};
use pager_vm::PagerVm;
pub use record::{MachineRecord, RunRecord};
pub use spares::Spares;
use tokio::net::{TcpListener, UnixStream};
use tokio::time::timeout;

use crate::error::Error;

/// How long the agent has to answer a handshake. This covers a boot under emulation, and a restore
/// from a slow store on a busy host.
const HANDSHAKE_DEADLINE: Duration = Duration::from_secs(180);

/// A guest that is stuck or hostile delays a capture of its memory by this much, and is then
/// captured as it is. The thaw is allowed the same time again.
const FREEZE_DEADLINE: Duration = Duration::from_secs(10);

/// The owner of a machine must end it with [`Machine::destroy`].
pub struct Machine {
    shape: Shape,
    pager_vm: PagerVm,
    slot: Slot,
    vmm: Vmm,
    agent: AgentClient,
    /// The purposes for which a flush has failed since the last flush that worked.
    failed_flushes: BTreeSet<FlushFor>,
}

impl Machine {
    fn new(
        shape: Shape,
        pager_vm: PagerVm,
        slot: Slot,
        vmm: Vmm,
        agent_serial: Option<UnixStream>,
    ) -> Self {
        let agent = AgentClient::over(agent_serial, slot.dialer());
        Self { shape, pager_vm, slot, vmm, agent, failed_flushes: BTreeSet::new() }
    }

    pub fn dialer(&self) -> Dialer {
        self.slot.dialer()
    }

    pub fn outlet(&mut self) -> impl Future<Output = Outlet> + use<> {
        self.slot.outlet()
    }

    pub fn listen(&self, port: u16) -> Result<TcpListener, Error> {
        Ok(self.slot.listen(port).context("listen for the guest")?)
    }

    /// Passes all that the VMM and its guest print from now on to `listener`.
    pub fn forward_console(&self, listener: impl Fn(&[u8]) + Send + Sync + 'static) {
        self.vmm.set_output_listener(listener);
    }

    /// What a later worker needs in order to adopt this machine.
    pub fn record(&self) -> MachineRecord {
        MachineRecord {
            vm: self.pager_vm.id,
            shape: self.shape,
            vmm: self.vmm.id(),
            kind: self.vmm.kind(),
        }
    }

    pub fn scheduling(&self) -> Scheduling {
        self.vmm.scheduling()
    }

    pub fn has_ended(&self) -> bool {
        self.vmm.has_ended()
    }

    /// Leaves the record of this machine's run with the pager.
    pub async fn save_record(&mut self, record: &RunRecord) -> Result<(), Error> {
        let record = Record { vm: self.pager_vm.id, note: record.encode()? };
        self.pager_vm.pager.record(record).await?;
        Ok(())
    }

    /// Gives an empty machine its guest, and sets it running. `shared` says that other runs here
    /// are likely to start from the same snapshot, which matters to a VMM that maps its own memory.
    pub async fn start(&mut self, source: Source, shared: bool) -> Result<(), Error> {
        let as_file = shared && self.vmm.maps_own_memory();
        let restores = matches!(source, Source::Snapshot(_));
        let bind = Bind { vm: self.pager_vm.id, source, as_file };
        let DeviceState(devices) = self.pager_vm.pager.bind(bind).await?.into_inner();
        let run = async {
            if restores {
                self.vmm.load_devices(&devices, as_file).await?;
            }
            self.vmm.resume().await
        };
        // Loading devices reads guest memory, so it can meet a page that cannot be served.
        tokio::select! {
            started = run => Ok(started?),
            error = self.pager_vm.failure() => Err(error),
        }
    }

    /// Sets the guest's clock, reseeds its kernel, names it, and drops its parent's connections.
    pub async fn handshake(&mut self, identity: Identity) -> Result<(), Error> {
        self.ask_agent(HANDSHAKE_DEADLINE, async |agent| agent.greet(Some(identity)).await).await
    }

    pub fn agent_features(&self) -> &[Feature] {
        self.agent.features()
    }

    async fn ask_agent(
        &mut self,
        deadline: Duration,
        exchange: impl AsyncFnOnce(&mut AgentClient) -> Result<(), String>,
    ) -> Result<(), Error> {
        let what = tokio::select! {
            answer = timeout(deadline, exchange(&mut self.agent)) => match answer {
                Ok(Ok(())) => return Ok(()),
                Ok(Err(what)) => what,
                Err(_) => format!("did not answer in {deadline:?}"),
            },
            error = self.pager_vm.failure() => return Err(error),
            error = self.vmm.ended() => return Err(error.into()),
        };
        Err(self.agent_error(what))
    }

    /// `what` completes "the guest's agent ...".
    pub fn agent_error(&self, what: String) -> Error {
        Error::Agent { what, console: self.vmm.last_output() }
    }

    /// Has the pager remember which pages the guest has needed so far, to prefetch them next time.
    pub async fn record_working_set(&mut self) -> Result<(), Error> {
        self.pager_vm.pager.learn(self.pager_vm.id).await?;
        Ok(())
    }

    /// Stops the guest's vCPUs.
    pub async fn stop(&mut self) -> Result<(), StopError> {
        tokio::select! {
            biased;
            stopped = self.vmm.pause() => stopped.map_err(|error| StopError::Resumable(error.into())),
            // A guest that waits for a page which will never come cannot be stopped.
            error = self.pager_vm.failure() => Err(StopError::Fatal(error)),
        }
    }

    /// Resumes the guest's vCPUs. A guest that cannot run again must not pass for running, so a
    /// failure kills its VMM.
    async fn resume(&mut self) -> Result<(), Error> {
        Ok(self.vmm.resume().await.inspect_err(|_| self.vmm.kill())?)
    }

    /// Lets a guest that was stopped go on, with its clock put right.
    pub async fn resume_and_thaw(&mut self) -> Result<(), Error> {
        self.resume().await?;
        self.thaw_within(HANDSHAKE_DEADLINE).await;
        Ok(())
    }

    /// Gives a running guest's clock the time that a capture took from it, and lets its processes
    /// run.
    pub async fn thaw(&mut self) {
        self.thaw_within(FREEZE_DEADLINE).await;
    }

    async fn thaw_within(&mut self, deadline: Duration) {
        // A guest that is too busy to answer keeps a slow clock, which is no reason to end it.
        if let Err(error) = self.ask_agent(deadline, async |agent| agent.greet(None).await).await {
            tracing::warn!(error = chain(&error), "cannot correct the guest's clock");
        }
    }

    /// Waits until the guest cannot go on, and says why. Safe to cancel.
    pub async fn failure(&mut self) -> Error {
        tokio::select! {
            error = self.pager_vm.failure() => error,
            error = self.vmm.ended() => error.into(),
        }
    }

    /// Ends the machine. The VMM is killed only once the pager has finished copying captures from
    /// it, so that the guest's children outlive it.
    pub async fn destroy(self) {
        self.pager_vm.close().await;
        self.vmm.destroy().await;
    }
}

/// A failure to stop a guest, or to capture one that is stopped.
pub enum StopError {
    /// The guest may be able to run again.
    Resumable(Error),
    /// The guest must not be resumed, because its pager or its VMM has failed.
    Fatal(Error),
}

impl From<StopError> for Error {
    fn from(error: StopError) -> Self {
        let (StopError::Resumable(error) | StopError::Fatal(error)) = error;
        error
    }
}
