//! Applies one command. Each handler checks everything before it writes anything.

mod sandboxes;
mod snapshots;
mod workers;

use std::collections::BTreeSet;

use forkyard_model::{Revision, WorkerName};

use crate::{Catalog, Change, Command, Key, Rejection, Row, Worker};

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Applied {
    pub result: Result<(), Rejection>,
    /// In order. Empty when the command was rejected.
    pub changes: Vec<Change>,
}

impl Catalog {
    /// Applies the command that the log holds at `revision`.
    pub fn apply(&mut self, revision: Revision, command: Command) -> Applied {
        let mut entry =
            Entry { catalog: self, revision, changes: Vec::new(), reassigned: BTreeSet::new() };
        let result = entry.run(command);
        for name in std::mem::take(&mut entry.reassigned) {
            if let Some(worker) = entry.catalog.worker(&name).cloned() {
                entry.put(Row::Worker(Worker { revision, ..worker }));
            }
        }
        Applied { result, changes: entry.changes }
    }
}

/// The catalog while one log entry is being applied.
struct Entry<'a> {
    catalog: &'a mut Catalog,
    revision: Revision,
    changes: Vec<Change>,
    /// The workers whose assignments this entry changes.
    reassigned: BTreeSet<WorkerName>,
}

impl Entry<'_> {
    fn run(&mut self, command: Command) -> Result<(), Rejection> {
        match command {
            Command::Found { cluster } => {
                if self.catalog.cluster().is_none() {
                    self.put(Row::Cluster(cluster));
                }
                Ok(())
            }
            Command::Register(offer) => {
                self.register(offer);
                Ok(())
            }
            Command::Verdict { worker, incarnation, silent } => {
                self.verdict(&worker, incarnation, silent)
            }
            Command::AddTemplate { name, worker, incarnation, snapshot, shape, layers } => {
                self.add_template(name, &worker, incarnation, snapshot, shape, layers)
            }
            Command::Create { child, template, snapshot, spec, now, deadline } => {
                self.create(child, template, snapshot, spec, now, deadline)
            }
            Command::Fork { parent, snapshot, children, now, deadline } => {
                self.fork(&parent, snapshot, children, now, deadline)
            }
            Command::Replace { id, epoch, worker } => self.replace(&id, epoch, worker),
            Command::Publish { snapshot, incarnation, layers } => {
                self.publish(snapshot, incarnation, layers)
            }
            Command::Abandon { snapshot, incarnation, reason } => {
                self.order_for(snapshot, incarnation)?;
                self.abandon(snapshot, &reason);
                Ok(())
            }
            Command::SetDeadline { id, deadline, only_later } => {
                self.set_deadline(&id, deadline, only_later)
            }
            Command::End { id, epoch, reason } => self.end_on_request(&id, epoch, reason),
            Command::Expire { now } => {
                self.expire(now);
                Ok(())
            }
        }
    }

    fn put(&mut self, row: Row) {
        self.catalog.put(row.clone());
        self.changes.push(Change::Put(row));
    }

    fn delete(&mut self, key: Key) {
        self.catalog.delete(&key);
        self.changes.push(Change::Delete(key));
    }

    fn reassign(&mut self, worker: &WorkerName) {
        self.reassigned.insert(worker.clone());
    }
}
