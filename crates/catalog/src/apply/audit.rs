//! Writes the audit log, and keeps it within its bounds.

use forkyard_model::limits::{MAX_EVENTS, MAX_TEAM_EVENTS};
use forkyard_model::{Actor, UnixMillis};

use super::Entry;
use crate::{Command, Event, Key, Rejection, Row};

impl Entry<'_> {
    pub(super) fn run_for(
        &mut self,
        Actor { key, team }: Actor,
        at: UnixMillis,
        command: Command,
    ) -> Result<(), Rejection> {
        let deed = self.catalog.deed(&command, team);
        self.run(command)?;
        // A repeat changes nothing, and so is not written twice.
        if let Some(deed) = deed.filter(|_| !self.changes.is_empty()) {
            self.record(Event { number: self.catalog.next_event(), at, key, deed });
        }
        Ok(())
    }

    /// A busy team pushes out its own events first, so it cannot erase a quiet one's.
    pub(super) fn record(&mut self, event: Event) {
        let team = event.deed.team.clone();
        self.put(Row::Event(event.into()));
        let logs = &self.catalog.index.events_of;
        let overfull = match logs.set(&team).filter(|own| own.len() > MAX_TEAM_EVENTS) {
            None if self.catalog.events.len() > MAX_EVENTS => logs.largest(),
            own => own,
        };
        if let Some(&oldest) = overfull.and_then(|numbers| numbers.first()) {
            self.delete(Key::Event(oldest));
        }
    }
}
