//! Secrets, which header rules put into a guest's requests outside the guest.

use std::collections::BTreeMap;

use axum::Json;
use axum::response::Response;
use forkyard_catalog::SECRET_ID_PREFIX;
use http::StatusCode;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use crate::api::extract::{Object, Parameters, SecretCalled};
use crate::api::fields::Hidden;
use crate::api::paging::{self, PageQuery};
use crate::api::time::Time;
use crate::api::{Answer, Api};
use crate::api_error::ApiError;
use crate::operations::NewSecret;

#[derive(Deserialize, ToSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct SecretRequest {
    /// Unique in the team. Letter case does not matter.
    name: String,
    #[schema(value_type = String, write_only)]
    value: Hidden<String>,
    metadata: Option<BTreeMap<String, String>>,
    /// With true, it is reached only by a placeholder that cannot be guessed, and not by its name.
    randomized_placeholder: Option<bool>,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct SecretUpdate {
    #[schema(value_type = String, write_only)]
    value: Hidden<String>,
    /// It replaces the old, if it is given.
    metadata: Option<BTreeMap<String, String>>,
}

/// All of a secret but its value, which no route returns.
#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Secret {
    #[serde(rename = "secretID")]
    secret_id: String,
    name: String,
    current_version: u32,
    metadata: BTreeMap<String, String>,
    created_at: Time,
    updated_at: Time,
    randomized_placeholder: bool,
    /// What stands for it in a header rule. An update leaves it out.
    #[serde(skip_serializing_if = "Option::is_none")]
    placeholder: Option<String>,
}

impl Secret {
    fn of(api: &Api, secret: forkyard_catalog::Secret, with_placeholder: bool) -> Answer<Self> {
        let placeholder = with_placeholder.then(|| api.operations.placeholder_of(&secret));
        Ok(Self {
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
}

/// Create a secret
#[utoipa::path(post, path = "/secrets", request_body = SecretRequest, responses(
    (status = 201, description = "It is stored", body = Secret),
    (status = 409, description = "The team has one of that name", body = ApiError),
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
    Ok((StatusCode::CREATED, Json(Secret::of(&api, secret, true)?)))
}

/// List the team's secrets, newest first
#[utoipa::path(get, path = "/secrets", params(PageQuery), responses(
    (status = 200, description = "One page", body = Vec<Secret>,
        headers(("X-Next-Token" = String, description = "Present if there are more"))),
))]
pub async fn list_secrets(api: Api, Parameters(query): Parameters<PageQuery>) -> Answer<Response> {
    let page = api.operations.secrets(query.after()?, query.limit()?).await?;
    let secrets = page.secrets.into_iter().map(|secret| Secret::of(&api, secret, true));
    Ok(paging::page(secrets.collect::<Answer<_>>()?, page.next))
}

#[derive(Deserialize, IntoParams)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct SecretQuery {
    /// True unless given.
    include_placeholder: Option<bool>,
}

/// Describe a secret
#[utoipa::path(get, path = "/secrets/{secretID}",
    params(("secretID" = String, Path, description = "Its name or id"), SecretQuery),
    responses((status = 200, description = "It exists", body = Secret)),
)]
pub async fn get_secret(
    api: Api,
    SecretCalled(name): SecretCalled,
    Parameters(query): Parameters<SecretQuery>,
) -> Answer<Json<Secret>> {
    let secret = api.operations.secret(name).await?;
    Secret::of(&api, secret, query.include_placeholder != Some(false)).map(Json)
}

/// Give a secret a new value, which running sandboxes go on to use
#[utoipa::path(post, path = "/secrets/{secretID}", request_body = SecretUpdate,
    params(("secretID" = String, Path, description = "Its name or id")),
    responses((status = 200, description = "It is stored", body = Secret)),
)]
pub async fn update_secret(
    api: Api,
    SecretCalled(name): SecretCalled,
    Object(SecretUpdate { value, metadata }): Object<SecretUpdate>,
) -> Answer<Json<Secret>> {
    let secret = api.operations.update_secret(name, &value.0, metadata).await?;
    Secret::of(&api, secret, false).map(Json)
}

/// Delete a secret; a request whose rule names it then fails
#[utoipa::path(delete, path = "/secrets/{secretID}",
    params(("secretID" = String, Path, description = "Its name or id")),
    responses((status = 204, description = "It is gone")),
)]
pub async fn delete_secret(api: Api, SecretCalled(name): SecretCalled) -> Answer<StatusCode> {
    api.operations.delete_secret(name).await?;
    Ok(StatusCode::NO_CONTENT)
}
