//! Secrets, which header rules put into a guest's requests outside the guest.

use axum::Json;
use axum::response::Response;
use forkyard_api_types::{ErrorBody, Secret, SecretRequest, SecretUpdate, Time};
use forkyard_catalog::SECRET_ID_PREFIX;
use http::StatusCode;
use serde::Deserialize;
use utoipa::IntoParams;

use crate::api::extract::{Object, Parameters, SecretInPath};
use crate::api::paging::{self, PageQuery};
use crate::api::{Answer, Api};
use crate::api_error::ApiError;
use crate::operations::NewSecret;

fn describe(api: &Api, secret: forkyard_catalog::Secret, with_placeholder: bool) -> Answer<Secret> {
    let placeholder = with_placeholder.then(|| api.operations.placeholder_of(&secret));
    Ok(Secret {
        secret_id: format!("{SECRET_ID_PREFIX}{}", secret.id),
        name: secret.name.to_string(),
        current_version: secret.version,
        metadata: secret.metadata,
        created_at: Time::of(secret.created_at),
        updated_at: Time::of(secret.updated_at),
        randomized_placeholder: secret.placeholder.is_some(),
        placeholder: placeholder.transpose()?,
    })
}

/// Create a secret
#[utoipa::path(post, path = "/secrets", request_body = SecretRequest, responses(
    (status = 201, description = "The secret is stored", body = Secret),
    (status = 409, description = "The team has a secret of that name already", body = ErrorBody),
))]
pub async fn create_secret(
    api: Api,
    Object(request): Object<SecretRequest>,
) -> Answer<(StatusCode, Json<Secret>)> {
    let new = NewSecret {
        name: request.name.parse().map_err(ApiError::bad_request)?,
        value: request.value.0,
        metadata: request.metadata.unwrap_or_default(),
        is_randomized: request.randomized_placeholder == Some(true),
    };
    let secret = api.operations.create_secret(new).await?;
    Ok((StatusCode::CREATED, Json(describe(&api, secret, true)?)))
}

/// List the team's secrets, newest first
#[utoipa::path(get, path = "/secrets", params(PageQuery), responses(
    (status = 200, description = "One page of the list", body = Vec<Secret>,
        headers(("X-Next-Token" = String, description = "The token of the next page, if there is one"))),
))]
pub async fn list_secrets(api: Api, Parameters(query): Parameters<PageQuery>) -> Answer<Response> {
    let page = api.operations.secrets(query.after()?, query.limit()?).await?;
    let secrets = page.secrets.into_iter().map(|secret| describe(&api, secret, true));
    Ok(paging::page(secrets.collect::<Answer<_>>()?, page.next))
}

#[derive(Deserialize, IntoParams)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct SecretQuery {
    /// With false, the answer leaves the placeholder out.
    include_placeholder: Option<bool>,
}

/// Describe a secret
#[utoipa::path(get, path = "/secrets/{secretID}",
    params(("secretID" = String, Path, description = "The secret's name or id"), SecretQuery),
    responses((status = 200, description = "The secret exists", body = Secret)),
)]
pub async fn get_secret(
    api: Api,
    SecretInPath(name): SecretInPath,
    Parameters(query): Parameters<SecretQuery>,
) -> Answer<Json<Secret>> {
    let secret = api.operations.secret(name).await?;
    describe(&api, secret, query.include_placeholder != Some(false)).map(Json)
}

/// Give a secret a new value, which running sandboxes go on to use
#[utoipa::path(post, path = "/secrets/{secretID}", request_body = SecretUpdate,
    params(("secretID" = String, Path, description = "The secret's name or id")),
    responses((status = 200, description = "The secret is stored", body = Secret)),
)]
pub async fn update_secret(
    api: Api,
    SecretInPath(name): SecretInPath,
    Object(SecretUpdate { value, metadata }): Object<SecretUpdate>,
) -> Answer<Json<Secret>> {
    let secret = api.operations.update_secret(name, &value.0, metadata).await?;
    describe(&api, secret, false).map(Json)
}

/// Delete a secret; a request whose rule names it then fails
#[utoipa::path(delete, path = "/secrets/{secretID}",
    params(("secretID" = String, Path, description = "The secret's name or id")),
    responses((status = 204, description = "The secret is gone")),
)]
pub async fn delete_secret(api: Api, SecretInPath(name): SecretInPath) -> Answer<StatusCode> {
    api.operations.delete_secret(name).await?;
    Ok(StatusCode::NO_CONTENT)
}
