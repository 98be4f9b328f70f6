//! The one thread that writes the journal.
//!
//! Writes reach the disk in the order that they were submitted, and all that queue up during one
//! sync share the next. After a failure nothing more is written, so the log never has a hole.

use std::io;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::journal::{Journal, Write};

/// How often the deferred write is made. Each adds some pages to a transaction.
const LINGER: Duration = Duration::from_millis(200);

type Job = (Write, Box<dyn FnOnce(io::Result<()>) + Send>);

pub struct Writer {
    running: Option<(Sender<Job>, JoinHandle<()>)>,
    deferred: Arc<Mutex<Option<Write>>>,
}

impl Writer {
    pub fn start(journal: Arc<Journal>) -> io::Result<Self> {
        let (jobs, queue) = mpsc::channel();
        let deferred = Arc::<Mutex<_>>::default();
        let thread = thread::Builder::new().name("raft-journal".into());
        let late = deferred.clone();
        let thread = thread.spawn(move || drain(&journal, &queue, &late))?;
        Ok(Self { running: Some((jobs, thread)), deferred })
    }

    /// Calls `done`, on the writer's thread, once the write is synced.
    pub fn submit(
        &self,
        write: Write,
        done: impl FnOnce(io::Result<()>) + Send + 'static,
    ) -> io::Result<()> {
        let (jobs, _) = self.running.as_ref().ok_or_else(stopped)?;
        jobs.send((write, Box::new(done))).map_err(|_| stopped())
    }

    pub async fn sync(&self, write: Write) -> io::Result<()> {
        let (done, synced) = oneshot::channel();
        self.submit(write, |result| drop(done.send(result)))?;
        synced.await.map_err(|_| stopped())?
    }

    /// Queues a write that a crash may lose. It replaces the last deferred write, if that is still
    /// waiting.
    pub fn defer(&self, write: Write) {
        *self.deferred.lock() = Some(write);
    }
}

impl Drop for Writer {
    /// Waits for the thread, so that the folder is unlocked once the node is gone.
    fn drop(&mut self) {
        if let Some((jobs, thread)) = self.running.take() {
            drop(jobs);
            _ = thread.join();
        }
    }
}

fn stopped() -> io::Error {
    io::Error::other("the thread that writes raft.redb has stopped")
}

fn drain(journal: &Journal, queue: &Receiver<Job>, deferred: &Mutex<Option<Write>>) {
    let mut failure = None;
    let mut due = Instant::now() + LINGER;
    let mut is_open = true;
    while is_open {
        let first = queue.recv_timeout(due.saturating_duration_since(Instant::now()));
        is_open = !matches!(first, Err(RecvTimeoutError::Disconnected));
        // The deferred write is taken before the queue is emptied, so that it overtakes no earlier
        // write.
        let mut late = None;
        if !is_open || Instant::now() >= due {
            late = deferred.lock().take();
            due = Instant::now() + LINGER;
        }
        let (mut writes, waiting): (Vec<_>, Vec<_>) =
            first.into_iter().chain(queue.try_iter()).unzip();
        writes.extend(late);
        if failure.is_none() && !writes.is_empty() {
            failure = journal.write(writes).err().map(|error| error.to_string());
        }
        for done in waiting {
            done(failure.clone().map_or(Ok(()), |cause| Err(io::Error::other(cause))));
        }
    }
}
