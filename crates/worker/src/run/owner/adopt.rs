//! The state `Adopting`: takes over a run that an earlier worker recorded.

use forkyard_model::SnapshotId;
use forkyard_rpc::chain;
use forkyard_rpc::worker::Timings;

use super::end::Remains;
use super::{Owner, State};
use crate::machine::{AdoptedMachine, MachineRecord};
use crate::run::guest_state::GuestState;
use crate::stats;

impl Owner {
    pub(super) async fn adopt(
        &mut self,
        record: MachineRecord,
        paused_for: Option<SnapshotId>,
    ) -> State {
        // The VMM is not looked for during a pause, whose snapshot may become durable without it.
        let ended_in_pause = match paused_for {
            Some(pause) => !self.requests.is_called_off(pause).await,
            None => false,
        };
        // A run that is over is adopted too, so that its machine can be destroyed.
        let adopted = self.spares.factory.adopt(record).await;
        let is_over = ended_in_pause || self.requests.is_finished();
        let AdoptedMachine { mut machine, is_running } = match adopted {
            Ok(adopted) if is_over => {
                return State::stopped(Remains::RecordedMachine(adopted.machine));
            }
            Ok(adopted) => adopted,
            Err(_) if is_over => return State::stopped(Remains::RecordOnly(record.vm)),
            Err(error) => return State::failed(Remains::RecordOnly(record.vm), error),
        };
        self.forward_console(&machine);
        if let Err(error) = self.serve_volumes(&machine) {
            tracing::error!(error = chain(&error), "any volumes that it has are not served");
        }
        let guest = if is_running { GuestState::Serving } else { GuestState::Suspended };
        self.publish_ready(&mut machine, Timings::default(), guest);
        tracing::info!(vmm_pid = record.vmm.pid, is_running, "adopted");
        metrics::counter!(stats::ADOPTED).increment(1);
        if is_running {
            // The last worker may have died in a capture, with the guest's processes frozen.
            self.requests.stop.run_until_cancelled(machine.thaw()).await;
        }
        State::Active { machine, guest }
    }
}
