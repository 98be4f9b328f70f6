//! The keys that a build's steps are cached under.

use forkyard_agent_protocol::build::REVISION;
use forkyard_model::{CacheKey, SnapshotId};
use serde::Serialize;

use super::{StepError, step_error};

/// The cache key for the result of running `step` on the snapshot `at`.
pub(super) fn of_step(
    at: SnapshotId,
    step: &(impl Serialize + ?Sized),
) -> Result<CacheKey, StepError> {
    Ok(CacheKey::of(&[
        &REVISION.to_le_bytes(),
        &at.0,
        &serde_json::to_vec(step).map_err(step_error)?,
    ]))
}
