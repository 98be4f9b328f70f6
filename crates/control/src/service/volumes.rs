//! The calls about volumes and blobs.

use forkyard_catalog::{Command, VolumeChange};
use forkyard_model::limits::MAX_LIST_PAGE;
use forkyard_rpc::control::*;

use crate::context::RequestContext;
use crate::node::{Node, now};

impl Node {
    pub(super) async fn volumes(&self, _: &RequestContext, team: TeamName) -> Answer<Volumes> {
        self.read(|catalog| Ok(catalog.volumes(&team).cloned().collect())).await
    }

    pub(super) async fn change_volume(
        &self,
        context: &RequestContext,
        ChangeVolume { requester, volume, change }: ChangeVolume,
    ) -> Answer<Option<VolumeNode>> {
        use VolumeChange::*;
        let inode = match change {
            Make { inode, .. } | Write { inode, .. } | Set { inode, .. } | Move { inode, .. } => {
                Some(inode)
            }
            Create(_) | Delete | Remove { .. } => None,
        };
        self.write(context, Command::Volume { requester, volume, change, now: now() }).await?;
        Ok(inode.and_then(|inode| self.replica.catalog().node(volume, inode).ok().cloned()))
    }

    pub(super) async fn read_volume(
        &self,
        _: &RequestContext,
        ReadVolume { requester, volume, from, look }: ReadVolume,
    ) -> Answer<VolumeNodes> {
        self.read(|catalog| {
            catalog.volume(&requester, volume)?;
            match look {
                VolumeQuery::Path(names) => {
                    let step =
                        |at: &VolumeNode, name: &String| catalog.child(volume, at.inode, name);
                    Ok(vec![names.iter().try_fold(catalog.node(volume, from)?, step)?.clone()])
                }
                VolumeQuery::Children { after } => {
                    catalog.folder(volume, from)?;
                    Ok(catalog.entries(volume, from, &after).take(MAX_LIST_PAGE).cloned().collect())
                }
            }
        })
        .await
    }

    pub(super) async fn claim_blob(
        &self,
        context: &RequestContext,
        ClaimBlob { requester, id, wanted }: ClaimBlob,
    ) -> Answer<()> {
        self.write(
            context,
            match wanted {
                true => Command::ClaimBlob { requester, id, now: now() },
                false => Command::DropBlob { requester, id },
            },
        )
        .await
    }
}
