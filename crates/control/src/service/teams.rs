//! The calls about teams, their keys, their secrets and the audit log.

use std::cmp::Reverse;

use forkyard_catalog::{Catalog, Command, Team};
use forkyard_rpc::control::*;

use super::sandboxes::check_page;
use crate::context::RequestContext;
use crate::node::{Node, now};

impl Node {
    pub(super) async fn access(
        &self,
        _: &RequestContext,
        GetAccess { known, may_lag }: GetAccess,
    ) -> Answer<Option<Access>> {
        let look = |catalog: &Catalog| {
            let edition = (catalog.cluster(), catalog.access_revision());
            (known != Some(edition)).then(|| Access {
                edition,
                teams: catalog.teams().collect(),
                keys: catalog.keys().cloned().collect(),
                level: catalog.level(),
            })
        };
        // A node with no cluster id has applied nothing, and would disown every key.
        if may_lag && self.replica.catalog().cluster().is_some() {
            return Ok(look(&self.replica.catalog()));
        }
        self.read(|catalog| Ok(look(catalog))).await
    }

    pub(super) async fn teams(&self, _: &RequestContext, (): ()) -> Answer<TeamStatuses> {
        self.read(|catalog| Ok(catalog.teams().map(|team| status(catalog, team)).collect())).await
    }

    pub(super) async fn team(&self, _: &RequestContext, name: TeamName) -> Answer<TeamStatus> {
        self.read(|catalog| Ok(status(catalog, catalog.team(&name)?))).await
    }

    pub(super) async fn put_team(
        &self,
        context: &RequestContext,
        PutTeam { name, quotas }: PutTeam,
    ) -> Answer<TeamStatus> {
        self.write(context, Command::PutTeam { name: name.clone(), quotas }).await?;
        let catalog = self.replica.catalog();
        Ok(status(&catalog, catalog.team(&name)?))
    }

    pub(super) async fn delete_team(
        &self,
        context: &RequestContext,
        DeleteTeam { name }: DeleteTeam,
    ) -> Answer<()> {
        self.write(context, Command::DeleteTeam { name }).await
    }

    pub(super) async fn issue_key(&self, context: &RequestContext, key: ApiKey) -> Answer<()> {
        self.write(context, Command::IssueKey { key }).await
    }

    pub(super) async fn revoke_key(&self, context: &RequestContext, id: KeyId) -> Answer<()> {
        self.write(context, Command::RevokeKey { id, now: now() }).await
    }

    pub(super) async fn events(
        &self,
        _: &RequestContext,
        ListEvents { team, before, limit }: ListEvents,
    ) -> Answer<Events> {
        check_page(limit)?;
        self.read(|catalog| {
            let found = catalog.events(team.as_ref(), before.unwrap_or(u64::MAX), limit + 1);
            let has_more = found.len() > limit;
            Ok(Events { events: found.into_iter().take(limit).cloned().collect(), has_more })
        })
        .await
    }

    pub(super) async fn secrets(
        &self,
        _: &RequestContext,
        request: ListSecrets,
    ) -> Answer<SecretPage> {
        let ListSecrets { team, called, after, limit } = request;
        check_page(limit)?;
        let place = |secret: &Secret| (secret.created_at, secret.id);
        self.read(|catalog| {
            let mut found: Vec<_> = (catalog.secrets(&team))
                .filter(|it| called.as_ref().is_none_or(|name| it.is_called(name)))
                .filter(|it| after.is_none_or(|last| place(it) < last))
                .collect();
            found.sort_by_key(|secret| Reverse(place(secret)));
            let next = found.get(limit).map(|_| place(found[limit - 1]));
            Ok(SecretPage { secrets: found.into_iter().take(limit).cloned().collect(), next })
        })
        .await
    }

    pub(super) async fn put_secret(&self, context: &RequestContext, secret: Secret) -> Answer<()> {
        self.write(context, Command::PutSecret { secret: secret.into() }).await
    }

    pub(super) async fn delete_secret(
        &self,
        context: &RequestContext,
        DeleteSecret { team, id }: DeleteSecret,
    ) -> Answer<()> {
        self.write(context, Command::DeleteSecret { team, id }).await
    }

    pub(super) async fn sealed_counts(&self, _: &RequestContext, (): ()) -> Answer<SealedCounts> {
        Ok(self.read(|catalog| Ok(catalog.sealed_values())).await?.count_by_key())
    }
}

fn status(catalog: &Catalog, team: Team) -> TeamStatus {
    TeamStatus { usage: catalog.usage(&team.name), team }
}
