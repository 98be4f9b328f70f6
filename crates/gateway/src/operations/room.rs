//! Has a request that finds the region full wait for its turn in the leader's queue.

use std::time::{Duration, Instant};

use forkyard_catalog::{Rejection, RoomRequest};
use forkyard_rpc::control::{AwaitTurn, Turn};
use tokio::time::{sleep, timeout};

use super::{Operations, Outcome};

/// The leader ends a wait that is too long. The gateway does so this much later, if no leader has.
const GRACE: Duration = Duration::from_secs(1);
/// How long a request stays out of the queue after a turn at which it found no room.
const REJOIN_AFTER: Duration = Duration::from_millis(50);

/// Control's answer to a request that needs room.
pub(super) struct Ordered<T> {
    pub answer: T,
    /// Whether the request waited, and its client hung up just as its turn came.
    pub is_unwanted: bool,
}

impl Operations {
    /// Calls `order`, and calls it again at each of the request's turns for as long as it finds no
    /// room. The client made the request at `asked`.
    pub(super) async fn when_room<T, F>(
        &self,
        request: RoomRequest,
        asked: Instant,
        order: impl Fn() -> F,
    ) -> Outcome<Ordered<T>>
    where
        F: Future<Output = Outcome<T>>,
    {
        let mut has_waited = false;
        loop {
            let refusal = match order().await {
                Ok(answer) => {
                    let is_unwanted = has_waited && self.hung_up.is_cancelled();
                    return Ok(Ordered { answer, is_unwanted });
                }
                Err(error) if error.rejection().is_some_and(Rejection::is_for_lack_of_room) => {
                    error
                }
                Err(error) => return Err(error),
            };
            if std::mem::replace(&mut has_waited, true) {
                sleep(REJOIN_AFTER).await;
            }
            if self.await_turn(request.clone(), asked.elapsed()).await != Some(Turn::Now) {
                return Err(refusal);
            }
        }
    }

    /// Returns `None` if the request has no time left, its client hangs up, or no leader answers.
    async fn await_turn(&self, request: RoomRequest, waited: Duration) -> Option<Turn> {
        let patience = self.wait_for_room;
        let left = patience.checked_sub(waited).filter(|left| !left.is_zero())?;
        let turn = self.control.await_turn(AwaitTurn { request, waited, patience });
        let turn = self.hung_up.run_until_cancelled(timeout(left + GRACE, turn)).await?;
        turn.ok()?.ok()
    }
}
