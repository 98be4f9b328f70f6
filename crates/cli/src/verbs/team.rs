//! `team`: teams and their quotas.

use std::num::NonZeroU32;

use anyhow::{Context, Result, ensure};
use forkyard_api_types::Quotas;
use forkyard_model::TeamName;
use serde_json::json;

use crate::client::Answer;
use crate::options::Shared;
use crate::terminal::table::{NOTHING, bytes, table};

const HEADINGS: [&str; 7] =
    ["NAME", "SANDBOXES", "VCPUS", "MEMORY", "SNAPSHOTS", "STORED", "REQUESTS/S"];

#[derive(clap::Subcommand)]
pub enum Team {
    /// Show what the key's own team uses of its quotas
    Show(Shared),
    /// List the teams, and what each uses of its quotas
    Ls(Shared),
    /// Make a team. A quota that is not given is no limit
    Create(Change),
    /// Change some of a team's quotas. Nothing that it has already is ended
    Set(Change),
    /// Delete a team that has no sandbox or snapshot, with its keys and secrets
    Rm {
        name: TeamName,
        #[command(flatten)]
        shared: Shared,
    },
}

#[derive(clap::Args)]
pub struct Change {
    name: TeamName,
    /// The most sandboxes, running or paused. Each quota is a number, or `none`
    #[arg(long, value_name = "N", value_parser = quota)]
    sandboxes: Option<Quota>,
    /// The most vCPUs in its running sandboxes
    #[arg(long, value_name = "N", value_parser = quota)]
    vcpus: Option<Quota>,
    /// The most memory in its running sandboxes
    #[arg(long, value_name = "MIB", value_parser = quota)]
    memory_mib: Option<Quota>,
    /// The most snapshots that it keeps
    #[arg(long, value_name = "N", value_parser = quota)]
    snapshots: Option<Quota>,
    /// With this much in the store, it gets no new sandbox or snapshot
    #[arg(long, value_name = "MIB", value_parser = quota)]
    stored_mib: Option<Quota>,
    /// The most requests a second with its keys, at each gateway
    #[arg(long, value_name = "N", value_parser = quota)]
    rate: Option<Quota>,
    #[command(flatten)]
    shared: Shared,
}

#[derive(Clone, Copy)]
struct Quota(Option<u64>);

fn quota(text: &str) -> Result<Quota, &'static str> {
    match text.trim() {
        word if word.eq_ignore_ascii_case("none") => Ok(Quota(None)),
        number => {
            number.parse().map(|it| Quota(Some(it))).or(Err("expected a whole number, or none"))
        }
    }
}

impl Team {
    pub async fn run(self) -> Result<()> {
        match self {
            Self::Show(shared) => {
                let team = shared.api()?.own_team().await?;
                shared.report(&team, || table(HEADINGS, [row(&team.fields)]))
            }
            Self::Ls(shared) => {
                let teams = shared.api()?.teams().await?;
                shared.report(&teams, || table(HEADINGS, teams.iter().map(|it| row(&it.fields))))
            }
            Self::Create(change) => {
                let name = &change.name;
                ensure!(
                    change.existing_team().await?.is_none(),
                    "team {name} exists; change it with `forkyard team set`"
                );
                change.apply(None).await
            }
            Self::Set(change) => {
                let absent = || {
                    format!("team {} was not found; `forkyard team create` makes it", change.name)
                };
                change.apply(Some(change.existing_team().await?.with_context(absent)?)).await
            }
            Self::Rm { name, shared } => {
                shared.api()?.delete_team(&name).await?;
                shared.report(&json!({"name": name}), String::new)
            }
        }
    }
}

impl Change {
    async fn existing_team(&self) -> Result<Option<Answer<forkyard_api_types::Team>>> {
        let teams = self.shared.api()?.teams().await?;
        Ok(teams.into_iter().find(|team| team.fields.name == self.name))
    }

    /// Lays the quotas that were given over those of `existing`.
    async fn apply(&self, existing: Option<Answer<forkyard_api_types::Team>>) -> Result<()> {
        let old = existing.as_ref().map(|team| team.fields.quotas).unwrap_or_default();
        let or_old = |given: Option<Quota>, old| given.map_or(old, |Quota(limit)| limit);
        let stored =
            self.stored_mib.map(|Quota(mib)| Quota(mib.map(|it| it.saturating_mul(1 << 20))));
        let rate = or_old(self.rate, old.requests_per_second.map(|it| it.get().into()));
        let rate = rate.map(|rate| u32::try_from(rate).and_then(NonZeroU32::try_from)).transpose();
        let quotas = Quotas {
            sandboxes: or_old(self.sandboxes, old.sandboxes),
            vcpus: or_old(self.vcpus, old.vcpus),
            memory_mb: or_old(self.memory_mib, old.memory_mb),
            snapshots: or_old(self.snapshots, old.snapshots),
            stored_bytes: or_old(stored, old.stored_bytes),
            requests_per_second: rate.ok().with_context(|| {
                format!("requestsPerSecond (--rate) must be 1 to {}, or none", u32::MAX)
            })?,
        };
        let team = self.shared.api()?.put_team(&self.name, quotas, existing.as_ref()).await?;
        self.shared.report(&team, || table(HEADINGS, [row(&team.fields)]))
    }
}

fn row(forkyard_api_types::Team { name, quotas, usage }: &forkyard_api_types::Team) -> [String; 7] {
    let cell = |used: u64, quota: Option<u64>, show: fn(u64) -> String| match quota {
        Some(quota) => format!("{} of {}", show(used), show(quota)),
        None => show(used),
    };
    let count = |count: u64| count.to_string();
    [
        name.to_string(),
        cell(usage.sandboxes, quotas.sandboxes, count),
        cell(usage.vcpus, quotas.vcpus, count),
        cell(usage.memory_mb, quotas.memory_mb, |mib| bytes(mib.saturating_mul(1 << 20))),
        cell(usage.snapshots, quotas.snapshots, count),
        cell(usage.stored_bytes, quotas.stored_bytes, bytes),
        quotas.requests_per_second.map_or(NOTHING.into(), |rate| rate.to_string()),
    ]
}
