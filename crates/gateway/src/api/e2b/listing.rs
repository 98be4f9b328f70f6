//! Lists sandboxes, a page at a time.

use std::collections::BTreeMap;

use axum::response::Response;
use forkyard_api_types::SandboxDetail;
use forkyard_catalog::{Cursor, Filter};
use forkyard_model::UnixMillis;
use forkyard_model::limits::MAX_LIST_PAGE;
use jiff::Timestamp;
use percent_encoding::percent_decode_str;
use serde::Deserialize;
use utoipa::IntoParams;

use super::sandboxes::detail_without_tokens;
use crate::api::extract::Parameters;
use crate::api::paging::{self, DEFAULT_PAGE, read};
use crate::api::{Answer, Api};

#[derive(Deserialize, IntoParams)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct ListQuery {
    /// Only sandboxes with this metadata are listed. The form is `key=value&key=value`, where each
    /// key and value is percent-encoded twice before the whole is.
    metadata: Option<String>,
    /// Only sandboxes in this state are listed: `running`, `paused`, or both with a comma between.
    state: Option<String>,
    template: Option<String>,
    /// Only sandboxes that started at or after this RFC 3339 time are listed.
    started_after: Option<String>,
    /// The order by start time is `asc` or `desc`. The default is `desc`.
    order: Option<String>,
    /// A page has at most this many sandboxes, from 1 to 1000.
    limit: Option<usize>,
    /// To get the next page, give the `X-Next-Token` of the page before.
    next_token: Option<String>,
}

/// List sandboxes, 100 to a page unless `limit` is given
#[utoipa::path(get, path = "/v2/sandboxes", params(ListQuery), responses(
    (status = 200, description = "One page of the list", body = Vec<SandboxDetail>,
        headers(("X-Next-Token" = String, description = "The token of the next page, if there is one"))),
))]
pub async fn list(api: Api, Parameters(query): Parameters<ListQuery>) -> Answer<Response> {
    page(&api, query, DEFAULT_PAGE).await
}

/// List running sandboxes, 1000 to a page, unless `state` or `limit` is given
#[utoipa::path(get, path = "/sandboxes", params(ListQuery), responses(
    (status = 200, description = "One page of the list", body = Vec<SandboxDetail>,
        headers(("X-Next-Token" = String, description = "The token of the next page, if there is one"))),
))]
pub async fn list_v1(api: Api, Parameters(mut query): Parameters<ListQuery>) -> Answer<Response> {
    query.state.get_or_insert_with(|| "running".to_owned());
    page(&api, query, MAX_LIST_PAGE).await
}

async fn page(api: &Api, query: ListQuery, default_limit: usize) -> Answer<Response> {
    let limit = paging::limit(query.limit.unwrap_or(default_limit))?;
    let filter = Filter {
        team: None,
        metadata: read("metadata", &query.metadata, "key=value&key=value, no key twice", pairs)?
            .unwrap_or_default(),
        template: read("template", &query.template, "a template's name", |t| t.parse().ok())?,
        paused: read("state", &query.state, "running, paused or both", paused)?.flatten(),
        started_after: read("startedAfter", &query.started_after, "an RFC 3339 time", time)?,
        oldest_first: read("order", &query.order, "asc or desc", ascending)?.unwrap_or(false),
        after: paging::after(&query.next_token)?.map(|(started_at, id)| Cursor { started_at, id }),
    };
    let page = api.operations.list(filter, limit).await?;
    let sandboxes = page.sandboxes.iter().map(|one| detail_without_tokens(api, one)).collect();
    Ok(paging::page(sandboxes, page.next.map(|last| (last.started_at, last.id))))
}

fn time(text: &str) -> Option<UnixMillis> {
    let time: Timestamp = text.parse().ok()?;
    Some(UnixMillis(time.as_millisecond().try_into().unwrap_or(0)))
}

fn ascending(order: &str) -> Option<bool> {
    match &*order.to_ascii_lowercase() {
        "asc" => Some(true),
        "desc" => Some(false),
        _ => None,
    }
}

/// Parses the `state` filter. `Some(None)` admits both states.
fn paused(states: &str) -> Option<Option<bool>> {
    let is_paused = |state: &str| match state.trim() {
        "running" => Some(false),
        "paused" => Some(true),
        _ => None,
    };
    let states: Vec<_> =
        states.to_ascii_lowercase().split(',').map(is_paused).collect::<Option<_>>()?;
    Some(states.first().copied().filter(|first| states.iter().all(|state| state == first)))
}

fn pairs(text: &str) -> Option<BTreeMap<String, String>> {
    if !text.split_terminator('&').all(|pair| pair.contains('=')) {
        return None;
    }
    let decode = |text: &str| Some(percent_decode_str(text).decode_utf8().ok()?.into_owned());
    let mut pairs = BTreeMap::new();
    for (key, value) in form_urlencoded::parse(text.as_bytes()) {
        if pairs.insert(decode(&key)?, decode(&value)?).is_some() {
            return None;
        }
    }
    Some(pairs)
}
