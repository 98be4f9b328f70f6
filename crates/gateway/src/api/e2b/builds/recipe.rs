//! A build's base and steps as the SDKs send them, checked and made into a [`Plan`].

use std::collections::BTreeMap;

use forkyard_agent_protocol::build::{ImageConfig, Instructions, Step};
use forkyard_agent_protocol::envd::ProcessConfig;
use forkyard_model::check_env;
use forkyard_model::limits::MAX_BUILD_STEPS;
use forkyard_registry::{Login, MAX_LAYERS};
use serde::Deserialize;
use utoipa::ToSchema;

use crate::api::e2b::uploads::Hash;
use crate::api::fields::Hidden;
use crate::builds::{Base, Plan, PlannedStep};

const MAX_LABEL_CHARS: usize = 200;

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
    /// It is running in every sandbox of the template. `/sbin/init` boots the disk's own init. With
    /// `dockerfile`, an empty one takes away the one that would be inherited.
    start_cmd: Option<String>,
    /// It is run until it succeeds, before the last snapshot.
    ready_cmd: Option<String>,
    /// Take nothing from the cache.
    force: Option<bool>,
    /// Begin as the image's user and in its folder, or else as root in `/`, and copy files as root.
    dockerfile: Option<bool>,
    /// OCI's `Entrypoint`, `Shell` and `OnBuild`, for Dockerfiles that start from this template.
    #[schema(value_type = Option<Object>)]
    instructions: Option<Instructions>,
    /// Variables for every command, such as `HTTP_PROXY`. They are not stored, and rerun no step.
    #[schema(value_type = Option<BTreeMap<String, String>>, write_only)]
    proxies: Option<Hidden<BTreeMap<String, String>>>,
}

/// It has one of `fromImage` and `fromTemplate`.
#[derive(Deserialize, ToSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct BaseRequest {
    from_image: Option<String>,
    from_image_registry: Option<RegistryLogin>,
    from_template: Option<String>,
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
    /// OCI's `Env`, `User`, `WorkingDir`, `Entrypoint`, `Shell` and `OnBuild`.
    #[schema(value_type = Option<Object>)]
    config: Option<ImageConfig>,
}

#[derive(Deserialize, ToSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct BuildStep {
    /// `RUN` (a line for bash, and a user), `EXEC` (a program and its arguments), `COPY` (source,
    /// destination, owner, mode), `UNPACK` (destination, owner), `ENV` or `ARG` (names and values),
    /// `USER`, `WORKDIR`.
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
            ("UNPACK", [destination] | [destination, _]) => {
                Step::Unpack { destination: destination.clone(), owner: given(1) }
            }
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

impl BaseRequest {
    pub fn base(self) -> Result<Base, String> {
        self.base_with(None)
    }

    fn base_with(self, layers: Option<Layers>) -> Result<Base, String> {
        let login = match self.from_image_registry {
            None => Login::Anonymous,
            Some(RegistryLogin::Registry { username, password }) => Login::Basic(username, password.0),
            Some(RegistryLogin::Gcp { service_account_json }) => Login::Basic("_json_key".into(), service_account_json.0),
            Some(RegistryLogin::Aws {}) => return Err("AWS keys are not supported; log in as `AWS`, with the password from `aws ecr get-login-password`".into()),
        };
        Ok(match (self.from_image, self.from_template, layers) {
            (Some(image), None, None) => Base::image(image, login),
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
        })
    }
}

impl BuildStart {
    pub fn plan(self) -> Result<Plan, String> {
        let Self { from_image, from_image_registry, from_template, .. } = self;
        let base = BaseRequest { from_image, from_image_registry, from_template }
            .base_with(self.from_layers)?;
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
        let as_root = self.dockerfile == Some(true);
        let is_given = |line: &String| !line.trim().is_empty();
        let start = self.start_cmd.filter(|line| is_given(line) || (as_root && line.is_empty()));
        let proxies = self.proxies.map(|it| it.0).unwrap_or_default();
        check_env(&proxies).map_err(|error| format!("proxies: {error}"))?;
        Ok(Plan {
            base,
            steps: steps.collect::<Result<_, _>>()?,
            start,
            ready: self.ready_cmd.filter(is_given),
            instructions: self.instructions,
            proxies,
            force: self.force == Some(true),
            as_root,
        })
    }
}
