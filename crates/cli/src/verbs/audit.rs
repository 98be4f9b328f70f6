//! `audit`.

use anyhow::Result;
use forkyard_model::TeamName;

use crate::client::teams::AuditScope;
use crate::options::Shared;
use crate::terminal::table::{optional, table};

#[derive(clap::Args)]
pub struct Audit {
    /// As an operator, that team's [default: the key's own team's]
    #[arg(long)]
    team: Option<TeamName>,
    /// As an operator, every team's and the region's own
    #[arg(long, conflicts_with = "team")]
    all: bool,
    /// How many of the newest events
    #[arg(short = 'n', long, value_name = "N", default_value_t = 100)]
    count: usize,
    #[command(flatten)]
    shared: Shared,
}

impl Audit {
    pub async fn run(self) -> Result<()> {
        let log = self.team.map_or(
            if self.all { AuditScope::Region } else { AuditScope::OwnTeam },
            AuditScope::Team,
        );
        let events = self.shared.api()?.events(log, self.count).await?;
        let rows = events.iter().map(|event| &event.fields).map(|it| {
            [
                &it.at.to_string(),
                &optional(&it.team),
                &it.key_id,
                &it.action,
                &it.subject,
                &it.detail,
            ]
            .map(String::clone)
        });
        self.shared
            .report(&events, || table(["TIME", "TEAM", "KEY", "ACTION", "SUBJECT", "DETAIL"], rows))
    }
}
