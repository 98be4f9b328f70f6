//! The one thread that writes the journal.
//!
//! Writes reach the disk in the order that they were submitted, and all that queue up during one
//! sync share the next. After a failure nothing more is written, so the log never has a hole.

use std::io;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use tokio::sync::oneshot;

use super::journal::{Journal, Write};

/// How long a write that nobody waits for may wait for one to share a sync with.
const LINGER: Duration = Duration::from_millis(200);

type Done = Box<dyn FnOnce(io::Result<()>) + Send>;
type Job = (Write, Option<Done>);

pub struct Writer(Option<(Sender<Job>, JoinHandle<()>)>);

impl Writer {
    pub fn start(journal: Arc<Journal>) -> io::Result<Self> {
        let (jobs, queue) = mpsc::channel();
        let thread = thread::Builder::new().name("raft-journal".into());
        Ok(Self(Some((jobs, thread.spawn(move || drain(&journal, &queue))?))))
    }

    /// Calls `done`, on the writer's thread, once the write is synced.
    pub fn submit(
        &self,
        write: Write,
        done: impl FnOnce(io::Result<()>) + Send + 'static,
    ) -> io::Result<()> {
        self.send((write, Some(Box::new(done))))
    }

    pub async fn sync(&self, write: Write) -> io::Result<()> {
        let (done, synced) = oneshot::channel();
        self.submit(write, |result| drop(done.send(result)))?;
        synced.await.map_err(|_| stopped())?
    }

    /// For what a crash may lose.
    pub fn defer(&self, write: Write) -> io::Result<()> {
        self.send((write, None))
    }

    fn send(&self, job: Job) -> io::Result<()> {
        self.0.as_ref().and_then(|(jobs, _)| jobs.send(job).ok()).ok_or_else(stopped)
    }
}

impl Drop for Writer {
    /// Waits, so that the folder is free once the node is gone.
    fn drop(&mut self) {
        if let Some((jobs, thread)) = self.0.take() {
            drop(jobs);
            _ = thread.join();
        }
    }
}

fn stopped() -> io::Error {
    io::Error::other("the thread that writes raft.redb has stopped")
}

fn drain(journal: &Journal, queue: &Receiver<Job>) {
    let mut failure = None;
    while let Ok(first) = queue.recv() {
        let mut batch = vec![first];
        while batch.last().is_some_and(|(_, done)| done.is_none()) {
            match queue.recv_timeout(LINGER) {
                Ok(job) => batch.push(job),
                Err(RecvTimeoutError::Timeout | RecvTimeoutError::Disconnected) => break,
            }
        }
        let (writes, waiting): (Vec<_>, Vec<_>) = batch.into_iter().chain(queue.try_iter()).unzip();
        if failure.is_none() {
            failure = journal.write(writes).err().map(|error| error.to_string());
        }
        for done in waiting.into_iter().flatten() {
            done(failure.clone().map_or(Ok(()), |cause| Err(io::Error::other(cause))));
        }
    }
}
