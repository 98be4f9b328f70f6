//! `ls`.

use std::collections::BTreeMap;
use std::process::ExitCode;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use forkyard_model::TemplateName;
use forkyard_model::limits::MAX_LIST_PAGE;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use reqwest::Method;
use serde::Deserialize;
use serde_json::Value;

use crate::api::{Api, NOT_A_GATEWAY};
use crate::options::{Shared, pair};
use crate::terminal::{print, print_json, printable};

const HEADINGS: [&str; 7] = ["ID", "TEMPLATE", "STATE", "WORKER", "PARENT", "ENDS IN", "METADATA"];
const MAX_CELL_CHARS: usize = 200;

#[derive(clap::Args)]
pub struct Ls {
    /// Only those with this label
    #[arg(short, long, value_name = "KEY=VALUE", value_parser = pair)]
    metadata: Vec<(String, String)>,
    /// Only those made from this template
    #[arg(long)]
    template: Option<TemplateName>,
    /// Print only ids, one a line
    #[arg(short, long, conflicts_with = "json")]
    quiet: bool,
    #[command(flatten)]
    shared: Shared,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Listed {
    #[serde(rename = "sandboxID")]
    id: String,
    #[serde(rename = "templateID")]
    template: String,
    state: String,
    #[serde(rename = "workerID")]
    worker: String,
    worker_silent: bool,
    #[serde(rename = "parentID")]
    parent: Option<String>,
    end_at: String,
    metadata: BTreeMap<String, String>,
}

impl Ls {
    pub async fn run(self) -> Result<ExitCode> {
        let all = self.fetch(&Api::new(&self.shared)?).await?;
        if self.shared.json {
            print_json(&all).await?;
            return Ok(ExitCode::SUCCESS);
        }
        let all: Vec<Listed> = serde_json::from_value(all.into()).context(NOT_A_GATEWAY)?;
        let ids = || all.iter().map(|one| printable(&one.id) + "\n").collect();
        print(&if self.quiet { ids() } else { table(&all, SystemTime::now()) }).await?;
        Ok(ExitCode::SUCCESS)
    }

    async fn fetch(&self, api: &Api) -> Result<Vec<Value>> {
        let once = |text: &str| utf8_percent_encode(text, NON_ALPHANUMERIC).to_string();
        let encode = |(key, value): &(String, String)| {
            format!("{}={}", once(&once(key)), once(&once(value)))
        };
        let metadata = self.metadata.iter().map(encode).collect::<Vec<_>>().join("&");
        let (mut all, mut token) = (Vec::new(), None);
        loop {
            let request = (api.request(Method::GET, "/v2/sandboxes"))
                .query(&[("order", "asc"), ("metadata", &metadata)])
                .query(&[("template", &self.template)])
                .query(&[("limit", MAX_LIST_PAGE)])
                .query(&[("nextToken", &token)]);
            let page = api.send(request).await?;
            let next = page.headers().get("x-next-token").and_then(|token| token.to_str().ok());
            token = next.map(str::to_owned);
            all.extend(page.json::<Vec<Value>>().await.context(NOT_A_GATEWAY)?);
            if token.is_none() {
                return Ok(all);
            }
        }
    }
}

impl Listed {
    fn cells(&self, now: SystemTime) -> [String; HEADINGS.len()] {
        let left = humantime::parse_rfc3339(&self.end_at).map_or_else(
            |_| self.end_at.clone(),
            |end| {
                let seconds = end.duration_since(now).unwrap_or_default().as_secs();
                humantime::format_duration(Duration::from_secs(seconds)).to_string()
            },
        );
        let state = if self.worker_silent { "unknown" } else { &self.state };
        let parent = self.parent.as_deref().unwrap_or("-");
        let labels: Vec<_> = self.metadata.iter().map(|(k, v)| format!("{k}={v}")).collect();
        [&self.id, &self.template, state, &self.worker, parent, &left, &labels.join(",")].map(cell)
    }
}

fn cell(text: &str) -> String {
    match text.char_indices().nth(MAX_CELL_CHARS) {
        Some((end, _)) => printable(&text[..end]) + "...",
        None => printable(text),
    }
}

fn table(all: &[Listed], now: SystemTime) -> String {
    let rows = all.iter().map(|one| one.cells(now));
    let rows: Vec<_> = [HEADINGS.map(String::from)].into_iter().chain(rows).collect();
    let widths: [_; HEADINGS.len()] =
        std::array::from_fn(|column| rows.iter().map(|row| row[column].len()).max().unwrap_or(0));
    let line = |row: &[String; HEADINGS.len()]| {
        let cells = row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}  "));
        cells.collect::<String>().trim_end().to_owned() + "\n"
    };
    rows.iter().map(line).collect()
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
        });
        assert_eq!(
            table(&[serde_json::from_value(listed).unwrap()], SystemTime::UNIX_EPOCH),
            "ID   TEMPLATE  STATE    WORKER    PARENT  ENDS IN  METADATA\n\
             abc  base      unknown  worker-1  -       1m 30s   note=a\\n\\u{1b}[2J\n"
        );
    }
}
