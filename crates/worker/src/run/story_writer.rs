//! Writes the stories of a worker's runs to the store, in the background.
//!
//! Each chapter is stored again while it grows. No run waits for the store, so a store that stays
//! down costs lines and nothing else. A worker that ends loses the lines of its last few seconds.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use forkyard_model::story::Line;
use forkyard_model::{Epoch, SandboxId, WorkerName};
use forkyard_rpc::chain;
use forkyard_store::Store;
use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::story::Story;

const STORE_EVERY: Duration = Duration::from_secs(10);
/// How long after a run's end its last lines may still arrive: the commands that were cut short,
/// and the console's last output.
const FINAL_LINES_WAIT: Duration = Duration::from_secs(1);
const FINAL_STORE_TIMEOUT: Duration = Duration::from_secs(300);
const WRITES_AT_ONCE: usize = 8;

/// The stories of a worker's runs. Each stays here until all of it is stored.
#[derive(Clone)]
pub struct Stories(Arc<Writer>);

struct Writer {
    worker: WorkerName,
    store: Store,
    writes: Semaphore,
    open: Mutex<BTreeMap<(SandboxId, Epoch), Story>>,
}

impl Stories {
    pub fn new(worker: WorkerName, store: Store) -> Self {
        let writes = Semaphore::new(WRITES_AT_ONCE);
        Self(Arc::new(Writer { worker, store, writes, open: Mutex::default() }))
    }

    pub fn begin(&self, sandbox: SandboxId, epoch: Epoch, ended: CancellationToken) -> Story {
        let story = Story::new(sandbox.clone(), self.0.worker.clone(), epoch);
        let writer = self.0.clone();
        let name = (sandbox, epoch);
        let kept = story.clone();
        writer.open.lock().insert(name.clone(), story.clone());
        tokio::spawn(async move {
            let storing = async {
                loop {
                    sleep(STORE_EVERY).await;
                    writer.store(&kept).await;
                }
            };
            ended.run_until_cancelled(storing).await;
            sleep(FINAL_LINES_WAIT).await;
            kept.console(b"\n");
            let retrying = async {
                while !writer.store(&kept).await {
                    sleep(STORE_EVERY).await;
                }
            };
            if timeout(FINAL_STORE_TIMEOUT, retrying).await.is_err() {
                tracing::warn!(sandbox = %name.0, "the end of its story could not be stored");
            }
            writer.open.lock().remove(&name);
        });
        story
    }

    pub fn unstored(&self, sandbox: &SandboxId) -> Vec<Line> {
        let runs = (sandbox.clone(), Epoch(0))..=(sandbox.clone(), Epoch(u64::MAX));
        let open = self.0.open.lock();
        open.range(runs).flat_map(|(_, it)| it.unstored()).flat_map(|(_, lines)| lines).collect()
    }
}

impl Writer {
    /// Stores what is new in `story`. Returns whether all of it is stored now.
    async fn store(&self, story: &Story) -> bool {
        let _permit = self.writes.acquire().await;
        for (segment, lines) in story.unstored() {
            if let Err(error) = self.store.put_story_segment(segment, &lines).await {
                tracing::debug!(error = chain(&error), "cannot store a story yet");
                return false;
            }
            story.stored(segment, lines.len());
        }
        true
    }
}
