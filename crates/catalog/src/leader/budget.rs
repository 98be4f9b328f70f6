//! Decides how many bytes of the catalog each team may have.
//!
//! Every control node has the whole catalog in memory, so a region has a budget for it. A team may
//! have as much of the budget as is left free. So one team gets half at most, and however large the
//! others are, they leave room for a small one.
//!
//! The leader checks the budget before it proposes a command, so the budget can be a setting and
//! the log replays the same under any. The check refuses only a command that makes a new thing. A
//! command that frees, saves or changes an existing thing goes ahead, and can grow it only by a
//! bounded amount.

use std::collections::BTreeMap;

use forkyard_model::{SnapshotName, TeamName};

use crate::state::team_totals::encoded_bytes;
use crate::{Catalog, Command, Content, Rejection, Row, Source, TemplateChange, VolumeChange};

/// The approximate size of a new row, without what its request gives it.
const ROW_BYTES: u64 = 512;

/// A network policy up to this size is never refused, so a team can always cut a sandbox off.
const SMALL_POLICY_BYTES: u64 = 1024;

/// An estimate of what a command would add to a team's rows.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Growth {
    pub team: TeamName,
    pub bytes: u64,
}

/// The most that a team may have, while the other teams have `others_bytes`.
pub fn share_of(budget_bytes: u64, others_bytes: u64) -> u64 {
    budget_bytes.saturating_sub(others_bytes) / 2
}

impl Row {
    pub fn bytes(&self) -> u64 {
        encoded_bytes(self)
    }
}

impl Catalog {
    /// The bytes of all teams' sandboxes, snapshots, templates, builds, volumes, files and secrets.
    /// The other rows have limits on their number.
    pub fn bytes(&self) -> u64 {
        self.index.bytes
    }

    pub fn bytes_of(&self, team: &TeamName) -> u64 {
        self.index.totals.get(team).map_or(0, |totals| totals.row_bytes)
    }

    pub fn largest_team(&self) -> Option<(&TeamName, u64)> {
        let teams = self.index.totals.iter().map(|(team, totals)| (team, totals.row_bytes));
        teams.max_by_key(|(_, bytes)| *bytes)
    }

    /// Checks that a team has room to grow. `under_way` has the growth of the commands that have
    /// been proposed and not yet applied.
    pub fn check_budget(
        &self,
        budget_bytes: u64,
        Growth { team, bytes }: &Growth,
        under_way: &BTreeMap<TeamName, u64>,
    ) -> Result<(), Rejection> {
        let own = self.bytes_of(team) + under_way.get(team).unwrap_or(&0);
        let others = self.bytes() + under_way.values().sum::<u64>() - own;
        let share = share_of(budget_bytes, others);
        if own + bytes <= share {
            return Ok(());
        }
        Err(Rejection::OverQuota(format!(
            "team {team} has a share of {share} bytes of the region's catalog, uses {own}, and \
             needs {bytes} more; delete sandboxes, snapshots or files in volumes, use less metadata \
             and fewer variables, or ask an operator to raise `catalog_mib`"
        )))
    }

    /// What a command would add to its team's rows. It is `None` if the budget never refuses the
    /// command, or if the command repeats one that has been applied.
    pub fn growth(&self, command: &Command) -> Option<Growth> {
        let kept_spec = |team, name: &SnapshotName| {
            self.kept_as(team, name).map_or(0, |(_, kept)| encoded_bytes(&kept.spec))
        };
        let (team, inherited) = match command {
            Command::Create { child, template, .. }
                if !self.is_known_sandbox(&child.new_sandbox.id) =>
            {
                (child.new_sandbox.team.clone(), kept_spec(&child.new_sandbox.team, template))
            }
            Command::Fork { source, children, .. } => {
                let first = &children
                    .first()
                    .filter(|it| !self.is_known_sandbox(&it.new_sandbox.id))?
                    .new_sandbox;
                let spec = match source {
                    Source::Sandbox(id) => encoded_bytes(&self.sandbox(id).ok()?.spec),
                    Source::Named(name) => kept_spec(&first.team, name),
                };
                (first.team.clone(), (spec + ROW_BYTES) * children.len() as u64)
            }
            Command::Keep { id, snapshot, .. } if self.snapshot(*snapshot).is_none() => {
                let (sandbox, current) = self.with_snapshot(id).ok()?;
                (sandbox.team.clone(), encoded_bytes(&(&sandbox.spec, &current.layers)))
            }
            Command::SetNetwork { id, network, .. } => {
                let sandbox = self.sandbox(id).ok()?;
                let allowed = encoded_bytes(&sandbox.spec.network).max(SMALL_POLICY_BYTES);
                (encoded_bytes(network) > allowed).then(|| (sandbox.team.clone(), 0))?
            }
            Command::PutSecret { secret } => {
                let is_new = !self.secrets.contains_key(&(secret.team.clone(), secret.reference));
                is_new.then(|| (secret.team.clone(), 0))?
            }
            Command::Template { team, change: TemplateChange::Request { build, .. }, .. } => {
                (!self.builds.contains_key(build)).then(|| (team.clone(), 0))?
            }
            Command::Volume { requester, volume, change, .. } => {
                let is_new = match change {
                    VolumeChange::Create(_) => !self.volumes.contains_key(volume),
                    VolumeChange::Make { inode, parent, name, content, .. } => {
                        let overwrites = matches!(content, Content::File(_))
                            && self.child(*volume, *parent, name).is_ok();
                        !overwrites && self.node(*volume, *inode).is_err()
                    }
                    _ => false,
                };
                (self.team_of(requester).ok().filter(|_| is_new)?, 0)
            }
            _ => return None,
        };
        Some(Growth { team, bytes: inherited + encoded_bytes(command) + ROW_BYTES })
    }
}
