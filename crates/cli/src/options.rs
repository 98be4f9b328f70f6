//! What several verbs accept.

use std::time::Duration;

use anyhow::Result;
use forkyard_model::limits::MAX_CHECKPOINTS;
use serde::Serialize;
use url::Url;

use crate::client::Api;
use crate::terminal::{print, print_json};

#[derive(clap::Args)]
pub struct Region {
    /// The address of a gateway
    #[arg(long, env = "FORKYARD_URL", default_value = "http://127.0.0.1:7700", value_parser = url)]
    url: Url,
    /// One of the region's API keys
    #[arg(long, env = "FORKYARD_API_KEY", value_name = "KEY", hide_env_values = true)]
    api_key: Option<String>,
}

#[derive(clap::Args)]
pub struct Shared {
    #[command(flatten)]
    region: Region,
    /// Print the result as JSON
    #[arg(long)]
    pub json: bool,
}

impl Region {
    pub(crate) fn api(&self) -> Result<Api> {
        Api::new(&self.url, self.api_key.as_deref())
    }
}

impl Shared {
    pub(crate) fn api(&self) -> Result<Api> {
        self.region.api()
    }

    /// Prints a result in the form that was asked for.
    pub fn report(&self, result: &impl Serialize, text: impl FnOnce() -> String) -> Result<()> {
        if self.json { print_json(result) } else { print(&text()) }
    }
}

pub fn checkpoints() -> clap::builder::RangedI64ValueParser<u32> {
    clap::value_parser!(u32).range(0..=i64::from(MAX_CHECKPOINTS))
}

fn url(text: &str) -> Result<Url, String> {
    let text = text.trim();
    let scheme = if text.contains("://") { "" } else { "http://" };
    let url = Url::parse(&format!("{scheme}{text}")).ok();
    url.filter(|url| matches!(url.scheme(), "http" | "https") && url.query().is_none())
        .ok_or_else(|| "expected an address such as http://127.0.0.1:7700".into())
}

pub fn pair(text: &str) -> Result<(String, String), String> {
    match text.split_once('=') {
        Some((key, value)) if !key.is_empty() => Ok((key.into(), value.into())),
        _ => Err("expected KEY=VALUE".into()),
    }
}

/// A bare number is seconds.
pub fn duration(text: &str) -> Result<Duration, String> {
    let text = text.trim();
    let duration = text.parse().map(Duration::from_secs).or(humantime::parse_duration(text));
    duration
        .ok()
        .filter(|duration| duration.as_millis() > 0)
        .ok_or_else(|| "expected a time above zero, such as 90 (seconds), 5m or 2h".into())
}

/// The API counts lifetimes in whole seconds.
pub fn seconds(text: &str) -> Result<u64, String> {
    Ok(duration(text)?.as_millis().div_ceil(1000).try_into().unwrap_or(u64::MAX))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_are_read_as_people_type_them() {
        assert_eq!(url(" localhost:7700\r").unwrap().as_str(), "http://localhost:7700/");
        assert!(url("ftp://localhost").is_err() && url("").is_err());
        assert_eq!(pair("A=b=c"), Ok(("A".into(), "b=c".into())));
        assert!(pair("A").is_err() && pair("=b").is_err());
        assert_eq!(["90", "5m", "1500ms"].map(seconds), [Ok(90), Ok(300), Ok(2)]);
        assert!(seconds("0").is_err() && seconds("-1").is_err());
    }
}
