//! Writes and deletes secrets, and tells the runs whose header rules name them.

use std::sync::Arc;

use forkyard_model::limits::MAX_SECRETS;
use forkyard_model::{SecretId, SecretRef, TeamName};

use super::Entry;
use crate::{Key, Rejection, Row, Sandbox, Secret};

impl Entry<'_> {
    pub(super) fn put_secret(&mut self, secret: Arc<Secret>) -> Result<(), Rejection> {
        let Secret { team, name, .. } = &*secret;
        self.catalog.team(team)?;
        let conflict = |what| Err(Rejection::Conflict(format!("secret {name} {what}")));
        match (self.catalog.secrets(team).find(|old| old.name == *name), secret.version) {
            (Some(old), _) if *old == *secret => return Ok(()),
            (Some(_), 1) => return conflict("exists already; update it, or choose another name"),
            (Some(old), version)
                if old.id == secret.id && old.version.checked_add(1) == Some(version) => {}
            (None, 1) if self.catalog.secrets(team).count() < MAX_SECRETS => {}
            (None, 1) => {
                let cause =
                    format!("team {team} has {MAX_SECRETS} secrets, its limit; delete some");
                return Err(Rejection::OverQuota(cause));
            }
            _ => return conflict("was changed or deleted by another request; try again"),
        }
        self.put(Row::Secret(secret.clone()));
        self.bump_egress_revisions(team, secret.reference);
        Ok(())
    }

    pub(super) fn delete_secret(&mut self, team: &TeamName, id: SecretId) {
        let found = self.catalog.secrets(team).find(|it| it.id == id).map(|it| it.reference);
        if let Some(secret) = found {
            self.delete(Key::Secret(team.clone(), secret));
            self.bump_egress_revisions(team, secret);
        }
    }

    /// Tells each running sandbox whose rules name `secret` that it has changed. A paused sandbox
    /// gets its secrets with its next order.
    fn bump_egress_revisions(&mut self, team: &TeamName, secret: SecretRef) {
        let names_it =
            |it: &&Sandbox| it.spec.network.headers().any(|h| h.secrets.contains(&secret));
        for sandbox in self.catalog.running_of(team).filter(names_it).cloned().collect::<Vec<_>>() {
            self.store(Sandbox { egress_revision: self.revision, ..sandbox });
        }
    }
}
