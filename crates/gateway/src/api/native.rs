//! Forkyard's own routes for a team, which no vendor's SDK calls.

mod autosave;
mod builds;
pub mod events;
mod forks;
pub mod memory;
mod rollback;
pub mod stories;
pub mod team;
mod tree;
pub mod usage;

use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use crate::api::Api;

pub fn router() -> OpenApiRouter<Api> {
    OpenApiRouter::new()
        .routes(routes!(autosave::set_autosave))
        .routes(routes!(forks::fork_snapshot))
        .routes(routes!(rollback::rollback))
        .routes(routes!(rollback::undo))
        .routes(routes!(rollback::list_checkpoints, rollback::set_checkpoints))
        .routes(routes!(tree::get_trees))
        .routes(routes!(tree::get_tree, tree::kill_tree))
        .routes(routes!(builds::describe_base))
        .routes(routes!(builds::prune_cache))
        .routes(routes!(stories::get_story))
        .routes(routes!(events::follow_own))
        .routes(routes!(memory::get_memory))
        .routes(routes!(usage::of_sandbox))
        .routes(routes!(usage::of_team))
        .routes(routes!(team::get_team))
        .routes(routes!(team::list_events))
}
