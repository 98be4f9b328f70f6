//! A team's volumes, and access to their contents.

use forkyard_catalog::{Rejection, Requester, Volume, VolumeChange};
use forkyard_model::{Mount, TeamName, VolumeId, VolumeName};
use forkyard_rpc::control::ChangeVolume;
use forkyard_store::Store;
use forkyard_volume::Access;

use super::{OperationError, Operations, Outcome, failed_write};
use crate::tokens::TokenOwner;

const TOKEN: &str = "forkyard volume token v1";

impl Operations {
    pub async fn create_volume(&self, name: VolumeName) -> Outcome<VolumeId> {
        let id = VolumeId(rand::random());
        self.change_volume(id, VolumeChange::Create(name)).await.map(|()| id)
    }

    pub async fn delete_volume(&self, name_or_id: &VolumeName) -> Outcome<()> {
        self.change_volume(self.volume(name_or_id).await?.id, VolumeChange::Delete).await
    }

    pub async fn volumes(&self) -> Outcome<Vec<Volume>> {
        Ok(self.control.volumes(self.team.clone()).await?)
    }

    /// Finds a volume by its id or name.
    pub async fn volume(&self, name_or_id: &VolumeName) -> Outcome<Volume> {
        Ok(find(&self.volumes().await?, name_or_id)?.clone())
    }

    pub(super) async fn mounts(&self, asked: Vec<(VolumeName, String)>) -> Outcome<Vec<Mount>> {
        let volumes = if asked.is_empty() { Vec::new() } else { self.volumes().await? };
        let mount = |(name_or_id, path): (VolumeName, String)| {
            let Volume { id, name, .. } = find(&volumes, &name_or_id)?;
            Ok(Mount::new(*id, name.clone(), &path)?)
        };
        asked.into_iter().map(mount).collect()
    }

    /// Signs a token that opens the volume's contents for as long as the caller's key works.
    pub fn volume_token(&self, id: VolumeId) -> String {
        self.tokens.sign(TOKEN, &self.team, &id.to_string(), self.token_owner)
    }

    pub fn volume_of(&self, token: &str) -> Option<(TeamName, VolumeId, TokenOwner)> {
        let (team, id, token_owner) = self.tokens.verify(TOKEN, token)?;
        Some((team, id.parse().ok()?, token_owner))
    }

    pub async fn access(&self) -> Outcome<Access> {
        let (location, opened) = self.store.as_deref().ok_or(OperationError::NoStore)?;
        let open = || async {
            let location = location.clone();
            let region = self.control.acting_for(None).region(()).await?.cluster;
            tokio::task::spawn_blocking(move || Store::open(&location, &region.to_string()))
                .await?
                .map_err(OperationError::Store)
        };
        let store = opened.get_or_try_init(open).await?.clone();
        self.sealing.ready().await?;
        let store = store.with_keyring(self.sealing.objects.clone());
        Ok(Access {
            control: self.control.clone(),
            store,
            requester: Requester::Team(self.team.clone()),
        })
    }

    async fn change_volume(&self, volume: VolumeId, change: VolumeChange) -> Outcome<()> {
        let request =
            ChangeVolume { requester: Requester::Team(self.team.clone()), volume, change };
        self.control.change_volume(request).await.map(drop).map_err(failed_write)
    }
}

fn find<'a>(volumes: &'a [Volume], name_or_id: &VolumeName) -> Result<&'a Volume, Rejection> {
    let by_id = volumes.iter().find(|it| name_or_id.as_str().parse() == Ok(it.id));
    let found = by_id.or_else(|| volumes.iter().find(|it| it.name == *name_or_id));
    found.ok_or_else(|| Rejection::NotFound(format!("volume {name_or_id}")))
}
