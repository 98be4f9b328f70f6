//! Forks, and the choice of one child over its siblings. The children of one call are a "tree".

use std::collections::BTreeMap;

use axum::Json;
use forkyard_catalog::{Filter, Rejection, Source};
use forkyard_model::{Placement, SandboxId, Spec};
use futures::{StreamExt, stream};
use http::StatusCode;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::lifecycle::{self, Change};
use super::sandboxes::{self, Sandbox};
use super::{Answer, Api, Region};
use crate::api::extract::{Id, Object};
use crate::api_error::ApiError;
use crate::operations::{NewChild, NewFork, Started};

/// The SDKs read the first two keys from a child's metadata, and write the third to give
/// `explore`'s TTL.
const TREE_KEY: &str = "fork_tree_id";
const PARENT_KEY: &str = "fork_parent_id";
const TTL_KEY: &str = "explore_ttl";

const COMMITS_AT_ONCE: usize = 32;

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(as = pandastack::ForkRequest)]
pub struct ForkRequest {
    /// This metadata is laid over the parent's.
    metadata: Option<BTreeMap<String, String>>,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(as = pandastack::ForkTreeRequest)]
pub struct ForkTreeRequest {
    count: usize,
    /// This metadata is laid over the parent's. With the key `explore_ttl`, the children have that
    /// TTL and not the parent's.
    metadata: Option<BTreeMap<String, String>>,
}

#[derive(Serialize, ToSchema)]
#[schema(as = pandastack::ForkTree)]
pub struct Tree {
    tree_id: String,
    children: Vec<Sandbox>,
    /// Each entry says why one of the other children did not start.
    failures: Vec<String>,
}

/// Fork a sandbox once
#[utoipa::path(post, path = "/v1/sandboxes/{id}/fork", params(("id" = String, Path)),
    request_body = Option<ForkRequest>,
    responses((status = 201, description = "A tree of one child", body = Tree)),
)]
pub async fn fork(
    api: Api,
    id: Id,
    Object(ForkRequest { metadata }): Object<ForkRequest>,
) -> Answer<(StatusCode, Json<Tree>)> {
    fork_tree(api, id, Object(ForkTreeRequest { count: 1, metadata })).await
}

/// Fork a sandbox many times, from one instant
#[utoipa::path(post, path = "/v1/sandboxes/{id}/fork-tree", params(("id" = String, Path)),
    request_body = ForkTreeRequest,
    responses((status = 201, description = "At least one child is ready", body = Tree)),
)]
pub async fn fork_tree(
    Api(region): Api,
    Id(id): Id,
    Object(ForkTreeRequest { count, metadata }): Object<ForkTreeRequest>,
) -> Answer<(StatusCode, Json<Tree>)> {
    // A client that gave up would otherwise leave children that outlive a short TTL.
    let operations = region.operations.clone();
    let fork = |operations| async move {
        let region = Region { operations, ..region };
        Ok(fork_children(region, id, count, metadata.unwrap_or_default()).await)
    };
    let tree = operations.detached(fork).await??;
    Ok((StatusCode::CREATED, Json(tree)))
}

