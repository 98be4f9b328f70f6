//! The state `Ending`: destroys the machine, reports a failure, and at last drops the run's record.

use std::time::Duration;

use forkyard_catalog::EndReason;
use forkyard_rpc::chain;
use forkyard_rpc::control::End;
use forkyard_rpc::pager::VmId;
use tokio::time::timeout;

use super::Owner;
use crate::control::membership::until_available;
use crate::error::Error;
use crate::machine::Machine;
use crate::run::status::Status;
use crate::{pager, stats};

/// How long a failure is kept from those who wait for the run, so that the catalog has it first.
const REPORT_FAILURE_WAIT: Duration = Duration::from_secs(2);

pub struct Ending {
    pub remains: Remains,
    /// `None` if the run was stopped by order.
    pub failure: Option<Error>,
}

/// What a run has on this host when it ends.
pub enum Remains {
    Nothing,
    /// The guest has served nothing, and the pager has no record of the run.
    UnrecordedMachine(Machine),
    /// The guest may have served, and the pager may have a record of the run.
    RecordedMachine(Machine),
    /// The pager has a record of the run, whose machine could not be adopted.
    RecordOnly(VmId),
}

impl Owner {
    pub(super) async fn end(mut self, Ending { remains, failure }: Ending) {
        let (machine, recorded_as) = match remains {
            Remains::Nothing => (None, None),
            Remains::UnrecordedMachine(machine) => (Some(machine), None),
            Remains::RecordedMachine(machine) => {
                let vm = machine.record().vm;
                (Some(machine), Some(vm))
            }
            Remains::RecordOnly(vm) => (None, Some(vm)),
        };
        let destroyed = machine.map(|machine| tokio::spawn(machine.destroy()));
        metrics::gauge!(stats::RUNS).decrement(1);
        self.requests.refuse_captures().await;
        match (failure, recorded_as) {
            (None, _) => {
                tracing::info!("stopped");
                self.status.send_replace(Status::Stopped);
            }
            (Some(error), None) => self.report_failure(chain(&error), EndReason::NotStarted).await,
            (Some(error), Some(_)) => self.report_failure(chain(&error), EndReason::Failed).await,
        }
        if let Some(destroyed) = destroyed {
            _ = destroyed.await;
        }
        if let Some(vm) = recorded_as {
            // A worker that found the order and no record would start the run a second time.
            self.requests.stop.cancelled().await;
            _ = self.spares.factory.pager.clone().forget(vm).await;
        }
    }

    /// Tells control of the failure, and then those who wait for the run.
    async fn report_failure(&self, reason: String, kind: fn(String) -> EndReason) {
        pager::until_alive(&self.spares.factory.pager).await;
        tracing::error!(reason, "failed");
        metrics::counter!(stats::FAILURES).increment(1);
        let end = End {
            id: self.identity.sandbox.clone(),
            epoch: Some(self.identity.epoch),
            reason: kind(reason.clone()),
        };
        let membership = self.membership.clone();
        // A rejection means that the sandbox has ended or moved already.
        let report = async move { until_available(|| membership.leader.end(end.clone())).await };
        _ = timeout(REPORT_FAILURE_WAIT, tokio::spawn(report)).await;
        self.status.send_replace(Status::Failed(reason));
    }
}
