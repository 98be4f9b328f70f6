//! The rows that reserve the ids of blobs while they are uploaded. They are stored, so a field
//! keeps its name and meaning for good.

use forkyard_model::{BlobId, TeamName, UnixMillis};
use serde::{Deserialize, Serialize};

/// Reserves the id of a blob that is being uploaded.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct BlobClaim {
    pub id: BlobId,
    pub team: TeamName,
    pub until: UnixMillis,
}
