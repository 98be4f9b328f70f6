//! Sets deadlines and the policy that decides them, and acts on the deadlines that have passed:
//! timeouts, retention, autosaves, and the expiry of snapshots, builds, cached items, variants and
//! claims.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use forkyard_model::limits::FOREVER;
use forkyard_model::{Contents, OnTimeout, Policy, SandboxId, Setting, SnapshotId, UnixMillis};

use super::Entry;
use super::checkpoints::trim_checkpoints;
use crate::{EndReason, Key, Rejection, Sandbox, Saves, State};

/// How long a sandbox waits in transit for a worker.
pub const TRANSIT_LIMIT: Duration = Duration::from_secs(120);

/// The least time for which a sandbox goes on running after a pause of it has failed.
pub(super) const RETRY_PAUSE_AFTER: Duration = Duration::from_secs(30);

/// Bounds the work of one entry. The leader proposes another while deadlines remain.
const MAX_EXPIRED_AT_ONCE: usize = 1000;

impl Entry<'_> {
    pub(super) fn set_deadline(
        &mut self,
        id: &SandboxId,
        deadline: UnixMillis,
        only_later: bool,
    ) -> Result<(), Rejection> {
        let sandbox = self.catalog.running(id)?;
        if deadline > sandbox.deadline || !only_later {
            self.store(Sandbox { deadline, ..sandbox.clone() });
        }
        Ok(())
    }

    pub(super) fn set_policy(
        &mut self,
        id: &SandboxId,
        settings: &[Setting],
    ) -> Result<(), Rejection> {
        let mut sandbox = self.catalog.sandbox(id)?.clone();
        let before = sandbox.spec.policy;
        let policy = self.catalog.with_defaults(before.with(settings));
        Arc::make_mut(&mut sandbox.spec).policy = policy;
        sandbox.spec.check()?;
        trim_checkpoints(&mut sandbox, 0);
        match sandbox.state {
            State::Paused { .. } if sandbox.transit.is_some() => {}
            State::Paused { since } => sandbox.deadline = retained_until(policy, since),
            _ if (policy.autosave, policy.failover) == (before.autosave, before.failover) => {}
            _ if policy.autosave.is_none() => sandbox.saves = Saves::default(),
            _ => {
                // A save that is ordered from here on shows that the worker knows of failover.
                if policy.failover && !before.failover {
                    sandbox.saves.unheard = true;
                    sandbox.saves.under_way = None;
                }
                sandbox.saves.due = Some(UnixMillis::default());
            }
        }
        self.store(sandbox);
        Ok(())
    }

    /// Gives the default policy of the present format level to sandboxes that were made at a lower
    /// one.
    pub(super) fn apply_default_policies(&mut self) {
        let lacks = |it: &&Sandbox| self.catalog.with_defaults(it.spec.policy) != it.spec.policy;
        let ids: Vec<_> = self.catalog.sandboxes().filter(lacks).map(|it| it.id.clone()).collect();
        for id in ids {
            // A sandbox whose spec is past a newer limit keeps the policy that it has.
            _ = self.set_policy(&id, &[]);
        }
    }

    pub(super) fn expire(&mut self, now: UnixMillis, seed: SnapshotId) {
        for id in due(&self.catalog.index.by_deadline, now) {
            let Ok(sandbox) = self.catalog.sandbox(&id).cloned() else { continue };
            let on_timeout = match sandbox.spec.policy.on_timeout {
                OnTimeout::Kill if sandbox.is_unconfirmed() => {
                    OnTimeout::Pause(Contents::Everything)
                }
                chosen => chosen,
            };
            match on_timeout {
                _ if sandbox.transit.is_some() => self.end_transit(sandbox, now),
                _ if sandbox.is_paused() => self.end(&id, EndReason::RetentionPassed),
                OnTimeout::Kill => self.end(&id, EndReason::TimedOut),
                OnTimeout::Pause(contents) => {
                    _ = self.pause(&id, seed.derive(&id), contents, now);
                    // The pause fails if the worker is silent. The sandbox is never killed for
                    // that.
                    if self.catalog.running(&id).is_ok() {
                        self.store(Sandbox { deadline: now + RETRY_PAUSE_AFTER, ..sandbox });
                    }
                }
            }
        }
        for id in due(&self.catalog.index.by_save, now) {
            if self.save(&id, seed.derive(&id), now).is_err()
                && let Ok(mut sandbox) = self.catalog.sandbox(&id).cloned()
            {
                sandbox.saves.due = sandbox.spec.policy.autosave.map(|every| now + every);
                self.store(sandbox);
            }
        }
        for snapshot in due(&self.catalog.index.by_expiry, now) {
            self.stop_keeping(snapshot);
        }
        for key in due(&self.catalog.index.row_deadlines, now) {
            match key {
                Key::Build(id) => self.expire_build(id, now),
                Key::Cached(team, key) => self.evict(team, key),
                Key::Variant(team, id) => self.drop_variant(&team, id),
                claim => self.delete(claim),
            }
        }
    }
}

/// The sandbox as it is once paused at the durable `snapshot`.
pub(super) fn paused(sandbox: Sandbox, snapshot: SnapshotId, since: UnixMillis) -> Sandbox {
    Sandbox {
        state: State::Paused { since },
        snapshot,
        deadline: match sandbox.transit {
            Some(_) => since + TRANSIT_LIMIT,
            None => retained_until(sandbox.spec.policy, since),
        },
        checkpoints: Vec::new(),
        saves: Saves::default(),
        run_origin: None,
        ..sandbox
    }
}

fn retained_until(policy: Policy, paused_at: UnixMillis) -> UnixMillis {
    paused_at + policy.retention.unwrap_or(FOREVER)
}

fn due<T: Clone>(deadlines: &BTreeSet<(UnixMillis, T)>, now: UnixMillis) -> Vec<T> {
    let due = deadlines.iter().take_while(|(deadline, _)| *deadline <= now);
    due.take(MAX_EXPIRED_AT_ONCE).map(|(_, id)| id.clone()).collect()
}
