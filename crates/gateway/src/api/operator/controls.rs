//! Changes to the control nodes and to the format level.

use axum::Json;
use forkyard_api_types::{ControlRequest, ErrorBody, UpgradeResult};
use forkyard_rpc::operator::{Add, Levels, MembershipError};
use http::StatusCode;

use super::{Answer, Operator, PathParameter, failed};
use crate::api::extract::{EmptyBody, Object};
use crate::api_error::ApiError;

fn refused(why: MembershipError) -> ApiError {
    let status = match why {
        MembershipError::Address(_) => StatusCode::BAD_REQUEST,
        MembershipError::NoSuchNode(_) => StatusCode::NOT_FOUND,
        _ => StatusCode::CONFLICT,
    };
    ApiError::new(status, why)
}

/// Add a control node that is running with `join = true`, or record that a member has moved
#[utoipa::path(put, path = "/region/controls/{id}", request_body = ControlRequest,
    params(("id" = u64, Path)),
    responses(
        (status = 204, description = "The control node has caught up, and votes"),
        (status = 202, description = "The control node is a learner, and still catching up; ask again"),
        (status = 409, description = "The control node cannot be added", body = ErrorBody),
    ),
)]
pub async fn add_control(
    Operator { control, .. }: Operator,
    PathParameter(id): PathParameter<u64>,
    Object(ControlRequest { address }): Object<ControlRequest>,
) -> Answer<StatusCode> {
    let votes = control.add_control(Add { id, address }).await.map_err(failed)?.map_err(refused)?;
    Ok(if votes { StatusCode::NO_CONTENT } else { StatusCode::ACCEPTED })
}

/// Remove a control node for good, whether or not it is running
#[utoipa::path(delete, path = "/region/controls/{id}", params(("id" = u64, Path)),
    responses(
        (status = 204, description = "The control node is no longer a member"),
        (status = 409, description = "The other control nodes would have no quorum", body = ErrorBody),
    ),
)]
pub async fn remove_control(
    Operator { control, .. }: Operator,
    PathParameter(id): PathParameter<u64>,
) -> Answer<StatusCode> {
    control.remove_control(id).await.map_err(failed)?.map_err(refused)?;
    Ok(StatusCode::NO_CONTENT)
}

/// Commit the highest format level that every control node and worker supports
#[utoipa::path(post, path = "/region/upgrade", responses(
    (status = 200, description = "The region is at that level", body = UpgradeResult),
    (status = 409, description = "Some nodes are behind, or do not answer", body = ErrorBody),
))]
pub async fn upgrade(
    Operator { control, .. }: Operator,
    _: Object<EmptyBody>,
) -> Answer<Json<UpgradeResult>> {
    let Levels { before, after } = control.upgrade(()).await.map_err(failed)?.map_err(refused)?;
    Ok(Json(UpgradeResult { format_level: after, previous_level: before }))
}
