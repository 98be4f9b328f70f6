//! Asks for a template's build, starts it, and follows it.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;

use axum::Json;
use forkyard_catalog::{Build, BuildState, TemplateChange, Wish};
use forkyard_guest::build::{ImageConfig, Step};
use forkyard_guest::envd::ProcessConfig;
use forkyard_model::limits::{BASE_MEMORY_MIB, BASE_VCPUS, MAX_BUILD_STEPS, TEMPLATE_DISK_MIB};
use forkyard_model::{SnapshotName, Tag, TemplateName, check_env};
use forkyard_registry::{Login, MAX_LAYERS};
use http::StatusCode;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::answers::Time;
use super::extract::{Object, Parameters, Within};
use super::fields::{Hidden, refuse_any};
use super::templates::{status_of, tags_of};
use super::uploads::Hash;
use super::{Answer, Api};
use crate::api_error::ApiError;
use crate::builds::{self, Base, Plan, PlannedStep, Workshop, log};
use crate::operations::OperationError;

const MAX_LABEL_CHARS: usize = 200;
const MAX_LOG_PAGE: usize = 10_000;

#[derive(Deserialize, ToSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct BuildRequest {
    /// `name` or `name:tag`.
    #[serde(alias = "alias")]
    name: String,
    /// They move to this build when it succeeds. With none at all, it gets `default`.
    tags: Option<Vec<String>>,
    /// This and the sizes are those of what it starts from unless given.
    cpu_count: Option<u32>,
    #[serde(rename = "memoryMB")]
    memory_mb: Option<u32>,
    /// For an image, 16,384 unless given. It cannot shrink.
    #[serde(rename = "diskSizeMB")]
    disk_size_mb: Option<u32>,
    /// Added to the disk, unless that has a size. The build fails if less is left.
    min_free_disk_mb: Option<u32>,
    /// Must be absent, or `cpuCount`.
    max_cpu_count: Option<u32>,
    /// Must be absent, or `memoryMB`.
    #[serde(rename = "maxMemoryMB")]
    max_memory_mb: Option<u32>,
}

#[derive(Serialize, ToSchema)]
pub struct BuildTicket {
    /// Its name.
    #[serde(rename = "templateID")]
    template_id: String,
    #[serde(rename = "buildID")]
    build_id: String,
    public: bool,
    names: Vec<String>,
    aliases: Vec<String>,
    tags: Vec<String>,
}

/// Ask for a build, which waits until it is started
#[utoipa::path(post, path = "/v3/templates", request_body = BuildRequest,
    responses((status = 202, description = "It is waiting", body = BuildTicket)),
)]
pub async fn request_build(
    api: Api,
    Object(request): Object<BuildRequest>,
) -> Answer<(StatusCode, Json<BuildTicket>)> {
    let fixed = "a sandbox has the size of its template";
    refuse_any([
        (
            "maxCpuCount",
            request.max_cpu_count.is_some_and(|max| Some(max) != request.cpu_count),
            fixed,
        ),
        (
            "maxMemoryMB",
            request.max_memory_mb.is_some_and(|max| Some(max) != request.memory_mb),
            fixed,
        ),
    ])?;
    let named = request.name.parse().and_then(|name: SnapshotName| name.split());
    let (name, tag) = named.map_err(|error| {
        ApiError::bad_request(format_args!("name must be `name` or `name:tag`: {error}"))
    })?;
    let mut tags: BTreeSet<_> =
        tags_of(request.tags.unwrap_or_default())?.into_iter().chain(tag).collect();
    tags.extend(tags.is_empty().then(Tag::default));
    let wish = Wish {
        vcpus: in_range("cpuCount", request.cpu_count, BASE_VCPUS)?,
        memory_mib: in_range("memoryMB", request.memory_mb, BASE_MEMORY_MIB)?
            .map(|mib| mib.next_multiple_of(2)),
        disk_mib: in_range("diskSizeMB", request.disk_size_mb, TEMPLATE_DISK_MIB)?,
        free_disk_mib: in_range(
            "minFreeDiskMb",
            request.min_free_disk_mb,
            0..=*TEMPLATE_DISK_MIB.end(),
        )?
        .unwrap_or(0),
        tags,
    };
    // Here, before a client uploads anything.
    api.operations.access().await?;
    let (build, tags) = (
        uuid::Builder::from_random_bytes(rand::random()).into_uuid(),
        wish.tags.iter().map(Tag::to_string).collect(),
    );
    api.operations
        .change_template(TemplateChange::Request { build, name: name.clone(), wish })
        .await?;
    let (public, names) =
        (api.operations.template(name.clone()).await?.template.public, vec![name.to_string()]);
    let ticket = BuildTicket {
        template_id: name.to_string(),
        build_id: build.to_string(),
        public,
        aliases: names.clone(),
        names,
        tags,
    };
    Ok((StatusCode::ACCEPTED, Json(ticket)))
}

