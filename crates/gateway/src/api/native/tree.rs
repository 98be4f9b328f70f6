//! Who came from whom.

use axum::Json;
use forkyard_catalog::{FamilyMember, SizedSnapshot, State};
use serde::Serialize;
use utoipa::ToSchema;

use crate::api::extract::Id;
use crate::api::time::Time;
use crate::api::{Answer, Api};
use crate::operations::Lineage;

#[derive(Serialize, ToSchema)]
pub struct Tree {
    /// Parents first. An ended one is here while a descendant lives or a snapshot is kept.
    sandboxes: Vec<TreeSandbox>,
    /// Those that the sandboxes started from, have as checkpoints, or had kept of them.
    snapshots: Vec<TreeSnapshot>,
    /// There were more than 20,000 sandboxes.
    truncated: bool,
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
struct TreeSandbox {
    #[serde(rename = "sandboxID")]
    sandbox_id: String,
    #[serde(rename = "parentID")]
    parent_id: Option<String>,
    /// `running`, `paused` or `ended`.
    state: &'static str,
    end_reason: Option<String>,
    #[serde(rename = "templateID")]
    template_id: Option<String>,
    /// Null unless it is running.
    #[serde(rename = "workerID")]
    worker_id: Option<String>,
    /// What its run started from or, while it is paused, what its next will.
    #[serde(rename = "snapshotID")]
    snapshot_id: Option<String>,
    /// Snapshot ids, oldest first.
    checkpoints: Vec<String>,
    started_at: Option<Time>,
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
struct TreeSnapshot {
    #[serde(rename = "snapshotID")]
    snapshot_id: String,
    names: Vec<String>,
    /// The sandbox that it was taken of, if it is kept or not yet durable.
    #[serde(rename = "sandboxID")]
    sandbox_id: Option<String>,
    /// Whether a user keeps it. Any other goes when nothing uses it.
    kept: bool,
    /// Whether it is in object storage, and not on its worker alone.
    durable: bool,
    /// The worker that made it.
    #[serde(rename = "workerID")]
    worker_id: String,
    /// The stored bytes that no other snapshot uses or, until it is durable, the bytes that had
    /// changed since the one before. Null if its worker did not say.
    exclusive_bytes: Option<u64>,
    expires_at: Option<Time>,
}

impl From<Lineage> for Tree {
    fn from(Lineage { family, captured_bytes }: Lineage) -> Self {
        let snapshots =
            family.snapshots.into_iter().map(|SizedSnapshot { snapshot, exclusive_bytes }| {
                let (kept, pending) = (snapshot.kept.as_ref(), snapshot.pending.as_ref());
                let source =
                    kept.map(|kept| &kept.source).or(pending.map(|pending| &pending.source));
                TreeSnapshot {
                    snapshot_id: snapshot.id.to_string(),
                    names: kept
                        .iter()
                        .flat_map(|kept| &kept.name)
                        .map(ToString::to_string)
                        .collect(),
                    sandbox_id: source.map(ToString::to_string),
                    kept: kept.is_some(),
                    durable: pending.is_none(),
                    worker_id: snapshot.origin.to_string(),
                    exclusive_bytes: match pending {
                        Some(_) => captured_bytes.get(&snapshot.id).copied(),
                        None => Some(exclusive_bytes),
                    },
                    expires_at: kept.and_then(|kept| Time::unless_never(kept.expires_at)),
                }
            });
        Self {
            sandboxes: family.sandboxes.into_iter().map(TreeSandbox::from).collect(),
            snapshots: snapshots.collect(),
            truncated: family.truncated,
        }
    }
}

impl From<FamilyMember> for TreeSandbox {
    fn from(FamilyMember { id, parent, life }: FamilyMember) -> Self {
        let living = life.as_ref().ok();
        let running = living.filter(|living| !matches!(living.state, State::Paused { .. }));
        let checkpoints = living.iter().flat_map(|living| &living.checkpoints);
        Self {
            sandbox_id: id.to_string(),
            parent_id: parent.map(|parent| parent.to_string()),
            state: match (living, running) {
                (_, Some(_)) => "running",
                (Some(_), None) => "paused",
                (None, None) => "ended",
            },
            end_reason: life.as_ref().err().map(ToString::to_string),
            template_id: living.map(|living| living.template.to_string()),
            worker_id: running.map(|running| running.worker.to_string()),
            snapshot_id: living.map(|living| living.snapshot.to_string()),
            checkpoints: checkpoints.map(ToString::to_string).collect(),
            started_at: living.map(|living| Time::of(living.started_at)),
        }
    }
}

/// Show every family of sandboxes
#[utoipa::path(get, path = "/tree",
    responses((status = 200, description = "The whole region", body = Tree)),
)]
pub async fn get_trees(api: Api) -> Answer<Json<Tree>> {
    Ok(Json(api.operations.family(None).await?.into()))
}

/// Show a sandbox and its descendants
#[utoipa::path(get, path = "/sandboxes/{sandboxID}/tree", params(("sandboxID" = String, Path)),
    responses((status = 200, description = "It comes first", body = Tree)),
)]
pub async fn get_tree(api: Api, Id(root): Id) -> Answer<Json<Tree>> {
    Ok(Json(api.operations.family(Some(root)).await?.into()))
}

#[derive(Serialize, ToSchema)]
pub struct Killed {
    /// The ids of those that had not ended already.
    killed: Vec<String>,
}

/// Kill a sandbox and all its descendants, in one commit
#[utoipa::path(delete, path = "/sandboxes/{sandboxID}/tree", params(("sandboxID" = String, Path)),
    responses((status = 200, description = "They have ended", body = Killed)),
)]
pub async fn kill_tree(api: Api, Id(root): Id) -> Answer<Json<Killed>> {
    let killed = api.operations.kill_family(root).await?;
    Ok(Json(Killed { killed: killed.iter().map(ToString::to_string).collect() }))
}
