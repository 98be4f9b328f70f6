//! API keys, and which sealing keys the region still needs.

use std::time::SystemTime;

use axum::Json;
use forkyard_api_types::{Key, KeyRequest, SealingKey, Time};
use forkyard_catalog::ApiKey;
use forkyard_model::limits::{FOREVER, MAX_LABEL_CHARS};
use forkyard_model::{KeyId, Scope, TeamName, TokenDigest, UnixMillis};
use forkyard_rpc::control::GetAccess;
use http::StatusCode;

use super::{Answer, Operator, PathParameter, failed};
use crate::api::extract::{NoIdempotencyKey, Object};
use crate::api::fields::parse_retention;
use crate::api_error::ApiError;

fn describe(key: ApiKey) -> Key {
    Key {
        key_id: key.id.to_string(),
        team: key.team,
        label: key.label,
        scopes: key.scopes.into_iter().map(|scope| scope.as_str().into()).collect(),
        created_at: Time::of(key.created_at),
        expires_at: Time::unless_never(key.expires_at),
        revoked_at: key.revoked_at.map(Time::of),
        key: None,
    }
}

/// Issue an API key for a team
#[utoipa::path(post, path = "/region/teams/{team}/keys", request_body = KeyRequest,
    params(("team" = String, Path)),
    responses((status = 201, description = "The key works at every gateway", body = Key)),
)]
pub async fn issue_key(
    Operator { control, keyring, .. }: Operator,
    PathParameter(team): PathParameter<TeamName>,
    _: NoIdempotencyKey,
    Object(request): Object<KeyRequest>,
) -> Answer<(StatusCode, Json<Key>)> {
    let scopes = match request.scopes.as_deref() {
        None => [Scope::Write, Scope::Secrets].into(),
        Some([]) => {
            return Err(ApiError::bad_request("scopes is empty; name one, or leave it out"));
        }
        Some(names) => names
            .iter()
            .map(|name| name.parse().map_err(ApiError::bad_request))
            .collect::<Answer<_>>()?,
    };
    let label = request.label.unwrap_or_default();
    if label.chars().count() > MAX_LABEL_CHARS {
        return Err(ApiError::bad_request(format_args!(
            "label is over {MAX_LABEL_CHARS} characters"
        )));
    }
    // Some of E2B's SDKs insist on this form.
    let text = format!("e2b_{}", hex::encode(rand::random::<[u8; 20]>()));
    let created_at = UnixMillis::from(SystemTime::now());
    let key = ApiKey {
        id: KeyId(rand::random()),
        team,
        digest: TokenDigest::of(text.as_bytes()),
        label,
        scopes,
        created_at,
        expires_at: created_at
            + parse_retention("ttlSeconds", request.ttl_seconds)?.unwrap_or(FOREVER),
        revoked_at: None,
    };
    control.issue_key(key.clone()).await.map_err(failed)?;
    keyring.refresh().await;
    Ok((StatusCode::CREATED, Json(Key { key: Some(text), ..describe(key) })))
}

/// List the keys that have been issued, oldest first
#[utoipa::path(get, path = "/region/keys",
    responses((status = 200, description = "Every key, including those that have expired or been revoked", body = Vec<Key>)),
)]
pub async fn list_keys(Operator { control, .. }: Operator) -> Answer<Json<Vec<Key>>> {
    let access = control.access(GetAccess::default()).await.map_err(failed)?;
    let mut keys = access.unwrap_or_default().keys;
    keys.sort_by_key(|key| key.created_at);
    Ok(Json(keys.into_iter().map(describe).collect()))
}

/// Revoke a key, here at once and at other gateways within a second
#[utoipa::path(delete, path = "/region/keys/{keyID}", params(("keyID" = String, Path)),
    responses((status = 204, description = "The key is revoked")),
)]
pub async fn revoke_key(
    Operator { control, keyring, .. }: Operator,
    PathParameter(id): PathParameter<KeyId>,
) -> Answer<StatusCode> {
    control.revoke_key(id).await.map_err(failed)?;
    keyring.refresh().await;
    Ok(StatusCode::NO_CONTENT)
}

/// List the sealing keys that this gateway has, and those that the catalog needs
#[utoipa::path(get, path = "/region/sealing",
    responses((status = 200, description = "The keys, in the order of the gateway's file", body = Vec<SealingKey>)),
)]
pub async fn list_sealing_keys(
    Operator { control, sealing, .. }: Operator,
) -> Answer<Json<Vec<SealingKey>>> {
    let mut counts = control.sealed_counts(()).await.map_err(failed)?;
    let keys_by_node = control.keys_by_node().await.map_err(failed)?;
    let chosen = sealing.objects.encryption();
    counts.extend(chosen.map(|it| (it.key, counts.get(&it.key).copied().unwrap_or(0))));
    let present =
        (1..).zip(sealing.keys.ids()).map(|(place, id)| (id, Some(place), counts.remove(&id)));
    let present: Vec<_> = present.collect();
    let all =
        present.into_iter().chain(counts.into_iter().map(|(id, count)| (id, None, Some(count))));
    let key = |(id, place, values): (_, _, Option<_>)| SealingKey {
        id: format!("{id}"),
        place,
        values: values.unwrap_or(0),
        in_use: chosen.is_some_and(|it| it.key == id),
        with_plaintext: chosen.is_some_and(|it| it.key == id && it.has_plaintext),
        lacked_by: forkyard_rpc::sealing::lacking(&keys_by_node, id)
            .map(ToString::to_string)
            .collect(),
    };
    Ok(Json(all.map(key).collect()))
}
