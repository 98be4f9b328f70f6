//! Reads and kills families: sandboxes together with their descendants.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use forkyard_catalog::{EndReason, Family};
use forkyard_model::{SandboxId, SnapshotId};
use forkyard_rpc::control::{EndFamily, FamilyAndWorkers, GetFamily};
use futures::future::join_all;

use super::{Operations, Outcome, failed_write};

/// A tree is worth showing without the sizes that only a stalled worker knows.
const SIZES_WITHIN: Duration = Duration::from_secs(2);

pub struct Lineage {
    pub family: Family,
    /// The size of each pending snapshot whose worker has answered.
    pub captured_bytes: BTreeMap<SnapshotId, u64>,
}

impl Operations {
    /// Returns the family of `root` or, with no root, every family of the team.
    pub async fn family(&self, root: Option<SandboxId>) -> Outcome<Lineage> {
        let request = GetFamily { team: self.team.clone(), root };
        let FamilyAndWorkers { family, workers } = self.control.family(request).await?;
        let mut pending = BTreeMap::<_, Vec<_>>::new();
        for snapshot in family.snapshots.iter().map(|sized| &sized.snapshot) {
            if snapshot.pending.is_some() {
                pending.entry(&snapshot.origin).or_default().push(snapshot.id);
            }
        }
        let mut questions = Vec::new();
        for (worker, snapshots) in pending {
            if let Some(addresses) = workers.get(worker) {
                let question = self.workers.captured_bytes(worker, addresses, snapshots);
                questions.push(tokio::time::timeout(SIZES_WITHIN, question));
            }
        }
        let answers = join_all(questions).await.into_iter().flatten().flatten();
        Ok(Lineage { captured_bytes: answers.flatten().collect(), family })
    }

    /// Ends `root`, which may have ended already, and its descendants. Answers with those it ended.
    pub async fn kill_family(self: &Arc<Self>, root: SandboxId) -> Outcome<Vec<SandboxId>> {
        self.detached(|this| async move {
            let request = rand::random();
            let end = EndFamily { root: root.clone(), request };
            let killed = this.control.end_family(end).await.map_err(failed_write)?;
            for id in &killed {
                this.locations.ended(id, EndReason::Killed { request });
            }
            tracing::info!(sandbox = %root, count = killed.len(), "killed with its descendants");
            Ok(killed)
        })
        .await
    }
}
