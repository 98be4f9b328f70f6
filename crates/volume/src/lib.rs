//! Volumes' contents, as a gateway's callers and a worker's guests reach them.
//!
//! Names are in the catalog and bytes are in the store, so nothing here has state of its own. A blob
//! is claimed, then uploaded, then named by one commit. A crash in between leaves only garbage.

mod guest;
mod paths;

use forkyard_catalog::{FsError, Inode, Node, Rejection, Requester, VolumeChange};
use forkyard_model::{Blob, BlobId, VolumeId};
use forkyard_rpc::control::{ChangeVolume, ClaimBlob, ReadVolume, VolumeQuery};
use forkyard_rpc::{ControlError, Leader};
use forkyard_store::Store;
pub use guest::serve_guest;
pub use paths::Path;
use tokio::io::{AsyncBufRead, AsyncBufReadExt};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Control(#[from] ControlError),
    #[error(transparent)]
    Store(#[from] forkyard_store::Error),
}

impl From<FsError> for Error {
    fn from(fs_error: FsError) -> Self {
        Self::Control(ControlError::Rejected(fs_error.into()))
    }
}

impl Error {
    pub fn fs_error(&self) -> Option<FsError> {
        match self {
            Self::Control(ControlError::Rejected(Rejection::Path(fs_error))) => Some(*fs_error),
            _ => None,
        }
    }
}

/// Access to volumes and blobs, on behalf of one requester.
#[derive(Clone)]
pub struct Access {
    pub control: Leader,
    pub store: Store,
    pub requester: Requester,
}

impl Access {
    /// Stores all of `source` as a blob, and then calls `name` to commit the row that names the
    /// blob. An empty source gives no blob.
    pub async fn upload<T, F: Future<Output = Result<T, ControlError>>>(
        &self,
        mut source: impl AsyncBufRead + Send + Unpin,
        name: impl FnOnce(Option<Blob>) -> F,
    ) -> Result<T, Error> {
        let first =
            source.fill_buf().await.map_err(|it| forkyard_store::Error::Source(it.into()))?;
        if first.is_empty() {
            return Ok(name(None).await?);
        }
        let mut claim = Claim { access: self, id: BlobId(rand::random()), needs_release: true };
        self.control.claim_blob(claim.request(true)).await?;
        let named = name(Some(self.store.put_blob(claim.id, source).await?)).await?;
        claim.needs_release = false;
        Ok(named)
    }

    /// Commits a change, and returns the node that it names, unless that node has gone again.
    pub async fn change(
        &self,
        volume: VolumeId,
        change: VolumeChange,
    ) -> Result<Option<Node>, ControlError> {
        self.control
            .change_volume(ChangeVolume { requester: self.requester.clone(), volume, change })
            .await
    }

    async fn query(
        &self,
        volume: VolumeId,
        from: Inode,
        look: VolumeQuery,
    ) -> Result<Vec<Node>, Error> {
        Ok(self
            .control
            .read_volume(ReadVolume { requester: self.requester.clone(), volume, from, look })
            .await?)
    }

    async fn find(&self, volume: VolumeId, from: Inode, names: &[String]) -> Result<Node, Error> {
        Ok(self
            .query(volume, from, VolumeQuery::Path(names.to_vec()))
            .await?
            .pop()
            .ok_or(FsError::Missing)?)
    }
}

/// A blob's claim, which is released if its upload fails or is dropped, since a team may have only
/// so many. A commit that is in doubt either comes before the release, or is refused for lack of
/// the claim.
struct Claim<'a> {
    access: &'a Access,
    id: BlobId,
    needs_release: bool,
}

impl Claim<'_> {
    fn request(&self, wanted: bool) -> ClaimBlob {
        ClaimBlob { requester: self.access.requester.clone(), id: self.id, wanted }
    }
}

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        if self.needs_release {
            let control = self.access.control.clone();
            let request = self.request(false);
            tokio::spawn(async move { control.claim_blob(request).await });
        }
    }
}
