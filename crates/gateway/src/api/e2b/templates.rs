//! Lists, describes and shares templates. A template's id is its name.

use std::cmp::Reverse;

use axum::Json;
use axum::response::Response;
use forkyard_agent_protocol::envd;
use forkyard_api_types::{
    BuildSummary, ShareRequest, Template, TemplateAlias, TemplateBuild, Time,
};
use forkyard_catalog::{Build, BuildState, Rejection, TeamTemplate, TemplateChange};
use forkyard_model::{BuildId, Shape, SnapshotName, Tag, TemplateName};
use forkyard_rpc::control::TemplateView;
use serde::Deserialize;
use utoipa::IntoParams;

use crate::api::extract::{Object, Parameters, PathParameters};
use crate::api::paging::{self, DEFAULT_PAGE, PageQuery};
use crate::api::{Answer, Api};
use crate::api_error::ApiError;
use crate::caller::Caller;
use crate::operations::OperationError;

pub fn status_of(build: &Build) -> &'static str {
    match build.state {
        BuildState::Waiting { .. } => "waiting",
        BuildState::Running { .. } => "building",
        BuildState::Ready { .. } => "ready",
        BuildState::Failed(_) => "error",
    }
}

fn summary(Build { id, state, build_options, .. }: &Build) -> BuildSummary {
    let [vcpus, memory_mib, disk_mib] =
        [build_options.vcpus, build_options.memory_mib, build_options.disk_mib]
            .map(Option::unwrap_or_default);
    let shape = if let BuildState::Ready { shape, .. } = *state {
        shape
    } else {
        Shape { vcpus, memory_mib, disk_mib }
    };
    BuildSummary {
        cpu_count: shape.vcpus,
        memory_mb: shape.memory_mib,
        disk_size_mb: shape.disk_mib,
        envd_version: envd::VERSION.into(),
        build_id: id.to_string(),
    }
}

fn describe_build(template: &TeamTemplate, build: &Build) -> TemplateBuild {
    let tags = template.tags.iter().filter(|(_, (id, _))| *id == build.id);
    TemplateBuild {
        summary: summary(build),
        status: status_of(build).into(),
        tags: tags.map(|(tag, _)| tag.to_string()).collect(),
        created_at: Time::of(build.created_at),
        updated_at: Time::of(build.updated_at),
        finished_at: (!build.is_open()).then(|| Time::of(build.updated_at)),
    }
}

/// Returns `None` for another team's template that has no build to start from.
fn describe(TemplateView { template, builds }: &TemplateView) -> Option<Template> {
    let default = template
        .tags
        .get(&Tag::default())
        .and_then(|(id, _)| builds.iter().find(|it| it.id == *id));
    let shown = default.or(builds.first())?;
    let names = vec![template.name.to_string()];
    Some(Template {
        template_id: template.name.to_string(),
        aliases: names.clone(),
        names,
        tags: template.tags.keys().map(Tag::to_string).collect(),
        public: template.public,
        build: summary(shown),
        build_status: status_of(shown).into(),
        build_count: template.build_count,
        default_build: default.map(|build| describe_build(template, build)),
        created_at: Time::of(template.created_at),
        updated_at: Time::of(template.updated_at),
        created_by: None,
        last_spawned_at: None,
        spawn_count: 0,
        is_default: false,
    })
}

pub fn not_found(what: String) -> ApiError {
    OperationError::from(Rejection::NotFound(what)).into()
}

/// List the team's templates and the public ones, newest first
#[utoipa::path(get, path = "/v2/templates", params(PageQuery), responses(
    (status = 200, description = "One page of the list", body = Vec<Template>,
        headers(("X-Next-Token" = String, description = "The token of the next page, if there is one"))),
))]
pub async fn list_templates(
    api: Api,
    Parameters(query): Parameters<PageQuery>,
) -> Answer<Response> {
    let place = |view: &TemplateView| (view.template.created_at, view.template.name.clone());
    let all = api.operations.templates().await?;
    let after = query.after()?;
    let limit = query.limit()?;
    let (page, next) = paging::newest_first(all, place, after, limit);
    Ok(paging::page(page.iter().filter_map(describe).collect(), next))
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct TeamQuery {
    /// If this is given, it must be the team of the request's key.
    #[serde(rename = "teamID")]
    team_id: Option<String>,
}

/// List the same templates in one answer, as E2B's command line asks for them
#[utoipa::path(get, path = "/templates", params(TeamQuery),
    responses((status = 200, description = "The whole list", body = Vec<Template>)),
)]
pub async fn list_templates_v1(
    api: Api,
    Caller { team, .. }: Caller,
    Parameters(query): Parameters<TeamQuery>,
) -> Answer<Json<Vec<Template>>> {
    if query.team_id.is_some_and(|named| !named.trim().eq_ignore_ascii_case(team.as_str())) {
        return Err(ApiError::bad_request(format_args!(
            "teamID is not that of the key, which is {team}; set E2B_PROJECT_ID to that"
        )));
    }
    let mut all = api.operations.templates().await?;
    all.sort_by_key(|view| Reverse(view.template.created_at));
    Ok(Json(all.iter().filter_map(describe).collect()))
}

