//! Writes the audit log, and keeps it within its bounds.

use forkyard_model::Actor;
use forkyard_model::limits::{MAX_EVENTS, MAX_TEAM_EVENTS};

use super::Entry;
use crate::{Attribution, Command, Event, Key, Rejection, Row};

/// A request can list any number of tags to remove, and events count towards no team's share.
const MAX_DETAIL_CHARS: usize = 600;

impl Entry<'_> {
    /// Applies a command, and records who asked for it if it changed anything.
    pub(super) fn run_audited(
        &mut self,
        Attribution { actor: Actor { key, team }, at }: Attribution,
        command: Command,
    ) -> Result<(), Rejection> {
        let audit_action = self.catalog.audit_action(&command, team);
        self.run(command)?;
        // A repeat changes nothing, and so is not written twice.
        if let Some(mut audit_action) = audit_action.filter(|_| !self.changes.is_empty()) {
            if self.catalog.level() >= 2 {
                audit_action.detail = audit_action.detail.chars().take(MAX_DETAIL_CHARS).collect();
            }
            self.record(Event { number: self.catalog.next_event(), at, key, audit_action });
        }
        Ok(())
    }

    /// Appends an event, and drops an old one if the log is full. A busy team pushes out its own
    /// events first, so it cannot erase a quiet one's.
    pub(super) fn record(&mut self, event: Event) {
        let team = event.audit_action.team.clone();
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
