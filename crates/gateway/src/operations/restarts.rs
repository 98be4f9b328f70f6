//! Gives a sandbox that exists its next run.

use std::sync::Arc;
use std::time::Duration;

use forkyard_catalog::{Rejection, Sandbox, State};
use forkyard_gateway_core::Visibility;
use forkyard_model::{Contents, Placement, SandboxId, Size, SnapshotName};
use forkyard_rpc::control::{Located, Resume, Rollback, SetTimeout};

use super::{OperationError, Operations, Outcome, Started};
use crate::stats;

const EXTEND_AT_LEAST_EVERY: Duration = Duration::from_secs(5);

impl Operations {
    /// Answers when the sandbox runs and has at least `lifetime` left, and says whether this
    /// request resumed it. Of any number of requests at once, exactly one does.
    ///
    /// `placement` is relative to the worker that paused the sandbox.
    pub async fn resume(
        self: &Arc<Self>,
        id: SandboxId,
        lifetime: Duration,
        contents: Contents,
        size: Size,
        placement: Placement,
    ) -> Outcome<(Located, bool)> {
        self.check_lifetime(lifetime)?;
        let asked = std::time::Instant::now();
        self.detached(|this| async move {
            loop {
                let guard = this.locks.lock(&id).await;
                let request = rand::random();
                let resume = Resume {
                    id: id.clone(),
                    token: this.token_digest_of(&id),
                    request,
                    lifetime,
                    contents,
                    size,
                    placement,
                    max_run: this.max_lifetime,
                };
                let order = || this.when_settled(|| this.control.resume(resume.clone()));
                let located = this.when_room(resume.room_request(), asked, order).await?.answer;
                if located.sandbox.last_request == request {
                    let started = this.own_start_from_pause(located, placement, lifetime).await?;
                    stats::started(
                        stats::Kind::Resume,
                        &started.located,
                        started.timings,
                        asked.elapsed(),
                    );
                    return Ok((started.located, true));
                }
                drop(guard);
                let Started { located, .. } = this.join_start(located).await?;
                if located.sandbox.state == State::Running {
                    return Ok((located, false));
                }
            }
        })
        .await
    }

    /// Takes a sandbox back to a kept snapshot or one of its checkpoints, and answers when it is
    /// ready. A sandbox that was paused gets the default lifetime.
    pub async fn rollback(self: &Arc<Self>, id: SandboxId, to: SnapshotName) -> Outcome<Started> {
        self.detached(|this| async move {
            let _guard = this.locks.lock(&id).await;
            let was_running = this.get(id.clone()).await?.sandbox.state == State::Running;
            let located = this.roll_back(id, Some(to)).await?;
            match was_running {
                true => this.own_start(located, Placement::Auto, Visibility::AnyClient).await,
                false => {
                    this.own_start_from_pause(located, Placement::Auto, this.default_lifetime())
                        .await
                }
            }
        })
        .await
    }

    /// Takes back a sandbox's last command, and answers with that command too.
    pub async fn undo(self: &Arc<Self>, id: SandboxId) -> Outcome<(Started, String)> {
        self.detached(|this| async move {
            let _guard = this.locks.lock(&id).await;
            let mut sandbox = this.get(id.clone()).await?.sandbox;
            let last = sandbox.checkpoints.pop().ok_or_else(|| nothing_to_undo(&sandbox))?;
            // The checkpoint is named, so that the answer is true even if another command starts meanwhile.
            let to = last.snapshot.to_string().parse().ok();
            let undone = async {
                let located = this.roll_back(id.clone(), to).await?;
                this.own_start(located, Placement::Auto, Visibility::AnyClient).await
            };
            match undone.await {
                Err(OperationError::Unreachable { .. } | OperationError::Undecided(_)) => {
                    Err(OperationError::UndoUnconfirmed { id, command: this.command_of(&last) })
                }
                outcome => Ok((outcome?, this.command_of(&last))),
            }
        })
        .await
    }

    async fn roll_back(&self, id: SandboxId, to: Option<SnapshotName>) -> Outcome<Located> {
        let token = self.token_digest_of(&id);
        let lifetime = self.default_lifetime();
        let rollback = Rollback { id, token, request: rand::random(), to, lifetime };
        self.when_settled(|| self.control.rollback(rollback.clone())).await
    }

    /// Follows the start of a sandbox that was paused. Its timeout is extended meanwhile. Otherwise a
    /// slow store or worker would get it killed, and lose the state that was safe while it was paused.
    async fn own_start_from_pause(
        &self,
        located: Located,
        placement: Placement,
        lifetime: Duration,
    ) -> Outcome<Started> {
        // The operator's cap is on time spent running, and the sandbox does not run yet.
        let id = located.sandbox.id.clone();
        let request = SetTimeout { id, lifetime, only_later: true, max_run: None };
        let extend = async {
            loop {
                tokio::time::sleep(EXTEND_AT_LEAST_EVERY.min(lifetime / 3)).await;
                _ = self.control.set_timeout(request.clone()).await;
            }
        };
        tokio::select! {
            started = self.own_start(located, placement, Visibility::AnyClient) => started,
            never = extend => never,
        }
    }
}

fn nothing_to_undo(Sandbox { id, spec, .. }: &Sandbox) -> Rejection {
    match spec.policy.checkpoints {
        0 => Rejection::NoCheckpoint(id.clone()),
        _ => Rejection::Conflict(format!(
            "sandbox {id} has no checkpoint to go back to; it takes one before each command, but a \
             child starts with none, and a pause, a move or a rollback to a snapshot drops them"
        )),
    }
}
