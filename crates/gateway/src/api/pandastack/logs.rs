//! What a sandbox's commands have lately written, as lines.

use std::mem::take;
use std::pin::pin;

use axum::body::Body;
use axum::extract::Request;
use axum::response::Response;
use forkyard_agent_protocol::logs::{self, Line, MAX_LINE_BYTES, Stream as Source};
use forkyard_agent_protocol::streamed::json_lines;
use futures::{Stream, StreamExt, TryStreamExt, stream};
use http_body_util::Limited;
use serde::Deserialize;
use serde_json::json;
use utoipa::{IntoParams, ToSchema};

use super::{Answer, Api, events};
use crate::api::extract::{Id, Parameters};

/// The limit on a log, which is more than an honest agent keeps.
const MAX_LOG_BYTES: usize = 16 << 20;

#[derive(Default, Deserialize, IntoParams)]
#[serde(default, deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct LogsQuery {
    #[param(inline, required = false)]
    stream: StreamFilter,
    #[param(inline, required = false)]
    follow: Follow,
}

#[derive(Clone, Copy, Default, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
enum StreamFilter {
    Stdout,
    Stderr,
    #[default]
    Both,
}

// One SDK writes words, and the other digits.
#[derive(Default, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
enum Follow {
    #[serde(alias = "1")]
    True,
    #[default]
    #[serde(alias = "0")]
    False,
}

/// Read the recent output of a sandbox's commands
#[utoipa::path(get, path = "/v1/sandboxes/{id}/logs", params(("id" = String, Path), LogsQuery),
    responses((status = 200, description = "Lines of text or, to follow, events of `{line}`",
        content((String = "text/plain"), (String = "text/event-stream")))),
)]
pub async fn logs(
    Api(region): Api,
    Id(id): Id,
    Parameters(LogsQuery { stream, follow }): Parameters<LogsQuery>,
) -> Answer<Response> {
    let follow = matches!(follow, Follow::True);
    let body = region.ask(&id, Request::get(format!("{}?follow={follow}", logs::PATH)), ()).await?;
    if follow {
        return Ok(events::respond(
            lines(body, stream).map_ok(|line| ("log", json!({"line": line}))),
        ));
    }
    let mut lines = pin!(lines(Body::new(Limited::new(body, MAX_LOG_BYTES)), stream));
    let mut text = String::new();
    let mut reservation = region.budget.reserve(&id);
    while let Some(line) = lines.try_next().await? {
        text.extend([&line, "\n"]);
        reservation.resize(text.len())?;
    }
    reservation.answer("text/plain; charset=utf-8", text.into())
}

fn lines(body: Body, filter: StreamFilter) -> impl Stream<Item = Answer<String>> {
    let records = json_lines(body.into_data_stream(), MAX_LINE_BYTES).boxed();
    let batches =
        stream::try_unfold(Some((records, LineJoiner::default())), move |state| async move {
            let Some((mut records, mut joiner)) = state else { return Answer::Ok(None) };
            Ok(Some(match records.try_next().await.map_err(super::failure::malformed)? {
                Some(record) => (joiner.push(record, filter), Some((records, joiner))),
                None => (joiner.flush(), None),
            }))
        });
    batches.map_ok(|lines| stream::iter(lines).map(Ok)).try_flatten()
}

/// Joins output that was logged in pieces into lines. Only the latest writer's unfinished line is
/// delayed.
#[derive(Default)]
struct LineJoiner {
    writer: Option<(u32, Source)>,
    unfinished: String,
}

impl LineJoiner {
    fn push(&mut self, Line { pid, stream, text, .. }: Line, filter: StreamFilter) -> Vec<String> {
        match (stream, filter) {
            (Source::Stdout, StreamFilter::Stdout | StreamFilter::Both) => {}
            (Source::Stderr, StreamFilter::Stderr | StreamFilter::Both) => {}
            (Source::End, _) if self.writer.is_some_and(|(writer, _)| writer == pid) => {
                return self.flush();
            }
            _ => return Vec::new(),
        }
        let goes_on = self.writer.replace((pid, stream)) == Some((pid, stream));
        let mut lines = if goes_on { Vec::new() } else { self.flush() };
        for piece in text.split_inclusive('\n') {
            self.unfinished.push_str(piece);
            if piece.ends_with('\n') || self.unfinished.len() >= MAX_LINE_BYTES {
                lines.append(&mut self.flush());
            }
        }
        lines
    }

    fn flush(&mut self) -> Vec<String> {
        take(&mut self.unfinished).lines().map(str::to_owned).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn read(records: &[(u32, Source, &str)], filter: StreamFilter) -> Answer<Vec<String>> {
        let record = |&(pid, stream, text): &(u32, Source, &str)| {
            json!(Line { time: String::new(), pid, stream, text: text.into() }).to_string() + "\n"
        };
        lines(records.iter().map(record).collect::<String>().into(), filter).try_collect().await
    }

    #[tokio::test]
    async fn pieces_are_joined_only_within_one_writers_line() {
        use Source::*;
        let records = [
            (1, Start, "make"),
            (1, Stdout, "a"),
            (1, Stdout, "b\r\n\nc"),
            (1, Stderr, "e\n"),
            (1, Stdout, "d"),
            (2, Stdout, "x"),
        ];
        assert_eq!(
            read(&records, StreamFilter::Both).await.unwrap(),
            ["ab", "", "c", "e", "d", "x"]
        );
        assert_eq!(read(&records, StreamFilter::Stdout).await.unwrap(), ["ab", "", "cd", "x"]);
    }

    #[tokio::test]
    async fn neither_a_line_nor_a_record_grows_without_bound() {
        let half = "x".repeat(MAX_LINE_BYTES / 2);
        let cut = read(&[(1, Source::Stdout, &*half); 4], StreamFilter::Both).await.unwrap();
        assert_eq!(cut, [half.repeat(2), half.repeat(2)]);
        assert!(read(&[(1, Source::Stdout, &half.repeat(2))], StreamFilter::Both).await.is_err());
    }
}
