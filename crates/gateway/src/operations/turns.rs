//! One request at a time for each sandbox, among this gateway's. An entry lives while it is in use.

use std::collections::HashMap;
use std::sync::Arc;

use forkyard_model::SandboxId;
use parking_lot::Mutex;
use tokio::sync::{self, OwnedMutexGuard};

#[derive(Default)]
pub struct Turns(Mutex<HashMap<SandboxId, Arc<sync::Mutex<()>>>>);

pub struct Turn<'a> {
    turns: &'a Turns,
    id: SandboxId,
    held: Option<OwnedMutexGuard<()>>,
}

impl Turns {
    pub async fn take(&self, id: &SandboxId) -> Turn<'_> {
        let mut turn = Turn { turns: self, id: id.clone(), held: None };
        let queue = self.0.lock().entry(id.clone()).or_default().clone();
        turn.held = Some(queue.lock_owned().await);
        turn
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        let mut queues = self.turns.0.lock();
        self.held = None;
        if queues.get(&self.id).is_some_and(|queue| Arc::strong_count(queue) == 1) {
            queues.remove(&self.id);
        }
    }
}
