//! The routes that E2B's SDKs and command line call. Some bodies have fields that Forkyard adds.

pub mod answers;
pub mod autosave;
pub mod builds;
mod creation;
pub mod forks;
mod guest_logs;
mod guest_metrics;
mod lifecycle;
mod listing;
mod network;
mod sandboxes;
mod secrets;
mod snapshots;
mod tags;
mod teams;
mod templates;
mod uploads;
mod volume_content;
mod volumes;

use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use crate::api::Api;

pub fn router() -> OpenApiRouter<Api> {
    OpenApiRouter::new()
        .routes(routes!(creation::create, listing::list))
        .routes(routes!(creation::create_v1, listing::list_v1))
        .routes(routes!(sandboxes::get, sandboxes::kill))
        .routes(routes!(lifecycle::set_timeout))
        .routes(routes!(lifecycle::pause))
        .routes(routes!(lifecycle::connect))
        .routes(routes!(lifecycle::connect_v1))
        .routes(routes!(lifecycle::set_retention))
        .routes(routes!(network::set_network))
        .routes(routes!(guest_metrics::get_metrics))
        .routes(routes!(guest_logs::get_logs))
        .routes(routes!(forks::fork))
        .routes(routes!(snapshots::create_snapshot))
        .routes(routes!(snapshots::list_snapshots))
        .routes(routes!(snapshots::delete_snapshot))
        .routes(routes!(secrets::create_secret, secrets::list_secrets))
        .routes(routes!(secrets::get_secret, secrets::update_secret, secrets::delete_secret))
        .routes(routes!(builds::request_build))
        .routes(routes!(builds::start_build))
        .routes(routes!(builds::status::get_build_status))
        .routes(routes!(uploads::get_upload_link))
        .routes(routes!(templates::list_templates))
        .routes(routes!(templates::list_templates_v1))
        .routes(routes!(templates::get_template, templates::share_template))
        .routes(routes!(templates::get_alias))
        .routes(routes!(templates::list_builds))
        .routes(routes!(tags::list_tags))
        .routes(routes!(tags::assign_tags, tags::remove_tags))
        .routes(routes!(volumes::create_volume, volumes::list_volumes))
        .routes(routes!(volumes::get_volume, volumes::delete_volume))
        .routes(routes!(teams::list_teams))
}

/// The routes that take a signed token in place of an API key.
pub fn keyless_router() -> OpenApiRouter<Api> {
    OpenApiRouter::new()
        .routes(routes!(uploads::upload))
        .routes(routes!(volume_content::read_file, volume_content::write_file))
        .routes(routes!(volume_content::list_folder, volume_content::make_folder))
        .routes(routes!(
            volume_content::get_entry,
            volume_content::set_entry,
            volume_content::remove_entry
        ))
}
