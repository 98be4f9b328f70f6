//! `kill`.

use std::process::ExitCode;

use anyhow::Result;
use forkyard_model::SandboxId;
use futures::{StreamExt, stream};
use serde_json::json;

use crate::FAILED;
use crate::client::Api;
use crate::options::Shared;
use crate::terminal::print_error;

const KILLS_AT_ONCE: usize = 16;

#[derive(clap::Args)]
pub struct Kill {
    /// The sandboxes to end
    #[arg(required = true, value_name = "ID")]
    ids: Vec<SandboxId>,
    /// End their descendants too, and print the id of each sandbox that was ended
    #[arg(long)]
    tree: bool,
    #[command(flatten)]
    shared: Shared,
}

impl Kill {
    /// A kill that fails does not stop the others.
    pub async fn run(self) -> Result<ExitCode> {
        let api = self.shared.api()?;
        let kills = stream::iter(&self.ids).map(async |id| (id, self.kill(&api, id).await));
        let mut kills = kills.buffered(KILLS_AT_ONCE);
        let mut results = Vec::new();
        let mut listing = String::new();
        let mut code = ExitCode::SUCCESS;
        while let Some((id, outcome)) = kills.next().await {
            match outcome {
                Ok(killed) => {
                    for id in killed {
                        listing.extend(self.tree.then(|| format!("{id}\n")));
                        results.push(json!({"sandboxID": id, "killed": true, "error": null}));
                    }
                }
                Err(error) => {
                    let error = format!("{error:#}");
                    print_error(&format!("cannot kill {id}: {error}"));
                    results.push(json!({"sandboxID": id, "killed": false, "error": error}));
                    code = FAILED.into();
                }
            }
        }
        self.shared.report(&results, || listing)?;
        Ok(code)
    }

    async fn kill(&self, api: &Api, id: &SandboxId) -> Result<Vec<SandboxId>> {
        if self.tree {
            return api.kill_tree(id).await;
        }
        api.kill(id).await.map(|()| vec![id.clone()])
    }
}
