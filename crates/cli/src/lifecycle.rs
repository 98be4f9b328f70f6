//! `create`, `fork` and `kill`.

use std::collections::BTreeMap;
use std::process::ExitCode;

use anyhow::{Context, Result};
use forkyard_model::limits::MAX_FORK_WIDTH;
use forkyard_model::{Placement, SandboxId, TemplateName};
use futures::{StreamExt, stream};
use reqwest::{Method, RequestBuilder};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::api::{Api, Failure, NOT_A_GATEWAY};
use crate::options::{Shared, pair, seconds};
use crate::terminal::{complain, print, print_json};

const KILLS_AT_ONCE: usize = 16;

#[derive(clap::Args)]
pub struct Create {
    /// The template to start from
    #[arg(default_value = "base")]
    template: TemplateName,
    /// Set an environment variable for every command
    #[arg(short, long, value_name = "KEY=VALUE", value_parser = pair)]
    env: Vec<(String, String)>,
    /// Attach a label that `ls` can filter by
    #[arg(short, long, value_name = "KEY=VALUE", value_parser = pair)]
    metadata: Vec<(String, String)>,
    #[command(flatten)]
    start: Start,
    #[command(flatten)]
    shared: Shared,
}

#[derive(clap::Args)]
pub struct Fork {
    /// The sandbox to fork
    id: SandboxId,
    /// How many children to make
    #[arg(short = 'n', long, value_name = "N", default_value_t = 1)]
    #[arg(value_parser = clap::value_parser!(u64).range(1..=MAX_FORK_WIDTH as u64))]
    count: u64,
    #[command(flatten)]
    start: Start,
    #[command(flatten)]
    shared: Shared,
}

#[derive(clap::Args)]
struct Start {
    /// How long a new sandbox lives: seconds, or a time such as 10m [default: 5m]
    #[arg(short, long, value_name = "TIME", value_parser = seconds)]
    timeout: Option<u64>,
    /// Where it runs: same-host, other-host or spread
    #[arg(long, value_name = "WHERE")]
    placement: Option<Placement>,
}

#[derive(clap::Args)]
pub struct Kill {
    /// The sandboxes to end
    #[arg(required = true, value_name = "ID")]
    ids: Vec<SandboxId>,
    #[command(flatten)]
    shared: Shared,
}

#[derive(Deserialize)]
struct Born {
    #[serde(rename = "sandboxID")]
    id: SandboxId,
}

#[derive(Deserialize)]
struct Child {
    sandbox: Option<Born>,
    error: Option<Failure>,
}

impl Start {
    fn request(&self, api: &Api, path: &str, mut body: Value) -> RequestBuilder {
        body["timeout"] = json!(self.timeout);
        let placement = self.placement.unwrap_or_default().as_str();
        api.request(Method::POST, path).header("forkyard-placement", placement).json(&body)
    }
}

impl Create {
    pub async fn run(self) -> Result<ExitCode> {
        let api = Api::new(&self.shared)?;
        let body = json!({
            "templateID": self.template,
            "envVars": BTreeMap::from_iter(self.env),
            "metadata": BTreeMap::from_iter(self.metadata),
        });
        let answer: Value = api.call(self.start.request(&api, "/v2/sandboxes", body)).await?;
        let Born { id } = Born::deserialize(&answer).context(NOT_A_GATEWAY)?;
        if self.shared.json {
            print_json(&answer).await?
        } else {
            print(&format!("{id}\n")).await?
        }
        Ok(ExitCode::SUCCESS)
    }
}

impl Fork {
    pub async fn run(self) -> Result<ExitCode> {
        let api = Api::new(&self.shared)?;
        let (path, body) = (format!("/sandboxes/{}/fork", self.id), json!({"count": self.count}));
        let answer: Value = api.call(self.start.request(&api, &path, body)).await?;
        let (mut ids, mut code) = (String::new(), ExitCode::SUCCESS);
        for Child { sandbox, error } in Vec::deserialize(&answer).context(NOT_A_GATEWAY)? {
            ids.extend(sandbox.map(|Born { id }| format!("{id}\n")));
            if let Some(Failure { message }) = error {
                complain(&message);
                code = ExitCode::FAILURE;
            }
        }
        if self.shared.json {
            print_json(&answer).await?
        } else {
            print(&ids).await?
        }
        Ok(code)
    }
}

impl Kill {
    /// One that fails does not spare the rest.
    pub async fn run(self) -> Result<ExitCode> {
        let api = &Api::new(&self.shared)?;
        let mut kills = stream::iter(self.ids)
            .map(|id| async move {
                let answer = api.send(api.request(Method::DELETE, &format!("/sandboxes/{id}")));
                (answer.await.err().map(|error| format!("{error:#}")), id)
            })
            .buffered(KILLS_AT_ONCE);
        let (mut results, mut code) = (Vec::new(), ExitCode::SUCCESS);
        while let Some((error, id)) = kills.next().await {
            if let Some(error) = &error {
                complain(&format!("cannot kill {id}: {error}"));
                code = ExitCode::FAILURE;
            }
            results.push(json!({"sandboxID": id, "killed": error.is_none(), "error": error}));
        }
        if self.shared.json {
            print_json(&results).await?;
        }
        Ok(code)
    }
}
