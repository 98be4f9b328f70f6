//! Shares the host's processors between runs that are starting and runs that are serving.
//!
//! A start keeps a processor busy, so a burst of them could starve every other guest. Two rules
//! prevent that, and neither touches a start that is its team's only one:
//!
//! - A team's starts from one snapshot take *turns*, a few at a time. If all the children of a wide
//!   fork shared the processors, the first would also be ready no sooner than the last.
//! - The more turns a team has, the less the VMM of its next start weighs in the kernel's scheduler.
//!
//! Teams never wait for each other's turns. All of this is in the worker's memory, and a crash
//! leaves nothing behind, since a VMM has its full weight again before its run is recorded.

use std::collections::HashMap;
use std::convert::Infallible;
use std::hash::Hash;
use std::num::NonZeroU32;
use std::sync::{Arc, Weak};
use std::time::Duration;

use forkyard_model::{SnapshotId, TeamName};
use forkyard_vmm::CpuWeight;
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{sleep, timeout};

/// No start weighs less than one part in this many, so each makes progress on a busy host.
const LIGHTEST: usize = 16;

/// Most starts have ended by this time, and so are never looked at.
const FIRST_LOOK_AFTER: Duration = Duration::from_millis(300);
const LOOK_EVERY: Duration = Duration::from_millis(50);
/// A VMM that wants no processor at this many looks in a row is waiting for the store or for a hook.
const IDLE_LOOKS: u32 = 4;
/// How long a guest that keeps a processor busy, and never answers, may delay its siblings.
const LONGEST_TURN: Duration = Duration::from_secs(5);

pub struct Turns {
    at_once: usize,
    by_snapshot: Mutex<HashMap<(TeamName, SnapshotId), Weak<Semaphore>>>,
    /// Each turn has a reference to its team's entry, so the references count the team's turns.
    by_team: Mutex<HashMap<TeamName, Weak<()>>>,
}

/// Leave for one run to start. Dropping it lets the next one start.
pub struct Turn {
    pub weight: CpuWeight,
    _permit: OwnedSemaphorePermit,
    _team: Arc<()>,
}

impl Turns {
    pub fn new(at_once: usize) -> Self {
        Self { at_once, by_snapshot: Mutex::default(), by_team: Mutex::default() }
    }

    pub async fn take(&self, team: &TeamName, snapshot: SnapshotId) -> Turn {
        let key = (team.clone(), snapshot);
        let turns = shared(&self.by_snapshot, key, || Semaphore::new(self.at_once));
        let permit = turns.acquire_owned().await.expect("the semaphore is never closed");
        let team = shared(&self.by_team, team.clone(), || ());
        let one_in = NonZeroU32::new(Arc::strong_count(&team).min(LIGHTEST) as u32);
        let weight = one_in.map_or(CpuWeight::FULL, |one_in| CpuWeight { one_in });
        Turn { weight, _permit: permit, _team: team }
    }
}

/// The value that others are using for `key`, or else a new one.
fn shared<K: Eq + Hash, V>(
    values: &Mutex<HashMap<K, Weak<V>>>,
    key: K,
    make: impl FnOnce() -> V,
) -> Arc<V> {
    let mut values = values.lock();
    values.get(&key).and_then(Weak::upgrade).unwrap_or_else(|| {
        let value = Arc::new(make());
        values.retain(|_, value| value.strong_count() > 0);
        values.insert(key, Arc::downgrade(&value));
        value
    })
}

impl Turn {
    /// Gives the turn up once its start is waiting and not working, and never returns. Time alone
    /// cannot tell that: on a busy host every start is slow, and letting more in makes it busier.
    pub async fn keep_while(self, is_runnable: impl Fn() -> bool) -> Infallible {
        let until_idle = async {
            sleep(FIRST_LOOK_AFTER).await;
            let mut idle_looks = 0;
            while idle_looks < IDLE_LOOKS {
                sleep(LOOK_EVERY).await;
                idle_looks = if is_runnable() { 0 } else { idle_looks + 1 };
            }
        };
        _ = timeout(LONGEST_TURN, until_idle).await;
        drop(self);
        std::future::pending().await
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;
    use tokio::time::Instant;

    use super::*;

    fn take(turns: &Turns, team: &str, snapshot: u8) -> Option<Turn> {
        turns.take(&team.parse().unwrap(), SnapshotId([snapshot; 16])).now_or_never()
    }

    #[test]
    fn a_burst_waits_only_for_itself_and_weighs_less_as_it_grows() {
        let turns = Turns::new(3);
        let burst: Vec<_> = (0..60).filter_map(|_| take(&turns, "busy", 0)).collect();
        let resumes: Vec<_> = (1..=15).filter_map(|it| take(&turns, "busy", it)).collect();
        let parts: Vec<_> = burst.iter().chain(&resumes).map(|it| it.weight.one_in.get()).collect();
        assert_eq!(parts, Vec::from_iter((1..=16).chain([16, 16])));
        assert_eq!(take(&turns, "other", 0).unwrap().weight, CpuWeight::FULL);

        drop((burst, resumes));
        assert_eq!(take(&turns, "busy", 0).unwrap().weight, CpuWeight::FULL);
        assert_eq!((turns.by_snapshot.lock().len(), turns.by_team.lock().len()), (1, 1));
    }

    #[tokio::test(start_paused = true)]
    async fn a_start_keeps_its_turn_for_as_long_as_it_wants_a_processor() {
        for (busy_millis, kept_millis) in [(0, 500), (2010, 2200), (u64::MAX, 5000)] {
            let turns = Turns::new(1);
            let began = Instant::now();
            let is_runnable = move || began.elapsed() < Duration::from_millis(busy_millis);
            tokio::spawn(take(&turns, "team", 0).unwrap().keep_while(is_runnable));
            turns.take(&"team".parse().unwrap(), SnapshotId([0; 16])).await;
            assert_eq!(began.elapsed().as_millis(), kept_millis);
        }
    }
}
