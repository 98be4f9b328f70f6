//! Reserves the ids of blobs that are being uploaded. A claim keeps its blob from the collector
//! until a row names the blob.

use forkyard_model::limits::{MAX_UPLOAD_TIME, MAX_UPLOADS};
use forkyard_model::{Blob, BlobId, Object, TeamName, UnixMillis};

use super::Entry;
use crate::{BlobClaim, Key, Rejection, Row};

impl Entry<'_> {
    pub(super) fn claim_blob(
        &mut self,
        team: TeamName,
        id: BlobId,
        now: UnixMillis,
    ) -> Result<(), Rejection> {
        if self.catalog.claims.get(&id).is_some_and(|claim| claim.team == team) {
            return Ok(());
        } else if self.catalog.needs(Object::Blob(id)) {
            return Err(Rejection::IdTaken(id.to_string()));
        } else if self.catalog.index.claims_of.count(&team) >= MAX_UPLOADS {
            return Err(Rejection::OverQuota(format!(
                "team {team} has {MAX_UPLOADS} uploads under way, its limit; try again later"
            )));
        }
        self.catalog.check_storage_quota(&team)?;
        self.put(Row::BlobClaim(BlobClaim { id, team, until: now + MAX_UPLOAD_TIME }));
        Ok(())
    }

    /// Drops the claim of a blob that a row is about to name. This writes, so it must be the last
    /// of a change's checks.
    pub(super) fn consume_claim(&mut self, team: &TeamName, blob: Blob) -> Result<(), Rejection> {
        if !self.drop_claim(team, blob.id) {
            return Err(Rejection::Conflict(
                "the upload took too long, or was replaced at once; send it again".into(),
            ));
        }
        Ok(())
    }

    pub(super) fn drop_claim(&mut self, team: &TeamName, id: BlobId) -> bool {
        let is_claimed = self.catalog.claims.get(&id).is_some_and(|claim| claim.team == *team);
        if is_claimed {
            self.delete(Key::BlobClaim(id));
        }
        is_claimed
    }
}
