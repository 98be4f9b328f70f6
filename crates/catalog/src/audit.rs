//! The audit log, of who changed what. An event is written by the same entry that makes its change,
//! so neither is ever without the other.

use std::collections::BTreeSet;

use forkyard_model::{Tag, TeamName};

use crate::{
    AuditAction, Catalog, Child, Command, EndReason, Event, RecoveryStep, Source, TemplateChange,
    VolumeChange,
};

impl Catalog {
    /// Lists events newest first, from before the event numbered `before`. With no team, the list
    /// covers all events that are kept.
    pub fn events(&self, team: Option<&TeamName>, before: u64, limit: usize) -> Vec<&Event> {
        let Some(name) = team else {
            return self.events.range(..before).rev().take(limit).map(|(_, it)| &**it).collect();
        };
        let first = self.team(name).map_or(0, |team| team.first_event).min(before);
        let own = self.index.events_of.set(&team.cloned()).into_iter();
        let own = own.flat_map(|numbers| numbers.range(first..before).rev());
        own.filter_map(|number| self.events.get(number).map(|it| &**it)).take(limit).collect()
    }

    /// The newest event is never dropped, so no number comes twice.
    pub(crate) fn next_event(&self) -> u64 {
        self.events.last_key_value().map_or(0, |(number, _)| *number) + 1
    }

    /// Describes what a command from a member of `team`, or from an operator, is about to do.
    /// Returns `None` for the commands that a gateway issues by itself while it serves a request.
    pub(crate) fn audit_action(
        &self,
        command: &Command,
        team: Option<TeamName>,
    ) -> Option<AuditAction> {
        use Command::*;
        let audit_action = |action: &str, subject: &dyn ToString, detail: String| AuditAction {
            team: team.clone(),
            action: action.to_owned(),
            subject: subject.to_string(),
            detail,
        };
        let plain = |action, subject: &dyn ToString| audit_action(action, subject, String::new());
        let of = |team: &TeamName, audit_action| AuditAction {
            team: Some(team.clone()),
            ..audit_action
        };
        Some(match command {
            Create { child, template, .. } => {
                audit_action("sandbox.create", &child.new_sandbox.id, format!("from {template}"))
            }
            Fork { source, children, .. } => {
                let detail = Child::list(children);
                match source {
                    Source::Sandbox(id) => audit_action("sandbox.fork", id, detail),
                    Source::Named(name) => audit_action("snapshot.fork", name, detail),
                }
            }
            Pause { id, .. } => plain("sandbox.pause", id),
            Resume { id, .. } if self.sandbox(id).ok()?.is_paused() => plain("sandbox.resume", id),
            Rollback { id, to, .. } => audit_action("sandbox.rollback", id, format!("to {to}")),
            SetDeadline { id, only_later: false, .. } => plain("sandbox.set_timeout", id),
            SetPolicy { id, .. } => plain("sandbox.set_policy", id),
            SetNetwork { id, .. } => plain("sandbox.set_network", id),
            End { id, reason: EndReason::Killed { .. }, .. } => plain("sandbox.kill", id),
            EndFamily { root, .. } => plain("sandbox.kill_tree", root),
            Keep { id, snapshot, .. } => {
                audit_action("snapshot.create", snapshot, format!("of {id}"))
            }
            DeleteSnapshot { team, name }
                if name.as_str().parse().is_ok_and(|it| self.own_template(team, &it).is_ok()) =>
            {
                plain("template.delete", name)
            }
            Template { change, .. } => match change {
                TemplateChange::Request { build, name, .. } => {
                    audit_action("template.build", name, format!("as {build}"))
                }
                TemplateChange::Tag { target, tags } => {
                    audit_action("template.tag", target, listed(tags))
                }
                TemplateChange::Untag { name, tags } => {
                    audit_action("template.untag", name, listed(tags))
                }
                TemplateChange::Share { name, public: true } => plain("template.share", name),
                TemplateChange::Share { name, .. } => plain("template.unshare", name),
                TemplateChange::Prune => plain("template.prune", &"cache"),
                _ => return None,
            },
            Volume { change: VolumeChange::Create(name), .. } => plain("volume.create", name),
            Volume { change: VolumeChange::Delete, volume, .. } => {
                plain("volume.delete", &self.volumes.get(volume)?.name)
            }
            DeleteSnapshot { name, .. } => plain("snapshot.delete", name),
            PutSecret { secret } if secret.version == 1 => plain("secret.create", &secret.name),
            PutSecret { secret } => audit_action(
                "secret.update",
                &secret.name,
                format!("to version {}", secret.version),
            ),
            DeleteSecret { team, id } => {
                plain("secret.delete", &self.secrets(team).find(|it| it.id == *id)?.name)
            }
            PutTeam { name, .. } if self.team(name).is_err() => {
                of(name, plain("team.create", name))
            }
            PutTeam { name, .. } => of(name, plain("team.set_quotas", name)),
            DeleteTeam { name } => of(name, plain("team.delete", name)),
            IssueKey { key } => {
                let scopes: Vec<_> = key.scopes.iter().map(|scope| scope.as_str()).collect();
                of(
                    &key.team,
                    audit_action("key.issue", &key.id, format!("for {}", scopes.join(" "))),
                )
            }
            RevokeKey { id, .. } => of(&self.keys.get(id)?.team, plain("key.revoke", id)),
            Drain { worker, draining: true, .. } => plain("worker.drain", worker),
            Drain { worker, .. } => plain("worker.undrain", worker),
            RemoveWorker { worker, .. } => plain("worker.remove", worker),
            SetControl { id, address: Some(at) } => {
                audit_action("control.add", id, format!("at {at}"))
            }
            SetControl { id, .. } => plain("control.remove", id),
            Backup { id, .. } | Recovery { step: RecoveryStep::BeginBackup { id, .. }, .. } => {
                plain("backup.create", id)
            }
            DeleteBackup { id } => plain("backup.delete", id),
            Restore { backup, .. }
            | Recovery { step: RecoveryStep::Restore { backup, .. }, .. } => {
                plain("backup.restore", backup)
            }
            Retire { region } => plain("region.retire", region),
            RaiseLevel { level } => plain("region.upgrade", level),
            _ => return None,
        })
    }
}

fn listed(tags: &BTreeSet<Tag>) -> String {
    tags.iter().map(Tag::as_str).collect::<Vec<_>>().join(" ")
}
