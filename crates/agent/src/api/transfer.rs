//! `/files`: whole files in and out, streamed.

use std::fmt::Display;
use std::io::{self, Seek, SeekFrom};
use std::path::PathBuf;

use async_compression::tokio::bufread::GzipDecoder;
use bytes::Bytes;
use forkyard_agent_protocol::envd::RpcError;
use futures::stream::BoxStream;
use futures::{Stream, StreamExt, TryStreamExt};
use http::header::{CONTENT_ENCODING, CONTENT_TYPE};
use http::request::Parts;
use http::{HeaderMap, StatusCode, Uri};
use http_body_util::BodyExt;
use serde::Serialize;
use tokio_util::io::{ReaderStream, StreamReader};

use super::connect::status_of;
use super::multipart::Form;
use super::{Api, Refusal, Request, Response, chunked, json, parameter, refusal};
use crate::files::{self, FileError, Metadata, Upload};
use crate::users::User;

const CHUNK_BYTES: usize = 128 << 10;
const MAX_FILES: usize = 100_000;
const METADATA_HEADER_PREFIX: &str = "x-metadata-";

#[derive(Serialize)]
struct Written {
    name: String,
    r#type: &'static str,
    path: String,
    #[serde(skip_serializing_if = "Metadata::is_empty")]
    metadata: Metadata,
}

pub async fn download(api: &Api, request: Request) -> Response {
    let open = async {
        let (user, path) = target(api, request.uri())?;
        let path = user.resolve(&path.ok_or_else(|| bad_request("the query has no path"))?);
        let mut file = files::run_blocking(move || files::open_to_read(&path)).await?;
        if let Some(offset) = parameter(request.uri(), "offset") {
            let offset =
                offset.parse().map_err(|_| bad_request("offset must be a number of bytes"))?;
            file.seek(SeekFrom::Start(offset))
                .map_err(|e| bad_request(format_args!("offset: {e}")))?;
        }
        Ok::<_, Refusal>(file)
    };
    match open.await {
        Ok(file) => {
            let chunks = ReaderStream::with_capacity(tokio::fs::File::from_std(file), CHUNK_BYTES);
            chunked("application/octet-stream", chunks)
        }
        Err(refusal) => refusal.into(),
    }
}

pub async fn upload(api: &Api, request: Request) -> Response {
    let (head, body) = request.into_parts();
    let mut body = body.into_data_stream().map_err(io::Error::other);
    let result = receive(api, &head, &mut body).await;
    // A client that is still sending would see a broken pipe in place of the answer.
    while let Some(Ok(_)) = body.next().await {}
    match result {
        Ok(written) => json(StatusCode::OK, &written),
        Err(refusal) => refusal.into(),
    }
}

async fn receive(
    api: &Api,
    head: &Parts,
    body: impl Stream<Item = io::Result<Bytes>> + Send,
) -> Result<Vec<Written>, Refusal> {
    let (user, mut path) = target(api, &head.uri)?;
    let metadata = metadata(&head.headers)?;
    let body = decoded(&head.headers, body)?;

    let content_type = head.headers.get(CONTENT_TYPE).and_then(|value| value.to_str().ok());
    let content_type = content_type.unwrap_or_default();
    if !content_type.to_ascii_lowercase().starts_with("multipart/") {
        let path = path.ok_or_else(|| bad_request("the query has no path"))?;
        return Ok(vec![write(user.resolve(&path), &user, &metadata, body).await?]);
    }

    let mut form = Form::new(content_type, body).map_err(bad_request)?;
    let mut written = Vec::new();
    let path_is_in_query = path.is_some();
    while let Some((name, contents)) = form.next_file().await.map_err(bad_request)? {
        if written.len() == MAX_FILES {
            return Err(bad_request(format_args!(
                "one request may hold at most {MAX_FILES} files"
            )));
        }
        let path = if path_is_in_query { path.take() } else { name };
        let path = path.ok_or_else(|| {
            bad_request("give each file a filename, or send one file with its path in the query")
        })?;
        written.push(write(user.resolve(&path), &user, &metadata, contents).await?);
    }
    Ok(written)
}

async fn write(
    path: PathBuf,
    user: &User,
    metadata: &Metadata,
    mut contents: BoxStream<'_, io::Result<Bytes>>,
) -> Result<Written, Refusal> {
    let written = Written {
        name: files::name_of(&path),
        r#type: "file",
        path: path.to_string_lossy().into_owned(),
        metadata: metadata.clone(),
    };
    let unreadable =
        |error| bad_request(format_args!("cannot read the contents of {}: {error}", written.path));
    // The first chunk is read before the file is opened, so that a body in the wrong format
    // truncates nothing.
    let first = contents.try_next().await.map_err(unreadable)?.unwrap_or_default();
    let user = user.clone();
    let metadata = metadata.clone();
    let mut upload =
        files::run_blocking(move || Upload::begin(path, &user, &metadata)?.append(&first)).await?;
    while let Some(chunk) = contents.try_next().await.map_err(unreadable)? {
        upload = files::run_blocking(move || upload.append(&chunk)).await?;
    }
    upload.keep();
    Ok(written)
}

fn decoded<'a>(
    headers: &HeaderMap,
    body: impl Stream<Item = io::Result<Bytes>> + Send + 'a,
) -> Result<BoxStream<'a, io::Result<Bytes>>, Refusal> {
    let encoding = headers.get(CONTENT_ENCODING).map(|name| name.as_bytes().to_ascii_lowercase());
    match encoding.as_deref() {
        None | Some(b"identity") => Ok(body.boxed()),
        Some(b"gzip") => {
            let mut decoder = GzipDecoder::new(StreamReader::new(body));
            decoder.multiple_members(true);
            Ok(ReaderStream::with_capacity(decoder, CHUNK_BYTES).boxed())
        }
        Some(_) => Err(bad_request("Content-Encoding must be gzip or absent")),
    }
}

fn target(api: &Api, uri: &Uri) -> Result<(User, Option<String>), Refusal> {
    let (user, _) = api.account(parameter(uri, "username").as_deref())?;
    Ok((user, parameter(uri, "path")))
}

fn metadata(headers: &HeaderMap) -> Result<Metadata, Refusal> {
    let mut metadata = Metadata::new();
    for (name, value) in headers {
        if let Some(key) = name.as_str().strip_prefix(METADATA_HEADER_PREFIX) {
            let value =
                value.to_str().map_err(|_| bad_request(format_args!("{name} is not ASCII")))?;
            metadata.insert(key.into(), value.into());
        }
    }
    files::check_metadata(&metadata).map_err(bad_request)?;
    Ok(metadata)
}

fn bad_request(cause: impl Display) -> Refusal {
    Refusal { code: StatusCode::BAD_REQUEST.as_u16(), message: cause.to_string() }
}

impl From<RpcError> for Refusal {
    fn from(error: RpcError) -> Self {
        Self { code: status_of(error.code).as_u16(), message: error.message }
    }
}

impl From<FileError> for Refusal {
    fn from(error: FileError) -> Self {
        if error.is_disk_full() {
            let code = StatusCode::INSUFFICIENT_STORAGE.as_u16();
            return Self { code, message: error.to_string() };
        }
        RpcError::from(error).into()
    }
}

impl From<Refusal> for Response {
    fn from(Refusal { code, message }: Refusal) -> Self {
        refusal(StatusCode::from_u16(code).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR), message)
    }
}
