//! Makes and deletes teams, and issues and revokes their API keys.

use forkyard_model::limits::{MAX_KEYS, MAX_TEAMS};
use forkyard_model::{KeyId, Quotas, TeamName, UnixMillis};

use super::Entry;
use crate::{ApiKey, Key, Rejection, Row, Team};

impl Entry<'_> {
    pub(super) fn put_team(&mut self, name: TeamName, quotas: Quotas) -> Result<(), Rejection> {
        let first_event = match self.catalog.team(&name) {
            Ok(team) if team.quotas == quotas => return Ok(()),
            Ok(team) => team.first_event,
            Err(_) if self.catalog.teams().count() >= MAX_TEAMS => {
                let cause = format!("the region has {MAX_TEAMS} teams, its limit; delete some");
                return Err(Rejection::Invalid(cause));
            }
            Err(_) => self.catalog.next_event(),
        };
        self.put(Row::Team(Team { name, quotas, first_event }));
        self.bump_access_revision();
        Ok(())
    }

    /// Deletes a team, and leaves nothing for a later team of the same name to find.
    pub(super) fn delete_team(&mut self, name: &TeamName) -> Result<(), Rejection> {
        let catalog = &*self.catalog;
        if *name == TeamName::default() {
            return Err(Rejection::Invalid(format!("team {name} cannot be deleted")));
        } else if !catalog.teams.contains_key(name) {
            return Ok(());
        }
        let used = catalog.usage(name);
        let templates = catalog.team_templates(name).count();
        let volumes = catalog.volumes(name).count();
        if used.sandboxes + used.snapshots > 0 || templates + volumes > 0 {
            return Err(Rejection::Conflict(format!(
                "team {name} has {} sandboxes, {} snapshots, {templates} templates and {volumes} \
                 volumes; remove them first, with one of its keys",
                used.sandboxes, used.snapshots
            )));
        }
        let keys = catalog.keys().filter(|key| key.team == *name).map(|key| Key::ApiKey(key.id));
        let secrets = catalog.secrets(name).map(|it| Key::Secret(name.clone(), it.reference));
        let ended = catalog.ended.values().filter(|ended| ended.team == *name);
        let rows: Vec<_> =
            keys.chain(secrets).chain(ended.map(|it| Key::Ended(it.id.clone()))).collect();
        let claims: Vec<_> =
            catalog.index.claims_of.get(name).copied().map(Key::BlobClaim).collect();
        rows.into_iter().chain(claims).for_each(|row| self.delete(row));
        self.prune(name);
        self.disown_holds(name);
        if self.catalog.reserved_time.contains_key(name) {
            self.delete(Key::ReservedTime(name.clone()));
        }
        self.delete(Key::Team(name.clone()));
        self.bump_access_revision();
        Ok(())
    }

    pub(super) fn issue_key(&mut self, key: ApiKey) -> Result<(), Rejection> {
        if self.catalog.keys.contains_key(&key.id) {
            return Ok(());
        }
        self.catalog.team(&key.team)?;
        // Keys that no longer work are listed until their room is needed.
        if self.catalog.keys.len() >= MAX_KEYS {
            let ends =
                self.catalog.keys().map(|it| (it.revoked_at.unwrap_or(it.expires_at), it.id));
            let Some((_, dead)) = ends.min().filter(|(end, _)| *end <= key.created_at) else {
                let cause = format!("the region has {MAX_KEYS} keys, its limit; revoke some");
                return Err(Rejection::Invalid(cause));
            };
            self.delete(Key::ApiKey(dead));
        }
        self.put(Row::ApiKey(key));
        self.bump_access_revision();
        Ok(())
    }

    pub(super) fn revoke_key(&mut self, id: KeyId, now: UnixMillis) -> Result<(), Rejection> {
        let key = self.catalog.keys.get(&id).ok_or(Rejection::UnknownKey(id))?;
        if key.revoked_at.is_none() {
            self.put(Row::ApiKey(ApiKey { revoked_at: Some(now), ..key.clone() }));
            self.bump_access_revision();
        }
        Ok(())
    }

    /// Marks the teams and keys as changed, so that gateways fetch them again.
    pub(super) fn bump_access_revision(&mut self) {
        self.put(Row::Access(self.revision));
    }
}
