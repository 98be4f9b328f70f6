//! Tells control which snapshots and layers this host still uses, so that other objects can be
//! collected, and drops from the cache what control says is dead.
//!
//! The use of a snapshot passes from an order to the worker, and from the worker to the pager. Each
//! begins its use before the previous one ends. A pass reads the three in that same order, so it
//! misses no snapshot that is being handed on.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use forkyard_model::{LayerId, Revision, SnapshotId};
use forkyard_rpc::chain;
use forkyard_rpc::control::ReleaseHolds;
use forkyard_rpc::pager::InUse;
use parking_lot::Mutex;

use crate::control::membership::Membership;
use crate::error::Error;
use crate::pager::Pager;

const EVERY: Duration = Duration::from_secs(3);
/// How often control is asked about a cache that has not changed. Its layers may have been deleted
/// all the same.
const UNCHANGED_EVERY: Duration = Duration::from_secs(8);
/// Each this many ids in a report add a second to the wait before the next.
const IDS_PER_SECOND: usize = 64;

/// The snapshots that the worker's own tasks are using.
#[derive(Clone, Default)]
pub struct Uses(Arc<Mutex<HashMap<SnapshotId, usize>>>);

pub struct Use(Uses, SnapshotId);

impl Uses {
    pub fn begin(&self, id: SnapshotId) -> Use {
        *self.0.lock().entry(id).or_default() += 1;
        Use(self.clone(), id)
    }
}

impl Drop for Use {
    fn drop(&mut self) {
        let mut uses = self.0.0.lock();
        if let Some(more @ 2..) = uses.remove(&self.1) {
            uses.insert(self.1, more - 1);
        }
    }
}

pub struct HoldReleaser {
    pub uses: Uses,
    pub pager: Pager,
    pub membership: Arc<Membership>,
}

impl HoldReleaser {
    /// Runs for ever. `applied` gives the newest revision that the reconciler has carried out.
    pub async fn run(mut self, applied: impl Fn() -> Revision) {
        let mut asked = None;
        let mut ids = 0;
        loop {
            tokio::time::sleep(EVERY + Duration::from_secs((ids / IDS_PER_SECOND) as u64)).await;
            match self.pass(applied(), &mut asked).await {
                Ok(count) => ids = count,
                Err(error) => tracing::warn!(error = chain(&error), "cannot let go of snapshots"),
            }
        }
    }

    /// Reports once, and returns how many ids there were to report. `asked` has the layers that the
    /// cache kept after the last report, and the time of that report.
    async fn pass(
        &mut self,
        applied: Revision,
        asked: &mut Option<(BTreeSet<LayerId>, Instant)>,
    ) -> Result<usize, Error> {
        let mut in_use: BTreeSet<_> = self.uses.0.lock().keys().copied().collect();
        let InUse { snapshots, mut only_layers, cached } =
            self.pager.in_use(()).await?.into_inner();
        only_layers.retain(|layer| !in_use.contains(&layer.id.snapshot));
        in_use.extend(snapshots);
        let ids = in_use.len() + only_layers.len() + cached.len();

        let recent = asked.as_ref().filter(|(_, at)| at.elapsed() < UNCHANGED_EVERY);
        let is_known = |layer| recent.is_some_and(|(kept, _)| kept.contains(layer));
        if self.membership.holds() == 0 && cached.iter().all(is_known) {
            return Ok(ids);
        }
        let mut kept: BTreeSet<_> = cached.iter().copied().collect();
        let Membership { leader, caller, .. } = &*self.membership;
        let report = ReleaseHolds { caller: caller.clone(), applied, in_use, only_layers, cached };
        let dead = leader.release_holds(report).await?;
        dead.iter().for_each(|layer| _ = kept.remove(layer));
        self.pager.evict(dead).await?;
        *asked = Some((kept, Instant::now()));
        Ok(ids)
    }
}
