//! `ls`.

use std::time::SystemTime;

use anyhow::Result;
use forkyard_api_types::{SandboxDetail, SandboxSummary};
use forkyard_model::SnapshotName;

use crate::client::sandboxes::Filter;
use crate::options::{Shared, pair};
use crate::terminal::table::{NOTHING, optional, table, until};

const HEADINGS: [&str; 7] = ["ID", "TEMPLATE", "STATE", "WORKER", "PARENT", "ENDS IN", "METADATA"];

#[derive(clap::Args)]
pub struct Ls {
    /// Only those with this label
    #[arg(short, long, value_name = "KEY=VALUE", value_parser = pair)]
    metadata: Vec<(String, String)>,
    /// Only those made from this template
    #[arg(long)]
    template: Option<SnapshotName>,
    /// Only those in this state
    #[arg(long, value_parser = ["running", "paused"], ignore_case = true)]
    state: Option<String>,
    /// Print only ids, one a line
    #[arg(short, long, conflicts_with = "json")]
    quiet: bool,
    #[command(flatten)]
    shared: Shared,
}

impl Ls {
    pub async fn run(self) -> Result<()> {
        let state = self.state.map(|state| state.to_lowercase());
        let filter = Filter { metadata: self.metadata, template: self.template, state };
        let mut all = self.shared.api()?.list(&filter, usize::MAX).await?;
        all.reverse();
        let listed = all.iter().map(|one| &one.fields);
        let now = SystemTime::now();
        self.shared.report(&all, || match self.quiet {
            true => listed.map(|one| format!("{}\n", one.summary.sandbox_id)).collect(),
            false => table(HEADINGS, listed.map(|one| row(one, now))),
        })
    }
}

fn row(one: &SandboxDetail, now: SystemTime) -> [String; HEADINGS.len()] {
    let SandboxSummary { sandbox_id, template_id, worker_id, .. } = &one.summary;
    let (state, worker, end) = match one.is_paused() {
        true => (&*one.state, NOTHING, one.expires_at),
        false if one.worker_silent => ("unknown", worker_id.as_str(), Some(one.end_at)),
        false => (&*one.state, worker_id.as_str(), Some(one.end_at)),
    };
    let labels: Vec<_> = one.metadata.iter().map(|(key, value)| format!("{key}={value}")).collect();
    [
        sandbox_id.to_string(),
        template_id.clone(),
        state.into(),
        worker.into(),
        optional(&one.parent_id),
        until(end, now),
        labels.join(","),
    ]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sandbox_is_one_aligned_line_whatever_its_metadata() {
        let listed = serde_json::json!({
            "sandboxID": "abc", "templateID": "base", "state": "running", "workerID": "worker-1",
            "workerSilent": true, "parentID": null, "endAt": "1970-01-01T00:01:30.5Z",
            "metadata": {"note": "a\n\x1b[2J"},
            "alias": "base", "clientID": "worker-1", "envdVersion": "1", "durable": true,
            "cpuCount": 1, "memoryMB": 512, "diskSizeMB": 4096, "checkpoints": 0, "epoch": 1,
            "startedAt": "1970-01-01T00:00:00Z", "autosave": {}, "volumeMounts": [],
            "lifecycle": {"onTimeout": "kill", "autoResume": false},
            "allowInternetAccess": true, "network": {"allowPublicTraffic": true},
        });
        let row = row(&serde_json::from_value(listed).unwrap(), SystemTime::UNIX_EPOCH);
        assert_eq!(
            table(HEADINGS, [row]),
            "ID   TEMPLATE  STATE    WORKER    PARENT  ENDS IN  METADATA\n\
             abc  base      unknown  worker-1  -       1m 30s   note=a\\n\\u{1b}[2J\n"
        );
    }
}
