//! What a build starts from: a template or an image, and what a Dockerfile inherits from it.
//!
//! Learning what is inherited costs a sandbox or a pull, so the result is kept in the team's cache,
//! under the template's snapshot or the image's digest.

use std::time::Duration;

use forkyard_agent_protocol::build::{ImageConfig, REVISION};
use forkyard_catalog::{BuildBase, BuildOptions, Item, TemplateChange};
use forkyard_model::limits::TEMPLATE_DISK_MIB;
use forkyard_model::{BuildId, CacheKey, Shape, SnapshotId, SnapshotName, TemplateName};
use forkyard_registry::{Image, Login, Manifest};
use futures::TryStreamExt;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::time::timeout;
use tracing::Instrument;

use super::sandbox::BuildSandbox;
use super::{BuildRunner, Job, StepError, cache_key, step_error};
use crate::api_error::ApiError;

/// The image that the SDKs start from when their user names none.
const SDK_DEFAULT_IMAGE: &str = "e2bdev/base";
const DESCRIBE_WITHIN: Duration = Duration::from_secs(300);

pub enum Base {
    Template(SnapshotName),
    Image(String, Login),
    /// An image that the client uploaded: the hashes of its layers, lowest first.
    Layers(Vec<String>, ImageConfig),
}

impl Base {
    pub fn image(name: String, login: Login) -> Self {
        match name.trim() {
            "scratch" => Self::Layers(Vec::new(), ImageConfig::default()),
            it if it.trim_end_matches(":latest") == SDK_DEFAULT_IMAGE => {
                Self::Template(TemplateName::base().into())
            }
            _ => Self::Image(name, login),
        }
    }
}

/// Returns a base's configuration and, for a registry's image, a name that is pinned to its digest.
pub async fn describe(
    services: BuildRunner,
    base: Base,
) -> Result<(ImageConfig, Option<String>), ApiError> {
    let job = Job::new(services, BuildId::nil(), BuildOptions::default()).await?;
    // The work has a task of its own, so that a client which hangs up leaves no sandbox behind.
    let task = async move {
        let builder = job.builder();
        let described = timeout(DESCRIBE_WITHIN, job.describe(&builder, base)).await;
        builder.clear().await;
        described.map_err(step_error)?
    };
    let described = tokio::spawn(task.in_current_span()).await.map_err(step_error).flatten();
    described.map_err(|StepError(why)| ApiError::bad_request(why))
}

impl Job {
    async fn describe(
        &self,
        builder: &BuildSandbox<'_>,
        base: Base,
    ) -> Result<(ImageConfig, Option<String>), StepError> {
        Ok(match base {
            Base::Layers(_, config) => (config, None),
            Base::Image(name, login) => {
                let (image, manifest) = self.find_image(&name, &login).await?;
                (manifest.config, Some(image.pinned_name()))
            }
            Base::Template(name) if name == TemplateName::base().into() => Default::default(),
            Base::Template(name) => {
                let at = self.derive(name, 0).await?;
                (
                    self.cached_or(cache_key::of_step(at, "description")?, builder.config(at))
                        .await?,
                    None,
                )
            }
        })
    }

    pub(super) async fn find_image(
        &self,
        name: &str,
        login: &Login,
    ) -> Result<(Image, Manifest), StepError> {
        let image =
            Image::find(&self.services.registries, name, login).await.map_err(step_error)?;
        let key = CacheKey::of(&[b"manifest", &REVISION.to_le_bytes(), image.digest.as_bytes()]);
        let manifest =
            self.cached_or(key, async { image.manifest().await.map_err(step_error) }).await?;
        Ok((image, manifest))
    }

    /// Returns the team's own copy of a template, in the shape that the build wants.
    pub(super) async fn derive(
        &self,
        from: SnapshotName,
        least_disk_mib: u32,
    ) -> Result<SnapshotId, StepError> {
        let operations = &self.services.operations;
        let found = operations.build_base(from.clone()).await?;
        let to = BuildBase {
            shape: shape_for(&self.build_options, found.shape, least_disk_mib),
            ..found
        };
        let key = cache_key::of_step(to.snapshot, &to)?;
        if let Some(Item::Step(copy)) = operations.cached(key).await? {
            return Ok(copy);
        }
        let copy = SnapshotId(rand::random());
        operations.change_template(TemplateChange::Derive { key, from, to, copy }).await?;
        Ok(copy)
    }

    /// Returns what the cache has under `key`, or else awaits `compute` and caches its result.
    async fn cached_or<T: Serialize + DeserializeOwned>(
        &self,
        key: CacheKey,
        compute: impl Future<Output = Result<T, StepError>>,
    ) -> Result<T, StepError> {
        let operations = &self.services.operations;
        if let Some(Item::Upload(blob)) = operations.cached(key).await? {
            let pieces = self.access.store.read_blob(blob, 0..blob.bytes).map_ok(Vec::from);
            let json = pieces.try_concat().await.map_err(step_error)?;
            return serde_json::from_slice(&json).map_err(step_error);
        }
        let found = compute.await?;
        operations.upload(key, &serde_json::to_vec(&found).map_err(step_error)?[..]).await?;
        Ok(found)
    }
}

fn shape_for(build_options: &BuildOptions, from: Shape, least_disk_mib: u32) -> Shape {
    let disk_mib = from
        .disk_mib
        .max(least_disk_mib)
        .saturating_add(build_options.free_disk_mib.next_multiple_of(1024));
    Shape {
        vcpus: build_options.vcpus.unwrap_or(from.vcpus),
        memory_mib: build_options.memory_mib.unwrap_or(from.memory_mib),
        disk_mib: build_options.disk_mib.unwrap_or(disk_mib.min(*TEMPLATE_DISK_MIB.end())),
    }
}
