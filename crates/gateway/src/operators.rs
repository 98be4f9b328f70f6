//! The routes under `/region`, for those who run it. They take the same keys as the rest.

mod backups;
mod controls;
mod status;
mod store;
mod workers;

use std::fmt::Display;
use std::str::FromStr;

use axum::extract::{FromRequestParts, Path};
use forkyard_rpc::{ControlError, Leader};
use http::request::Parts;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use crate::api_error::ApiError;
use crate::operations::OperationError;

type Answer<T> = Result<T, ApiError>;

pub fn router<S: Clone + Send + Sync + 'static>(control: Leader) -> OpenApiRouter<S> {
    OpenApiRouter::new()
        .routes(routes!(status::get_region))
        .routes(routes!(controls::add_control, controls::remove_control))
        .routes(routes!(controls::upgrade))
        .routes(routes!(workers::remove_worker))
        .routes(routes!(workers::drain, workers::get_drain, workers::undrain))
        .routes(routes!(workers::get_move))
        .routes(routes!(backups::create_backup, backups::list_backups))
        .routes(routes!(backups::delete_backup))
        .routes(routes!(backups::restore))
        .routes(routes!(backups::retire))
        .routes(routes!(store::get_store))
        .with_state(control)
}

/// Every change here is safe to repeat, so it does not matter whether one that failed took effect.
fn failed(error: ControlError) -> ApiError {
    OperationError::Control(error).into()
}

/// The one parameter of a path.
struct Subject<T>(T);

impl<S: Sync + Send, T: FromStr<Err: Display>> FromRequestParts<S> for Subject<T> {
    type Rejection = ApiError;

    async fn from_request_parts(head: &mut Parts, state: &S) -> Answer<Self> {
        let text = Path::<String>::from_request_parts(head, state).await;
        let Path(text) = text.map_err(|rejection| ApiError::bad_request(rejection.body_text()))?;
        let wrong = |error| ApiError::bad_request(format_args!("the path is wrong: {error}"));
        text.parse().map(Self).map_err(wrong)
    }
}