fn in_range(field: &str, value: Option<u32>, range: RangeInclusive<u32>) -> Answer<Option<u32>> {
    match value {
        Some(value) if !range.contains(&value) => Err(ApiError::bad_request(format_args!(
            "{field} of {value} is out of range: use {} to {}",
            range.start(),
            range.end()
        ))),
        _ => Ok(value),
    }
}

/// It has one of `fromImage`, `fromTemplate` and `fromLayers`.
#[derive(Deserialize, ToSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct BuildStart {
    /// With no registry in it, Docker Hub's. `e2bdev/base` is `base`.
    from_image: Option<String>,
    from_image_registry: Option<RegistryLogin>,
    from_template: Option<String>,
    from_layers: Option<Layers>,
    steps: Option<Vec<BuildStep>>,
    /// It is running in every sandbox of the template. `/sbin/init` boots the disk's own init.
    start_cmd: Option<String>,
    /// It is run until it succeeds, before the last snapshot.
    ready_cmd: Option<String>,
    /// Take nothing from the cache.
    force: Option<bool>,
    /// Begin as the image's user and in its folder, or else as root in `/`, and copy files as root.
    dockerfile: Option<bool>,
}

#[derive(Deserialize, ToSchema)]
#[serde(tag = "type", rename_all = "lowercase", rename_all_fields = "camelCase")]
enum RegistryLogin {
    Registry {
        username: String,
        #[schema(value_type = String, write_only)]
        password: Hidden<String>,
    },
    Gcp {
        #[schema(value_type = String, write_only)]
        service_account_json: Hidden<String>,
    },
    /// Refused.
    Aws {},
}

/// An image whose layers have been uploaded.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct Layers {
    /// Lowest first.
    #[schema(value_type = Vec<String>)]
    hashes: Vec<Hash>,
    /// OCI's `Env`, `User` and `WorkingDir`.
    #[schema(value_type = Option<Object>)]
    config: Option<ImageConfig>,
}

#[derive(Deserialize, ToSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct BuildStep {
    /// `RUN` (a line for bash, and a user), `EXEC` (a program and its arguments), `COPY` (source,
    /// destination, owner, mode), `UNPACK` (destination), `ENV` or `ARG` (names and values), `USER`, `WORKDIR`.
    r#type: String,
    args: Option<Vec<String>>,
    /// For `COPY` and `UNPACK`.
    #[schema(value_type = Option<String>)]
    files_hash: Option<Hash>,
    /// Take neither it nor any after it from the cache.
    force: Option<bool>,
    /// What the log and a failure call it.
    label: Option<String>,
    /// It concerns the client alone.
    #[serde(rename = "forceUpload")]
    _force_upload: Option<bool>,
}

