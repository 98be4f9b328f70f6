//! The routes under `/region`, for those who run it. They need a key with the scope `operator`,
//! but for the targets, for which `monitor` is enough.

mod backups;
mod controls;
mod events;
mod keys;
mod memory;
mod starts;
mod status;
mod store;
mod stories;
mod targets;
mod teams;
mod usage;
mod workers;

use std::fmt::Display;
use std::str::FromStr;
use std::sync::Arc;

use axum::extract::{FromRequestParts, Path};
use forkyard_model::Actor;
use forkyard_rpc::{ControlError, Leader};
use http::request::Parts;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use crate::api::{Answer, Api};
use crate::api_error::ApiError;
use crate::caller::Caller;
use crate::keyring::Keyring;
use crate::operations::OperationError;
use crate::sealing::Sealing;
pub use targets::Targets;

/// What the operators' routes work with. Extracting it from a request makes the request's key the
/// actor in the audit log.
#[derive(Clone)]
pub struct Operator {
    pub control: Leader,
    pub keyring: Arc<Keyring>,
    pub sealing: Arc<Sealing>,
    pub targets: Arc<Targets>,
}

impl FromRequestParts<Self> for Operator {
    type Rejection = ApiError;

    async fn from_request_parts(head: &mut Parts, shared: &Self) -> Answer<Self> {
        let Caller { key, .. } = Caller::from_request_parts(head, shared).await?;
        let control = shared.control.acting_for(Some(Actor { key, team: None }));
        Ok(Self { control, ..shared.clone() })
    }
}

pub fn router(operator: Operator) -> OpenApiRouter<Api> {
    OpenApiRouter::new()
        .routes(routes!(status::get_region))
        .routes(routes!(starts::list_starts))
        .routes(routes!(targets::list_targets))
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
        .routes(routes!(teams::list_teams))
        .routes(routes!(teams::put_team, teams::delete_team))
        .routes(routes!(teams::list_all_events))
        .routes(routes!(teams::list_team_events))
        .routes(routes!(keys::issue_key))
        .routes(routes!(keys::list_keys))
        .routes(routes!(keys::revoke_key))
        .routes(routes!(keys::list_sealing_keys))
        .with_state(operator)
        .routes(routes!(stories::get_any_story))
        .routes(routes!(events::follow_all))
        .routes(routes!(memory::get_any_memory))
        .routes(routes!(usage::of_any_sandbox))
        .routes(routes!(usage::of_every_team))
}

/// Every change here is safe to repeat, so it does not matter whether one that failed took effect.
fn failed(error: ControlError) -> ApiError {
    OperationError::Control(error).into()
}

/// The one parameter of a path.
struct PathParameter<T>(T);

impl<S: Sync + Send, T: FromStr<Err: Display>> FromRequestParts<S> for PathParameter<T> {
    type Rejection = ApiError;

    async fn from_request_parts(head: &mut Parts, state: &S) -> Answer<Self> {
        let text = Path::<String>::from_request_parts(head, state).await;
        let Path(text) = text.map_err(|rejection| ApiError::bad_request(rejection.body_text()))?;
        let wrong = |error| ApiError::bad_request(format_args!("the path is wrong: {error}"));
        text.parse().map(Self).map_err(wrong)
    }
}
