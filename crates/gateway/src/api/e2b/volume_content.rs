//! A volume's files, for whoever has its token.

use axum::Json;
use axum::body::Body;
use axum::extract::FromRequestParts;
use axum::response::{IntoResponse, Response};
use forkyard_api_types::{Time, VolumeEntry, VolumeMetadata};
use forkyard_catalog::{Attributes, Content, FsError, Node, Volume};
use forkyard_model::VolumeId;
use forkyard_volume::{Access, Error, Path};
use futures::{StreamExt, TryStreamExt, stream};
use http::StatusCode;
use http::header::{AUTHORIZATION, CONTENT_LENGTH, CONTENT_TYPE};
use http::request::Parts;
use serde::Deserialize;
use utoipa::IntoParams;

use super::uploads::contents;
use crate::api::callers;
use crate::api::extract::{Object, Parameters, PathParameters};
use crate::api::{Answer, Api};
use crate::api_error::ApiError;
use crate::operations::OperationError;

const MAX_LISTED: usize = 100_000;

/// The volume in the path, if the request has its token.
pub struct AuthorizedVolume(Access, VolumeId);

impl FromRequestParts<Api> for AuthorizedVolume {
    type Rejection = ApiError;

    async fn from_request_parts(head: &mut Parts, api: &Api) -> Answer<Self> {
        let PathParameters::<String>(named) = PathParameters::from_request_parts(head, api).await?;
        let token = head
            .headers
            .get(AUTHORIZATION)
            .and_then(callers::bearer)
            .and_then(|it| str::from_utf8(it).ok());
        let refusal = || {
            ApiError::new(
                StatusCode::UNAUTHORIZED,
                "send the token that GET /volumes/{volumeID} returns, as `Authorization: Bearer`",
            )
        };
        let (team, id, token_owner) =
            token.and_then(|it| api.operations.volume_of(it)).ok_or_else(refusal)?;
        let operations = api.as_team(team, token_owner).await?;
        // An SDK that has connected by name goes on using the name.
        let is_named = |it: &Volume| it.id == id && named.parse().as_ref() == Ok(&it.name);
        if named.parse() != Ok(id) && !operations.volumes().await?.iter().any(is_named) {
            return Err(refusal());
        }
        Ok(Self(operations.access().await?, id))
    }
}

/// Runs `work` on the path in `text`, and names that path in any failure.
async fn at<T, F: Future<Output = Result<T, Error>>>(
    text: &str,
    work: impl FnOnce(Path) -> F,
) -> Answer<T> {
    let done = match text.parse::<Path>() {
        Ok(path) => work(path).await,
        Err(fs_error) => Err(fs_error.into()),
    };
    done.map_err(|error| ApiError::from(OperationError::from(error)).after(&format!("{text:.200}")))
}

fn describe(path: &Path, node: Node) -> VolumeEntry {
    let size = node.bytes();
    let Node { name, content, mode, uid, gid, modified_at, changed_at, .. } = node;
    let (r#type, target) = match content {
        Content::File(_) => ("file", None),
        Content::Folder => ("directory", None),
        Content::Link(target) => ("symlink", Some(target)),
    };
    let [atime, mtime, ctime] = [modified_at, modified_at, changed_at].map(Time::of);
    VolumeEntry {
        name,
        r#type: r#type.into(),
        path: path.to_string(),
        size,
        mode,
        uid,
        gid,
        atime,
        mtime,
        ctime,
        target,
    }
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct PathQuery {
    path: String,
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct ListQuery {
    path: String,
    /// The list goes this many levels deep. The default is 1.
    depth: Option<u32>,
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct MakeQuery {
    path: String,
    /// The default for this and for `gid` is 1000, or the owner of a file that is replaced.
    uid: Option<u32>,
    gid: Option<u32>,
    mode: Option<u32>,
    /// A file replaces one that exists unless this is false. A folder's missing parents are made
    /// only if this is true.
    force: Option<bool>,
}

impl MakeQuery {
    fn attributes(&self) -> Attributes {
        Attributes { mode: self.mode, uid: self.uid, gid: self.gid, modified_at: None }
    }
}

type Made = (StatusCode, Json<VolumeEntry>);

/// Read a file, as it is at one moment
#[utoipa::path(get, path = "/volumecontent/{volumeID}/file",
    params(("volumeID" = String, Path), PathQuery), security(("bearer" = [])),
    responses((status = 200, description = "The file's bytes", body = String, content_type = "application/octet-stream")),
)]
pub async fn read_file(
    AuthorizedVolume(access, id): AuthorizedVolume,
    Parameters(query): Parameters<PathQuery>,
) -> Answer<Response> {
    at(&query.path, |path| async move {
        let blob = match access.stat(id, &path).await?.content {
            Content::File(blob) => blob,
            Content::Folder => return Err(FsError::IsAFolder.into()),
            Content::Link(_) => return Err(FsError::Invalid.into()),
        };
        let mut pieces = blob
            .map_or(stream::empty().boxed(), |blob| access.store.read_blob(blob, 0..blob.bytes));
        // Once the head has gone, a failure can only break the connection.
        let first = stream::iter(pieces.try_next().await?.map(Ok));
        let head = [
            (CONTENT_TYPE, "application/octet-stream".to_owned()),
            (CONTENT_LENGTH, blob.map_or(0, |it| it.bytes).to_string()),
        ];
        Ok((head, Body::from_stream(first.chain(pieces))).into_response())
    })
    .await
}

/// Write a file whole, with the folders above it
#[utoipa::path(put, path = "/volumecontent/{volumeID}/file",
    params(("volumeID" = String, Path), MakeQuery), security(("bearer" = [])),
    request_body(content = String, content_type = "application/octet-stream"),
    responses((status = 201, description = "The file is durable", body = VolumeEntry)),
)]
pub async fn write_file(
    AuthorizedVolume(access, id): AuthorizedVolume,
    Parameters(query): Parameters<MakeQuery>,
    body: Body,
) -> Answer<Made> {
    let attributes = query.attributes();
    let replace = query.force != Some(false);
    at(&query.path, |path| async move {
        let node = access.write(id, &path, attributes, replace, contents(body)).await?;
        Ok((StatusCode::CREATED, Json(describe(&path, node))))
    })
    .await
}