impl BuildStep {
    fn planned(self) -> Result<PlannedStep, String> {
        let (kind, args) = (self.r#type.trim().to_ascii_uppercase(), self.args.unwrap_or_default());
        let given = |at: usize| args.get(at).filter(|it| !it.is_empty()).cloned();
        let pairs = || {
            let (pairs, []) = args.as_chunks() else {
                return Err("each name needs a value".to_owned());
            };
            let pairs: Vec<_> = pairs
                .iter()
                .map(|[name, value]: &[String; 2]| (name.clone(), value.clone()))
                .collect();
            check_env(&pairs.iter().cloned().collect())
                .map(|()| pairs)
                .map_err(|error| error.to_string())
        };
        let step = match (kind.as_str(), &args[..]) {
            ("RUN", [line] | [line, _]) => {
                let ProcessConfig { cmd, args, .. } = ProcessConfig::shell(line);
                Step::Run { arguments: [vec![cmd], args].concat(), user: given(1) }
            }
            ("EXEC", [_, ..]) => Step::Run { arguments: args.clone(), user: None },
            ("COPY", [source, destination, rest @ ..]) if rest.len() <= 2 => {
                let octal = |mode: String| {
                    u32::from_str_radix(&mode, 8)
                        .ok()
                        .filter(|it| *it <= 0o7777)
                        .ok_or(format!("{mode:?} is not a mode in octal"))
                };
                Step::Copy {
                    source: source.clone(),
                    destination: destination.clone(),
                    owner: given(2),
                    mode: given(3).map(octal).transpose()?,
                }
            }
            ("UNPACK", [destination]) => Step::Unpack { destination: destination.clone() },
            ("ENV", _) => Step::Env(pairs()?),
            ("ARG", _) => Step::Arg(pairs()?),
            ("USER", [user]) if !user.trim().is_empty() => Step::User(user.trim().to_owned()),
            ("WORKDIR", [folder]) => Step::Workdir(folder.clone()),
            _ => {
                return Err(format!(
                    "{kind:.20} with {} arguments is not supported; see /openapi.json",
                    args.len()
                ));
            }
        };
        if matches!(step, Step::Copy { .. } | Step::Unpack { .. }) != self.files_hash.is_some() {
            return Err("COPY and UNPACK, and no others, need a filesHash".into());
        }
        // A variable's value may be a secret, and the log is not sealed.
        let shown =
            args.iter().step_by(if matches!(step, Step::Env(_) | Step::Arg(_)) { 2 } else { 1 });
        let label =
            self.label.unwrap_or_else(|| shown.fold(kind, |label, word| label + " " + word));
        let label = label
            .split_whitespace()
            .collect::<Vec<_>>()
            .join(" ")
            .chars()
            .take(MAX_LABEL_CHARS)
            .collect();
        Ok(PlannedStep {
            step,
            upload: self.files_hash.map(String::from),
            force: self.force == Some(true),
            label,
        })
    }
}

impl BuildStart {
    fn plan(self) -> Result<Plan, String> {
        let login = match self.from_image_registry {
            None => Login::Anonymous,
            Some(RegistryLogin::Registry { username, password }) => Login::Basic(username, password.0),
            Some(RegistryLogin::Gcp { service_account_json }) => Login::Basic("_json_key".into(), service_account_json.0),
            Some(RegistryLogin::Aws {}) => return Err("AWS keys are not supported; log in as `AWS`, with the password from `aws ecr get-login-password`".into()),
        };
        let base = match (self.from_image, self.from_template, self.from_layers) {
            (Some(image), None, None) if image.trim() == "scratch" => {
                Base::Layers(Vec::new(), ImageConfig::default())
            }
            (Some(image), None, None) => Base::Image(image, login),
            (None, Some(name), None) => {
                Base::Template(name.parse().map_err(|error| format!("fromTemplate: {error}"))?)
            }
            (None, None, Some(Layers { hashes, config })) if hashes.len() <= MAX_LAYERS => {
                Base::Layers(
                    hashes.into_iter().map(String::from).collect(),
                    config.unwrap_or_default(),
                )
            }
            _ => {
                return Err(format!(
                    "give one of fromImage, fromTemplate and fromLayers, of at most {MAX_LAYERS} layers"
                ));
            }
        };
        let steps = self.steps.unwrap_or_default();
        if steps.len() > MAX_BUILD_STEPS {
            return Err(format!(
                "a build has at most {MAX_BUILD_STEPS} steps, not {}; join some",
                steps.len()
            ));
        }
        let steps = (1..).zip(steps).map(|(number, step): (u32, _)| {
            step.planned().map_err(|why| format!("step {number}: {why}"))
        });
        let [start, ready] =
            [self.start_cmd, self.ready_cmd].map(|line| line.filter(|it| !it.trim().is_empty()));
        Ok(Plan {
            base,
            steps: steps.collect::<Result<_, _>>()?,
            start,
            ready,
            force: self.force == Some(true),
            as_root: self.dockerfile == Some(true),
        })
    }
}

/// Start a build, once its files are uploaded
#[utoipa::path(post, path = "/v2/templates/{templateID}/builds/{buildID}", request_body = BuildStart,
    params(("templateID" = String, Path), ("buildID" = String, Path)),
    responses((status = 202, description = "It is running")),
)]
pub async fn start_build(
    api: Api,
    Within((name, id)): Within<(TemplateName, String)>,
    Object(request): Object<BuildStart>,
) -> Answer<StatusCode> {
    let build = find(&api, &name, &id).await?;
    let Api { operations, proxy, registries, .. } = api;
    builds::start(
        Workshop { operations, proxy, registries },
        build,
        request.plan().map_err(ApiError::bad_request)?,
    )
    .await?;
    Ok(StatusCode::ACCEPTED)
}