/// Describe a template
#[utoipa::path(get, path = "/v2/templates/{templateID}", params(("templateID" = String, Path)),
    responses((status = 200, description = "The template exists", body = Template)),
)]
pub async fn get_template(
    api: Api,
    PathParameters(name): PathParameters<TemplateName>,
) -> Answer<Json<Template>> {
    let view = api.operations.template(name.clone()).await?;
    describe(&view).map(Json).ok_or_else(|| not_found(format!("template {name}")))
}

/// Tell whether there is a template of a name
#[utoipa::path(get, path = "/templates/aliases/{alias}", params(("alias" = String, Path, description = "`name` or `name:tag`")),
    responses((status = 200, description = "The template has a build that is ready", body = TemplateAlias)),
)]
pub async fn get_alias(
    api: Api,
    PathParameters(alias): PathParameters<SnapshotName>,
) -> Answer<Json<TemplateAlias>> {
    let missing = || not_found(format!("template {alias}"));
    let (name, tag) = alias.split().map_err(|_| missing())?;
    if alias == TemplateName::base().into() {
        return Ok(Json(TemplateAlias { template_id: name.to_string(), public: true }));
    }
    let TeamTemplate { name, public, tags, .. } = api.operations.template(name).await?.template;
    let is_ready = tag.map_or(!tags.is_empty(), |tag| tags.contains_key(&tag));
    is_ready
        .then(|| Json(TemplateAlias { template_id: name.to_string(), public }))
        .ok_or_else(missing)
}

#[derive(Deserialize, IntoParams)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct BuildQuery {
    /// Only builds with one of these statuses are listed. Put commas between them.
    statuses: Option<String>,
    /// Only builds with one of these tags are listed. Put commas between them.
    tags: Option<String>,
    /// A page has at most this many builds, from 1 to 1000. The default is 100.
    limit: Option<usize>,
    /// To get the next page, give the `X-Next-Token` of the page before.
    next_token: Option<String>,
}

/// List the builds that a template remembers, newest first
#[utoipa::path(get, path = "/templates/{templateID}/builds", params(("templateID" = String, Path), BuildQuery), responses(
    (status = 200, description = "One page of the list", body = Vec<TemplateBuild>,
        headers(("X-Next-Token" = String, description = "The token of the next page, if there is one"))),
))]
pub async fn list_builds(
    api: Api,
    PathParameters(name): PathParameters<TemplateName>,
    Parameters(query): Parameters<BuildQuery>,
) -> Answer<Response> {
    let TemplateView { template, mut builds } = api.operations.template(name).await?;
    let admits = |list: &Option<String>, words: &[&str]| {
        list.as_ref().is_none_or(|list| {
            list.split(',').any(|it| words.iter().any(|word| word.eq_ignore_ascii_case(it.trim())))
        })
    };
    builds.retain(|build| {
        let TemplateBuild { status, tags, .. } = describe_build(&template, build);
        admits(&query.statuses, &[&status])
            && admits(&query.tags, &tags.iter().map(String::as_str).collect::<Vec<_>>())
    });
    let after = paging::after::<BuildId>(&query.next_token)?;
    let limit = paging::limit(query.limit.unwrap_or(DEFAULT_PAGE))?;
    let (page, next) =
        paging::newest_first(builds, |build| (build.created_at, build.id), after, limit);
    Ok(paging::page(page.iter().map(|build| describe_build(&template, build)).collect(), next))
}

/// Make one of the team's templates public or private; it needs the scope `operator`
#[utoipa::path(patch, path = "/v2/templates/{templateID}", request_body = ShareRequest, params(("templateID" = String, Path)),
    responses((status = 200, description = "The template as it is now", body = Template)),
)]
pub async fn share_template(
    api: Api,
    PathParameters(name): PathParameters<TemplateName>,
    Object(ShareRequest { public }): Object<ShareRequest>,
) -> Answer<Json<Template>> {
    api.operations.change_template(TemplateChange::Share { name: name.clone(), public }).await?;
    get_template(api, PathParameters(name)).await
}