/// List a folder
#[utoipa::path(get, path = "/volumecontent/{volumeID}/dir",
    params(("volumeID" = String, Path), ListQuery), security(("bearer" = [])),
    responses((status = 200, description = "The folder's entries, sorted by path", body = Vec<VolumeEntry>)),
)]
pub async fn list_folder(
    AuthorizedVolume(access, id): AuthorizedVolume,
    Parameters(ListQuery { path, depth }): Parameters<ListQuery>,
) -> Answer<Json<Vec<VolumeEntry>>> {
    let found =
        at(
            &path,
            |path| async move { access.list(id, &path, depth.unwrap_or(1), MAX_LISTED).await },
        )
        .await?;
    if found.len() > MAX_LISTED {
        let message =
            format_args!("it has over {MAX_LISTED} entries; ask for less depth or a subfolder");
        return Err(ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, message));
    }
    Ok(Json(found.into_iter().map(|(path, node)| describe(&path, node)).collect()))
}

/// Make a folder
#[utoipa::path(post, path = "/volumecontent/{volumeID}/dir",
    params(("volumeID" = String, Path), MakeQuery), security(("bearer" = [])),
    responses((status = 201, description = "The folder is there", body = VolumeEntry)),
)]
pub async fn make_folder(
    AuthorizedVolume(access, id): AuthorizedVolume,
    Parameters(query): Parameters<MakeQuery>,
) -> Answer<Made> {
    let attributes = query.attributes();
    let force = query.force == Some(true);
    at(&query.path, |path| async move {
        let node = access.make_folder(id, &path, attributes, force).await?;
        Ok((StatusCode::CREATED, Json(describe(&path, node))))
    })
    .await
}

/// Describe a file, a folder or a link
#[utoipa::path(get, path = "/volumecontent/{volumeID}/path",
    params(("volumeID" = String, Path), PathQuery), security(("bearer" = [])),
    responses((status = 200, description = "The entry exists", body = VolumeEntry)),
)]
pub async fn get_entry(
    AuthorizedVolume(access, id): AuthorizedVolume,
    Parameters(query): Parameters<PathQuery>,
) -> Answer<Json<VolumeEntry>> {
    at(&query.path, |path| async move { Ok(Json(describe(&path, access.stat(id, &path).await?))) })
        .await
}

/// Change the owner or mode of a file or a folder
#[utoipa::path(patch, path = "/volumecontent/{volumeID}/path", request_body = VolumeMetadata,
    params(("volumeID" = String, Path), PathQuery), security(("bearer" = [])),
    responses((status = 200, description = "The entry as it is now", body = VolumeEntry)),
)]
pub async fn set_entry(
    AuthorizedVolume(access, id): AuthorizedVolume,
    Parameters(query): Parameters<PathQuery>,
    Object(VolumeMetadata { uid, gid, mode }): Object<VolumeMetadata>,
) -> Answer<Json<VolumeEntry>> {
    let attributes = Attributes { mode, uid, gid, modified_at: None };
    at(&query.path, |path| async move {
        Ok(Json(describe(&path, access.set(id, &path, attributes).await?)))
    })
    .await
}

/// Remove a file, a link, or a folder with all that is under it
#[utoipa::path(delete, path = "/volumecontent/{volumeID}/path",
    params(("volumeID" = String, Path), PathQuery), security(("bearer" = [])),
    responses((status = 204, description = "The entry is gone")),
)]
pub async fn remove_entry(
    AuthorizedVolume(access, id): AuthorizedVolume,
    Parameters(query): Parameters<PathQuery>,
) -> Answer<StatusCode> {
    at(&query.path, |path| async move {
        access.remove(id, &path).await.map(|()| StatusCode::NO_CONTENT)
    })
    .await
}