async fn find(api: &Api, name: &TemplateName, id: &str) -> Answer<Build> {
    let id = id.parse().map_err(|_| {
        ApiError::new(StatusCode::NOT_FOUND, "the build was not found: its id is a UUID")
    })?;
    Ok(api.operations.build(name, id).await?)
}

#[derive(Deserialize, IntoParams)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct StatusQuery {
    /// How many lines of its log to skip.
    logs_offset: Option<usize>,
    /// Of lines; at most 10,000.
    limit: Option<usize>,
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct BuildStatus {
    #[serde(rename = "templateID")]
    template_id: String,
    #[serde(rename = "buildID")]
    build_id: String,
    /// `waiting`, `building`, `ready` or `error`.
    status: &'static str,
    /// The text of `logEntries`.
    logs: Vec<String>,
    log_entries: Vec<LogEntry>,
    #[serde(skip_serializing_if = "Option::is_none")]
    reason: Option<Reason>,
}

#[derive(Serialize, ToSchema)]
struct LogEntry {
    timestamp: Time,
    message: String,
    /// `info` or `error`.
    level: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    step: Option<String>,
}

#[derive(Serialize, ToSchema)]
struct Reason {
    message: String,
    /// `base`, a step's number from 1, or `finalize`.
    #[serde(skip_serializing_if = "Option::is_none")]
    step: Option<String>,
}

/// Follow a build
#[utoipa::path(get, path = "/templates/{templateID}/builds/{buildID}/status",
    params(("templateID" = String, Path), ("buildID" = String, Path), StatusQuery),
    responses((status = 200, description = "How far it is, and its log", body = BuildStatus)),
)]
pub async fn get_build_status(
    api: Api,
    Within((name, id)): Within<(TemplateName, String)>,
    Parameters(query): Parameters<StatusQuery>,
) -> Answer<Json<BuildStatus>> {
    let (build, store) = (find(&api, &name, &id).await?, api.operations.access().await?.store);
    let most = query.limit.map_or(MAX_LOG_PAGE, |limit| limit.min(MAX_LOG_PAGE));
    let lines = match log::read(&store, &build.log, query.logs_offset.unwrap_or(0), most).await {
        // The SDKs give up at the first error, and the lines come with a later answer.
        Err(_) if build.is_open() => Vec::new(),
        lines => lines.map_err(OperationError::Store)?,
    };
    let entry = |log::Line { at, text, step, is_error }| LogEntry {
        timestamp: Time::of(at),
        message: text,
        level: if is_error { "error" } else { "info" },
        step,
    };
    Ok(Json(BuildStatus {
        template_id: name.to_string(),
        build_id: build.id.to_string(),
        status: status_of(&build),
        logs: lines.iter().map(|line| line.text.clone()).collect(),
        log_entries: lines.into_iter().map(entry).collect(),
        reason: match build.state {
            BuildState::Failed(failure) => {
                Some(Reason { message: failure.message, step: failure.step })
            }
            _ => None,
        },
    }))
}