async fn fork_children(
    region: Region,
    id: SandboxId,
    count: usize,
    mut metadata: BTreeMap<String, String>,
) -> Answer<Tree> {
    let operations = &region.operations;
    let ttl_seconds = metadata.get(TTL_KEY).map(|text| text.trim().parse()).transpose();
    let ttl_seconds = ttl_seconds.map_err(|_| {
        ApiError::bad_request(format_args!("{TTL_KEY} must be a whole number of seconds"))
    })?;
    let change = Change { ttl_seconds, persistent: None }.settings()?;
    let tree_id = hex::encode(rand::random::<[u8; 8]>());
    metadata.extend([(TREE_KEY.into(), tree_id.clone()), (PARENT_KEY.into(), id.to_string())]);
    // The metadata is checked before it is copied for each child.
    let laid_over = Spec { metadata, ..Spec::default() };
    laid_over.check()?;
    let mut children = NewChild::identical(count)?;
    children.fill(NewChild { metadata: laid_over.metadata, ..NewChild::default() });

    let parent = operations.get(id.clone()).await?;
    let _used = operations.mark_in_use(&parent).await;
    let inherited = parent.sandbox.spec.policy;
    let settings = [lifecycle::initial_settings(operations, inherited), change].concat();
    let lifetime = operations.lifetime_to_start(inherited.with(&settings));
    let source = Source::Sandbox(id);
    let placement = Placement::Auto;
    let new = NewFork { source, children, settings, network: None, lifetime, placement };
    let outcomes: Vec<_> = operations.fork(new).await?.map(|(_, child)| child).collect().await;

    let mut ready = Vec::new();
    let mut failures = Vec::new();
    for outcome in outcomes {
        match outcome {
            Ok(child) => ready.push(child),
            Err(error) => failures.push(error),
        }
    }
    if let Some(error) = failures.pop_if(|_| ready.is_empty()) {
        return Err(error.into());
    }
    // The idle timeouts begin only now, since the caller could use no child while it waited for the
    // last.
    let idling = stream::iter(&ready).for_each_concurrent(COMMITS_AT_ONCE, |child: &Started| {
        operations.begin_idling(&child.located)
    });
    idling.await;
    let children = ready.into_iter().map(Into::into).collect();
    Ok(Tree { tree_id, children, failures: failures.iter().map(ToString::to_string).collect() })
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(as = pandastack::PromoteRequest)]
pub struct PromoteRequest {
    /// With true, the other children of the sandbox's tree are ended. Their own children go on.
    cleanup_siblings: Option<bool>,
    /// If this is given, it must be the id of the sandbox's tree.
    tree_id: Option<String>,
}

#[derive(Serialize, ToSchema)]
#[schema(as = pandastack::Promotion)]
pub struct Promotion {
    winner: String,
    tree_id: String,
    deleted: Vec<String>,
    /// For each sibling that may still run, this says why it was not ended.
    failures: BTreeMap<String, String>,
}

/// Choose one child of a fork
///
/// A child never depends on its parent, so all that this can change is to end its siblings.
#[utoipa::path(post, path = "/v1/sandboxes/{id}/promote", params(("id" = String, Path)),
    request_body = PromoteRequest,
    responses((status = 200, description = "What became of the sandbox's siblings", body = Promotion)),
)]
pub async fn promote(
    Api(region): Api,
    Id(id): Id,
    Object(request): Object<PromoteRequest>,
) -> Answer<Json<Promotion>> {
    let winner = region.operations.get(id.clone()).await?.sandbox;
    // A child that was forked by another route has only inherited the tags.
    let tagged = |key| winner.spec.metadata.get(key);
    let parent = winner.parent.as_ref().map(SandboxId::to_string);
    let is_own = parent.is_some() && tagged(PARENT_KEY) == parent.as_ref();
    let Some(tree_id) = tagged(TREE_KEY).filter(|_| is_own) else {
        return Err(ApiError::bad_request(format_args!(
            "sandbox {id} is in no tree; promote a child from `fork` or `fork_tree`"
        )));
    };
    if request.tree_id.is_some_and(|asked| !asked.is_empty() && asked != *tree_id) {
        return Err(ApiError::bad_request(format_args!(
            "sandbox {id} is in tree {tree_id}; give that as tree_id, or leave it out"
        )));
    }
    let mut siblings = Vec::new();
    if request.cleanup_siblings == Some(true) {
        let metadata = [(TREE_KEY.into(), tree_id.clone())].into();
        let tagged = sandboxes::matching(&region, Filter { metadata, ..Filter::default() }).await?;
        // Metadata is inherited, so the tag alone would take in the winner's own children.
        let tagged = tagged.into_iter().map(|located| located.sandbox);
        let others = tagged.filter(|other| other.parent == winner.parent && other.id != id);
        siblings.extend(others.map(|other| other.id));
    }
    let kill = |id: SandboxId| async { (id.to_string(), region.operations.kill(id).await) };
    let mut outcomes = stream::iter(siblings).map(kill).buffered(COMMITS_AT_ONCE);
    let mut deleted = Vec::new();
    let mut failures = BTreeMap::new();
    while let Some((sibling, outcome)) = outcomes.next().await {
        match outcome {
            Err(error) if !matches!(error.rejection(), Some(Rejection::Ended { .. })) => {
                failures.insert(sibling, error.to_string());
            }
            _ => deleted.push(sibling),
        }
    }
    Ok(Json(Promotion { winner: id.to_string(), tree_id: tree_id.clone(), deleted, failures }))
}
