//! `team`: teams and their quotas.

use anyhow::{Context, Result, ensure};
use forkyard_model::TeamName;
use serde_json::json;

use crate::client::tenants::{self, Amounts};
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
                let (name, quotas) = (&change.name, change.present().await?);
                ensure!(quotas.is_none(), "team {name} exists; change it with `forkyard team set`");
                change.lay_over(Amounts::new()).await
            }
            Self::Set(change) => {
                let absent = || {
                    format!("team {} was not found; `forkyard team create` makes it", change.name)
                };
                change.lay_over(change.present().await?.with_context(absent)?).await
            }
            Self::Rm { name, shared } => {
                shared.api()?.delete_team(&name).await?;
                shared.report(&json!({"name": name}), String::new)
            }
        }
    }
}

impl Change {
    /// The team's quotas, if it exists.
    async fn present(&self) -> Result<Option<Amounts>> {
        let mut teams = self.shared.api()?.teams().await?.into_iter().map(|team| team.fields);
        Ok(teams.find(|team| team.name == self.name).map(|team| team.quotas))
    }

    async fn lay_over(&self, mut quotas: Amounts) -> Result<()> {
        let stored =
            self.stored_mib.map(|Quota(mib)| Quota(mib.map(|it| it.saturating_mul(1 << 20))));
        let given = [
            ("sandboxes", self.sandboxes),
            ("vcpus", self.vcpus),
            ("memoryMB", self.memory_mib),
            ("snapshots", self.snapshots),
            ("storedBytes", stored),
            ("requestsPerSecond", self.rate),
        ];
        quotas.extend(given.into_iter().filter_map(|(name, it)| Some((name.to_owned(), it?.0))));
        let team = self.shared.api()?.put_team(&self.name, &quotas).await?;
        self.shared.report(&team, || table(HEADINGS, [row(&team.fields)]))
    }
}

fn row(team: &tenants::Team) -> [String; 7] {
    let cell = |name: &str, show: fn(u64) -> String| {
        let shown = |amounts: &Amounts| amounts.get(name).copied().flatten().map(show);
        match (shown(&team.usage), shown(&team.quotas)) {
            (Some(used), Some(quota)) => format!("{used} of {quota}"),
            (used, quota) => used.or(quota).unwrap_or_else(|| NOTHING.to_owned()),
        }
    };
    let count = |count: u64| count.to_string();
    [
        team.name.to_string(),
        cell("sandboxes", count),
        cell("vcpus", count),
        cell("memoryMB", |mib| bytes(mib.saturating_mul(1 << 20))),
        cell("snapshots", count),
        cell("storedBytes", bytes),
        cell("requestsPerSecond", count),
    ]
}
