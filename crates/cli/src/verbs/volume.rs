//! `volume create`, `volume ls` and `volume rm`.

use anyhow::Result;
use forkyard_model::VolumeName;
use serde_json::json;

use crate::options::Shared;
use crate::terminal::printable;
use crate::terminal::table::table;

#[derive(clap::Subcommand)]
pub enum Volume {
    /// Make an empty volume, for `create --volume`, and print its id
    Create(Named),
    /// List the team's volumes
    Ls(Shared),
    /// Delete a volume that no sandbox has mounted, and all that is in it
    Rm(Named),
}

#[derive(clap::Args)]
pub struct Named {
    name: VolumeName,
    #[command(flatten)]
    shared: Shared,
}

impl Volume {
    pub async fn run(self) -> Result<()> {
        match self {
            Self::Create(Named { name, shared }) => {
                let volume = shared.api()?.create_volume(&name).await?;
                shared.report(&volume, || printable(&volume.volume_id) + "\n")
            }
            Self::Ls(shared) => {
                let all = shared.api()?.volumes().await?;
                shared.report(&all, || {
                    table(
                        ["ID", "NAME"],
                        all.iter().map(|it| [it.volume_id.clone(), it.name.clone()]),
                    )
                })
            }
            Self::Rm(Named { name, shared }) => {
                shared.api()?.delete_volume(&name).await?;
                shared.report(&json!({"name": name, "deleted": true}), String::new)
            }
        }
    }
}
