//! The files that a build copies. The SDKs send them with no key, to a URL that they are given.

use std::io;
use std::time::Duration;

use axum::Json;
use axum::body::Body;
use axum::extract::State;
use forkyard_api_types::{UploadHash, UploadLink};
use forkyard_model::TemplateName;
use futures::{TryStreamExt, stream};
use http::header::HOST;
use http::{HeaderMap, StatusCode};
use tokio::io::AsyncBufRead;
use tokio::time::timeout;
use tokio_util::io::StreamReader;

use crate::api::extract::PathParameters;
use crate::api::{Answer, Api};
use crate::api_error::ApiError;

/// An upload has a claim on its blob's id and some parts' worth of memory, so one that stalls for
/// this long is ended.
const STALL: Duration = Duration::from_secs(120);

pub fn contents(body: Body) -> impl AsyncBufRead + Send + Unpin {
    let chunks = stream::try_unfold(body.into_data_stream(), |mut chunks| async {
        let chunk = timeout(STALL, chunks.try_next()).await?.map_err(io::Error::other)?;
        io::Result::Ok(chunk.map(|chunk| (chunk, chunks)))
    });
    StreamReader::new(Box::pin(futures::StreamExt::fuse(chunks)))
}

/// Tell whether the team has uploaded an archive, and where to
#[utoipa::path(get, path = "/templates/{templateID}/files/{hash}",
    params(("templateID" = String, Path), ("hash" = String, Path)),
    responses((status = 201, description = "The link for the upload", body = UploadLink)),
)]
pub async fn get_upload_link(
    api: Api,
    PathParameters((name, UploadHash(hash))): PathParameters<(TemplateName, UploadHash)>,
    headers: HeaderMap,
) -> Answer<(StatusCode, Json<UploadLink>)> {
    api.operations.template(name).await?;
    let text = |name: &str| headers.get(name).and_then(|value| value.to_str().ok());
    let scheme =
        if api.has_tls || text("x-forwarded-proto") == Some("https") { "https" } else { "http" };
    let host =
        text(HOST.as_str()).ok_or_else(|| ApiError::bad_request("the request has no Host"))?;
    let url = format!("{scheme}://{host}/uploads/{}", api.operations.ticket_for(&hash));
    Ok((
        StatusCode::CREATED,
        Json(UploadLink { present: api.operations.uploaded(&hash).await?.is_some(), url }),
    ))
}

/// Upload a tar archive, plain or in gzip or zstd
#[utoipa::path(put, path = "/uploads/{ticket}", security(()), params(("ticket" = String, Path)),
    request_body(content = String, content_type = "application/octet-stream"),
    responses((status = 200, description = "The archive is stored")),
)]
pub async fn upload(
    State(api): State<Api>,
    PathParameters(ticket): PathParameters<String>,
    body: Body,
) -> Answer<()> {
    let refused = || {
        ApiError::new(
            StatusCode::UNAUTHORIZED,
            "the upload's link is not valid, or has expired; ask for another",
        )
    };
    let (team, key, token_owner) = api.operations.upload_of(&ticket).ok_or_else(refused)?;
    Ok(api.as_team(team, token_owner).await?.upload(key, contents(body)).await?)
}
