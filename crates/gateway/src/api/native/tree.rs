//! Shows and kills families of sandboxes.

use axum::Json;
use forkyard_api_types::{KillTreeResult, Time, Tree, TreeSandbox, TreeSnapshot};
use forkyard_catalog::{FamilyMember, SizedSnapshot, State};

use crate::api::extract::Id;
use crate::api::{Answer, Api};
use crate::operations::Lineage;

fn describe_tree(Lineage { family, captured_bytes }: Lineage) -> Tree {
    let snapshots =
        family.snapshots.into_iter().map(|SizedSnapshot { snapshot, exclusive_bytes }| {
            let kept = snapshot.kept.as_ref();
            let pending = snapshot.pending.as_ref();
            let source = kept.map(|kept| &kept.source).or(pending.map(|pending| &pending.source));
            TreeSnapshot {
                snapshot_id: snapshot.id.to_string(),
                names: kept.iter().flat_map(|kept| &kept.name).map(ToString::to_string).collect(),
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
    Tree {
        sandboxes: family.sandboxes.into_iter().map(describe_member).collect(),
        snapshots: snapshots.collect(),
        truncated: family.truncated,
    }
}

fn describe_member(FamilyMember { id, parent, life }: FamilyMember) -> TreeSandbox {
    let living = life.as_ref().ok();
    let running = living.filter(|living| !matches!(living.state, State::Paused { .. }));
    let checkpoints = living.iter().flat_map(|living| &living.checkpoints);
    let state = match (living, running) {
        (_, Some(_)) => "running",
        (Some(_), None) => "paused",
        (None, None) => "ended",
    };
    TreeSandbox {
        sandbox_id: id.to_string(),
        parent_id: parent.map(|parent| parent.to_string()),
        state: state.into(),
        end_reason: life.as_ref().err().map(ToString::to_string),
        template_id: living.map(|living| living.template.to_string()),
        worker_id: running.map(|running| running.worker.to_string()),
        snapshot_id: living.map(|living| living.snapshot.to_string()),
        checkpoints: checkpoints.map(ToString::to_string).collect(),
        started_at: living.map(|living| Time::of(living.started_at)),
    }
}

/// Show every family of sandboxes
#[utoipa::path(get, path = "/tree",
    responses((status = 200, description = "The whole region", body = Tree)),
)]
pub async fn get_trees(api: Api) -> Answer<Json<Tree>> {
    Ok(Json(describe_tree(api.operations.family(None).await?)))
}

/// Show a sandbox and its descendants
#[utoipa::path(get, path = "/sandboxes/{sandboxID}/tree", params(("sandboxID" = String, Path)),
    responses((status = 200, description = "The family, with the given sandbox first", body = Tree)),
)]
pub async fn get_tree(api: Api, Id(root): Id) -> Answer<Json<Tree>> {
    Ok(Json(describe_tree(api.operations.family(Some(root)).await?)))
}

/// Kill a sandbox and all its descendants, in one commit
#[utoipa::path(delete, path = "/sandboxes/{sandboxID}/tree", params(("sandboxID" = String, Path)),
    responses((status = 200, description = "The sandboxes have ended", body = KillTreeResult)),
)]
pub async fn kill_tree(api: Api, Id(root): Id) -> Answer<Json<KillTreeResult>> {
    let killed = api.operations.kill_family(root).await?;
    Ok(Json(KillTreeResult { killed }))
}
