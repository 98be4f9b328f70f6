//! The query of a list, and the token that continues one.

use std::collections::BTreeMap;

use forkyard_catalog::{Cursor, Filter};
use forkyard_model::UnixMillis;
use forkyard_model::limits::MAX_LIST_PAGE;
use jiff::Timestamp;
use percent_encoding::percent_decode_str;
use serde::Deserialize;
use utoipa::IntoParams;

use crate::api_error::ApiError;

#[derive(Deserialize, IntoParams)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct ListQuery {
    /// `key=value&key=value`, each key and value percent-encoded twice before the whole is.
    metadata: Option<String>,
    /// `running`, `paused`, or both with a comma between.
    state: Option<String>,
    template: Option<String>,
    /// An RFC 3339 time; inclusive.
    started_after: Option<String>,
    /// By start time: `desc` unless `asc`.
    order: Option<String>,
    /// 1 to 1000.
    limit: Option<usize>,
    /// The `X-Next-Token` of the page before.
    next_token: Option<String>,
}

impl ListQuery {
    pub fn limit(&self, default: usize) -> Result<usize, ApiError> {
        match self.limit.unwrap_or(default) {
            limit @ 1..=MAX_LIST_PAGE => Ok(limit),
            limit => Err(ApiError::bad_request(format_args!(
                "limit {limit} is out of range: use 1 to {MAX_LIST_PAGE}, and page by nextToken"
            ))),
        }
    }

    /// `None` if it asks only for paused sandboxes, of which there are none.
    pub fn filter(&self) -> Result<Option<Filter>, ApiError> {
        let filter = Filter {
            metadata: read("metadata", &self.metadata, "key=value&key=value, no key twice", pairs)?
                .unwrap_or_default(),
            template: read("template", &self.template, "a template's name", |t| t.parse().ok())?,
            started_after: read("startedAfter", &self.started_after, "an RFC 3339 time", time)?,
            oldest_first: read("order", &self.order, "asc or desc", ascending)?.unwrap_or(false),
            after: read("nextToken", &self.next_token, "the last page's X-Next-Token", cursor)?,
        };
        let running = read("state", &self.state, "running, paused or both", wants_running)?;
        Ok(running.unwrap_or(true).then_some(filter))
    }
}

pub fn next_token(Cursor { started_at, id }: &Cursor) -> String {
    format!("{}-{id}", started_at.0)
}

/// An empty parameter is an absent one.
fn read<T>(
    name: &str,
    text: &Option<String>,
    expected: &str,
    parse: impl Fn(&str) -> Option<T>,
) -> Result<Option<T>, ApiError> {
    let Some(text) = text.as_deref().map(str::trim).filter(|text| !text.is_empty()) else {
        return Ok(None);
    };
    parse(text).map(Some).ok_or_else(|| {
        ApiError::bad_request(format_args!("{name} must be {expected}, not {text:?}"))
    })
}

fn cursor(token: &str) -> Option<Cursor> {
    let (started_at, id) = token.split_once('-')?;
    Some(Cursor { started_at: UnixMillis(started_at.parse().ok()?), id: id.parse().ok()? })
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

fn wants_running(states: &str) -> Option<bool> {
    states.to_ascii_lowercase().split(',').try_fold(false, |wanted, state| match state.trim() {
        "running" => Some(true),
        "paused" => Some(wanted),
        _ => None,
    })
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
