//! What the queries and answers of lists have in common.

use std::fmt::Display;
use std::str::FromStr;

use axum::Json;
use axum::response::{AppendHeaders, IntoResponse, Response};
use forkyard_model::UnixMillis;
use forkyard_model::limits::MAX_LIST_PAGE;
use serde::{Deserialize, Serialize};
use utoipa::IntoParams;

use super::Answer;
use crate::api_error::ApiError;

pub const DEFAULT_PAGE: usize = 100;

/// The query of a list that has no filter.
#[derive(Deserialize, IntoParams)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct PageQuery {
    /// A page has at most this many items, from 1 to 1000. The default is 100.
    limit: Option<usize>,
    /// To get the next page, give the `X-Next-Token` of the page before.
    next_token: Option<String>,
}

impl PageQuery {
    pub fn limit(&self) -> Answer<usize> {
        limit(self.limit.unwrap_or(DEFAULT_PAGE))
    }

    pub fn after<Id: FromStr>(&self) -> Answer<Option<(UnixMillis, Id)>> {
        after(&self.next_token)
    }
}

pub fn limit(limit: usize) -> Answer<usize> {
    match limit {
        1..=MAX_LIST_PAGE => Ok(limit),
        _ => Err(ApiError::bad_request(format_args!(
            "limit {limit} is out of range: use 1 to {MAX_LIST_PAGE}, and page by nextToken"
        ))),
    }
}

/// `last` is the time and id of the last item, if more follow.
pub fn page<T: Serialize>(items: Vec<T>, last: Option<(UnixMillis, impl Display)>) -> Response {
    let next = last.map(|(time, id)| ("x-next-token", format!("{}-{id}", time.0)));
    (AppendHeaders(next), Json(items)).into_response()
}

/// Cuts one page from a list that is short enough to have whole. If more items follow, it also
/// returns the sort key of the page's last.
pub fn newest_first<T, P: Ord>(
    mut all: Vec<T>,
    place: impl Fn(&T) -> P,
    after: Option<P>,
    limit: usize,
) -> (Vec<T>, Option<P>) {
    all.retain(|it| after.as_ref().is_none_or(|last| place(it) < *last));
    all.sort_by_key(|it| std::cmp::Reverse(place(it)));
    let next = all.get(limit).map(|_| place(&all[limit - 1]));
    all.truncate(limit);
    (all, next)
}

/// Reads back what [`page`] sent.
pub fn after<Id: FromStr>(token: &Option<String>) -> Answer<Option<(UnixMillis, Id)>> {
    read("nextToken", token, "the last page's X-Next-Token", |token| {
        let (time, id) = token.split_once('-')?;
        Some((UnixMillis(time.parse().ok()?), id.parse().ok()?))
    })
}

/// An empty parameter is an absent one.
pub fn read<T>(
    name: &str,
    text: &Option<String>,
    expected: &str,
    parse: impl Fn(&str) -> Option<T>,
) -> Answer<Option<T>> {
    let Some(text) = text.as_deref().map(str::trim).filter(|text| !text.is_empty()) else {
        return Ok(None);
    };
    parse(text).map(Some).ok_or_else(|| {
        ApiError::bad_request(format_args!("{name} must be {expected}, not {text:?}"))
    })
}
