//! What gateways and workers ask of control about volumes and blobs.

pub use forkyard_catalog::Node as VolumeNode;
use forkyard_catalog::{Inode, Requester, Volume, VolumeChange};
use forkyard_model::{BlobId, VolumeId};
use serde::{Deserialize, Serialize};

pub type Volumes = Vec<Volume>;
pub type VolumeNodes = Vec<VolumeNode>;

/// Changes a volume, and is answered with the node that the change names, if that exists
/// afterwards.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ChangeVolume {
    #[serde(rename = "visitor")]
    pub requester: Requester,
    pub volume: VolumeId,
    pub change: VolumeChange,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ReadVolume {
    #[serde(rename = "visitor")]
    pub requester: Requester,
    pub volume: VolumeId,
    pub from: Inode,
    pub look: VolumeQuery,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum VolumeQuery {
    /// The one node that these names lead to. No link is followed.
    Path(Vec<String>),
    /// A page of a folder, in order of name. Only the last page is shorter than `MAX_LIST_PAGE`.
    Children { after: String },
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ClaimBlob {
    #[serde(rename = "visitor")]
    pub requester: Requester,
    pub id: BlobId,
    /// If false, the claim is given up.
    pub wanted: bool,
}
