//! What a build starts from, and the steps that it runs.

use std::collections::BTreeMap;

use forkyard_agent_protocol::build::{ImageConfig, Instructions};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{Hidden, UploadHash};

/// Give exactly one of `fromImage`, `fromTemplate` and `fromLayers`.
#[derive(Default, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
#[schema(as = BuildStart)]
pub struct StartBuildRequest {
    /// An image whose name has no registry is Docker Hub's. `e2bdev/base` stands for the template
    /// `base`.
    pub from_image: Option<String>,
    pub from_image_registry: Option<RegistryLogin>,
    pub from_template: Option<String>,
    pub from_layers: Option<Layers>,
    pub steps: Option<Vec<BuildStep>>,
    /// This command is running in every sandbox of the template. `/sbin/init` boots the disk's own
    /// init. With `dockerfile`, an empty command removes the one that would be inherited.
    pub start_cmd: Option<String>,
    /// This command is run until it succeeds, before the last snapshot is taken.
    pub ready_cmd: Option<String>,
    /// With true, the build takes nothing from the cache.
    pub force: Option<bool>,
    /// With true, the steps begin as the image's user and in its folder, or else as root in `/`,
    /// and files are copied as root.
    pub dockerfile: Option<bool>,
    /// Dockerfiles that start from this template inherit these: OCI's `Entrypoint`, `Shell` and
    /// `OnBuild`.
    #[schema(value_type = Option<Object>)]
    pub instructions: Option<Instructions>,
    /// Every command gets these variables, such as `HTTP_PROXY`. They are not stored, and a change
    /// to them reruns no step.
    #[schema(value_type = Option<BTreeMap<String, String>>, write_only)]
    pub proxies: Option<Hidden<BTreeMap<String, String>>>,
}

/// Give exactly one of `fromImage` and `fromTemplate`.
#[derive(Default, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct BaseRequest {
    pub from_image: Option<String>,
    pub from_image_registry: Option<RegistryLogin>,
    pub from_template: Option<String>,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct BaseDescription {
    /// The configuration has OCI's `Env`, `User`, `WorkingDir`, `Entrypoint`, `Shell` and
    /// `OnBuild`.
    #[schema(value_type = Object)]
    pub config: ImageConfig,
    /// For a registry's image, this is its name with its digest. Give it to the build as
    /// `fromImage`.
    pub pinned_image: Option<String>,
}

#[derive(Clone, Serialize, Deserialize, ToSchema)]
#[serde(tag = "type", rename_all = "lowercase")]
pub enum RegistryLogin {
    Registry {
        username: String,
        #[schema(value_type = String, write_only)]
        password: Hidden<String>,
    },
    Gcp {
        #[serde(rename = "serviceAccountJson")]
        #[schema(value_type = String, write_only)]
        service_account_json: Hidden<String>,
    },
    /// AWS keys are refused. Log in as `AWS`, with the password from `aws ecr get-login-password`.
    Aws {},
}

/// An image whose layers have been uploaded.
#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Layers {
    /// The lowest layer comes first.
    #[schema(value_type = Vec<String>)]
    pub hashes: Vec<UploadHash>,
    /// The configuration has OCI's `Env`, `User`, `WorkingDir`, `Entrypoint`, `Shell` and
    /// `OnBuild`.
    #[schema(value_type = Option<Object>)]
    pub config: Option<ImageConfig>,
}

#[derive(Default, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct BuildStep {
    /// The type decides what `args` are: `RUN` (a line for bash, and a user), `EXEC` (a program and
    /// its arguments), `COPY` (source, destination, owner, mode), `UNPACK` (destination, owner),
    /// `ENV` or `ARG` (names and values), `USER` (a user) or `WORKDIR` (a folder).
    pub r#type: String,
    pub args: Option<Vec<String>>,
    /// A `COPY` or an `UNPACK` takes its files from the upload with this hash.
    #[schema(value_type = Option<String>)]
    pub files_hash: Option<UploadHash>,
    /// With true, neither this step nor any after it is taken from the cache.
    pub force: Option<bool>,
    /// The log and a failure call the step by this label.
    pub label: Option<String>,
    /// The server ignores this field, which concerns the client alone.
    pub force_upload: Option<bool>,
}
