//! `/metrics`, `/ports` and `/logs`.

use std::io;

use forkyard_agent_protocol::logs;
use futures::{StreamExt, stream};
use http::{StatusCode, Uri};

use super::{Api, Response, chunked, json, parameter, refusal};
use crate::usage;

pub async fn metrics() -> Response {
    match usage::metrics().await {
        Ok(metrics) => json(StatusCode::OK, &metrics),
        Err(error) => {
            refusal(StatusCode::INTERNAL_SERVER_ERROR, format!("cannot read /proc: {error}"))
        }
    }
}

pub async fn ports() -> Response {
    json(StatusCode::OK, &usage::ports().await)
}

pub fn logs(api: &Api, uri: &Uri) -> Response {
    let reader = api.commands.log().reader();
    let limit = match parameter(uri, "follow").map(|word| word.to_ascii_lowercase()).as_deref() {
        None | Some("false" | "0") => reader.end(),
        Some("true" | "1") => u64::MAX,
        Some(_) => return refusal(StatusCode::BAD_REQUEST, "follow must be true or false".into()),
    };
    let lines = stream::unfold(reader, move |mut reader| async move {
        Some((reader.next_before(limit).await?, reader))
    });
    let lines = lines.map(|line| {
        let mut text = serde_json::to_vec(&line)?;
        text.push(b'\n');
        io::Result::Ok(text.into())
    });
    chunked(logs::CONTENT_TYPE, lines)
}
