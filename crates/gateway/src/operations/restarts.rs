//! Gives a sandbox that exists its next run.

use std::sync::Arc;
use std::time::Duration;

use forkyard_catalog::State;
use forkyard_model::{Contents, Placement, SandboxId, SnapshotName};
use forkyard_rpc::control::{Located, Resume, Rollback};

use super::start::Audience;
use super::{Operations, Outcome, Started};
use crate::measure;

impl Operations {
    /// Answers when the sandbox runs and has at least `lifetime` left, with whether this request
    /// is what resumed it. Of any number of requests at once, one is.
    pub async fn resume(
        self: &Arc<Self>,
        id: SandboxId,
        lifetime: Duration,
        contents: Contents,
    ) -> Outcome<(Located, bool)> {
        self.check_lifetime(lifetime)?;
        let (asked, placement) = (std::time::Instant::now(), Placement::Auto);
        self.detached(|this| async move {
            loop {
                let turn = this.turns.take(&id).await;
                let request = rand::random();
                let resume = Resume { id: id.clone(), request, lifetime, contents, placement };
                let located = this.when_settled(|| this.control.resume(resume.clone())).await?;
                if located.sandbox.last_request == request {
                    let started = this.see_started(located, placement, Audience::AnyClient).await?;
                    measure::resumed(asked.elapsed());
                    return Ok((started.located, true));
                }
                drop(turn);
                let Started { located, .. } = this.join(located).await?;
                if located.sandbox.state == State::Running {
                    return Ok((located, false));
                }
            }
        })
        .await
    }

    /// Takes a sandbox back to a kept snapshot or one of its checkpoints: with `None`, to the last
    /// checkpoint. Answers when it is ready. `lifetime` is for a sandbox that is paused.
    pub async fn rollback(
        self: &Arc<Self>,
        id: SandboxId,
        to: Option<SnapshotName>,
        lifetime: Duration,
    ) -> Outcome<Started> {
        self.check_lifetime(lifetime)?;
        self.detached(|this| async move {
            let _turn = this.turns.take(&id).await;
            let rollback = Rollback { id, request: rand::random(), to, lifetime };
            let located = this.when_settled(|| this.control.rollback(rollback.clone())).await?;
            this.see_started(located, Placement::Auto, Audience::AnyClient).await
        })
        .await
    }
}
