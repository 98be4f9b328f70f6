//! A build's plan, and its execution. A step that the cache has is skipped.

use std::collections::BTreeMap;
use std::io;

use forkyard_agent_protocol::build::{GuestState, ImageConfig, Instructions, Request, Step};
use forkyard_catalog::{BuildFailure, BuildOutput, Item, TemplateChange};
use forkyard_model::{CacheKey, Contents, SnapshotId, TemplateName};
use forkyard_registry::{Manifest, decompressed};
use futures::TryStreamExt;
use serde::Serialize;
use tokio_util::io::StreamReader;

use super::sandbox::{Archive, BuildSandbox};
use super::{Base, Job, StepError, cache_key, step_error};

/// The size of a disk that is made from an image. It is generous, since a disk costs only what is
/// written to it, and the SDKs cannot ask for a size.
const IMAGE_DISK_MIB: u32 = 16_384;
/// If the steps have left more memory than this in use, the last snapshot is taken of a fresh boot,
/// which has not read all that the steps did.
const MAX_LEFTOVER_MIB: u64 = 32;

pub struct Plan {
    pub base: Base,
    pub steps: Vec<PlannedStep>,
    pub start: Option<String>,
    pub ready: Option<String>,
    pub instructions: Option<Instructions>,
    pub proxies: BTreeMap<String, String>,
    /// Whether to run every step, even if it is cached.
    pub force: bool,
    pub as_root: bool,
}

pub struct PlannedStep {
    pub step: Step,
    /// The hash of the uploaded archive that the step reads.
    pub upload: Option<String>,
    pub force: bool,
    pub label: String,
}

/// A plan that is being executed.
struct Execution<'a> {
    job: &'a Job,
    builder: &'a BuildSandbox<'a>,
    as_root: bool,
    proxies: BTreeMap<String, String>,
    force: bool,
    /// The snapshot that the steps so far have made.
    at: SnapshotId,
    /// What the builder's guest last reported, if the builder has run a step.
    guest_state: Option<GuestState>,
}

impl Plan {
    pub(super) async fn execute<'a>(
        self,
        job: &'a Job,
        builder: &'a BuildSandbox<'a>,
    ) -> Result<BuildOutput, BuildFailure> {
        let failed = |step: &str, what: &str, StepError(why)| BuildFailure {
            step: Some(step.to_owned()),
            message: format!("{what} failed: {why}"),
            sealed_message: None,
        };
        let base = self.base;
        let heading = match &base {
            Base::Template(name) => format!("FROM {name}"),
            Base::Image(name, _) => format!("FROM {name}"),
            Base::Layers(layers, _) if layers.is_empty() => "FROM scratch".into(),
            Base::Layers(layers, _) => format!("FROM {} uploaded layers", layers.len()),
        };
        job.log.begin("base", &heading);
        let mut execution = Execution {
            job,
            builder,
            as_root: self.as_root,
            proxies: self.proxies,
            force: self.force,
            at: SnapshotId([0; 16]),
            guest_state: None,
        };
        execution.start_from(base).await.map_err(|why| failed("base", &heading, why))?;

        let count = self.steps.len();
        for (number, planned) in (1..).zip(self.steps) {
            let step = format!("{number}");
            let label = planned.label.clone();
            job.log.begin(&step, &format!("[{number}/{count}] {label}"));
            execution
                .step(planned)
                .await
                .map_err(|why| failed(&step, &format!("step {number} ({label})"), why))?;
        }
        job.log.begin("finalize", "Finishing");
        execution
            .finish(Step::Finish {
                start: self.start,
                ready: self.ready,
                instructions: self.instructions,
            })
            .await
            .map_err(|why| failed("finalize", "finishing the template", why))
    }
}

impl Execution<'_> {
    async fn start_from(&mut self, base: Base) -> Result<(), StepError> {
        match base {
            Base::Template(name) => {
                self.at = self.job.derive(name, 0).await?;
                Ok(())
            }
            Base::Image(name, login) => {
                let (image, Manifest { digest, config, layers }) =
                    self.job.find_image(&name, &login).await?;
                let image = &image;
                let layers = &layers;
                let layer = |index| async move {
                    let stored = image.layer(&layers[index]).await.map_err(step_error)?;
                    decompressed(stored).await.map_err(step_error)
                };
                self.unpack_image(&digest, layers.len(), layer, config).await
            }
            Base::Layers(hashes, config) => {
                let job = self.job;
                self.unpack_image(
                    &hashes,
                    hashes.len(),
                    |index| uploaded(job, &hashes[index]),
                    config,
                )
                .await
            }
        }
    }

    /// Unpacks an image's layers in a guest of the template `base`. That guest's agent is in
    /// memory, and needs nothing from the disk that it empties.
    async fn unpack_image<F>(
        &mut self,
        identity: &(impl Serialize + Sync),
        layers: usize,
        layer: impl Fn(usize) -> F,
        config: ImageConfig,
    ) -> Result<(), StepError>
    where
        F: Future<Output = Result<Archive, StepError>>,
    {
        self.at = self.job.derive(TemplateName::base().into(), IMAGE_DISK_MIB).await?;
        let key = self.key(&(identity, &config, self.as_root))?;
        if self.try_cache(key).await? {
            self.job.log.info("cached");
            return Ok(());
        }
        self.run_step(Step::Wipe, None).await?;
        for index in 0..layers {
            self.job.log.info(&format!("layer {} of {layers}", index + 1));
            let outcome = self.run_step(Step::Layer, Some(layer(index).await?)).await;
            outcome.map_err(|StepError(why)| StepError(format!("layer {}: {why}", index + 1)))?;
        }
        self.run_step(Step::Adopt(config), None).await?;
        self.save(key, Contents::DiskOnly).await?;
        // This sandbox is not used again, since its agent remembers the roots that `base` trusted.
        self.discard_sandbox().await;
        Ok(())
    }

    async fn step(
        &mut self,
        PlannedStep { step, upload, force, .. }: PlannedStep,
    ) -> Result<(), StepError> {
        self.force |= force;
        let key = self.key(&(&step, &upload, self.as_root))?;
        if self.try_cache(key).await? {
            self.job.log.info("cached");
            return Ok(());
        }
        let archive = match &upload {
            Some(hash) => Some(uploaded(self.job, hash).await?),
            None => None,
        };
        self.run_step(step, archive).await?;
        self.save(key, Contents::DiskOnly).await
    }

    async fn finish(&mut self, finish: Step) -> Result<BuildOutput, StepError> {
        let wanted_mib = u64::from(self.job.build_options.free_disk_mib);
        let key = self.key(&(&finish, wanted_mib, self.as_root))?;
        if !self.try_cache(key).await? {
            let GuestState { free_disk_mib, .. } = self.run_step(finish, None).await?;
            if free_disk_mib < wanted_mib {
                return Err(StepError(format!(
                    "its disk has only {free_disk_mib} MiB free; ask for more, or for a size"
                )));
            }
            self.save(key, Contents::DiskOnly).await?;
        }
        let quiet = self.at;
        let key = self.key(&Step::Arm)?;
        if !self.try_cache(key).await? {
            self.run_step(Step::Arm, None).await?;
            self.save(key, Contents::DiskOnly).await?;
        }
        let cold = self.at;
        let key = self.key(&Step::Launch)?;
        if self.try_cache(key).await? {
            self.job.log.info("cached");
        } else {
            if self
                .guest_state
                .is_some_and(|it| it.needs_boot || it.used_memory_mib > MAX_LEFTOVER_MIB)
            {
                self.discard_sandbox().await;
            }
            self.run_step(Step::Launch, None).await?;
            self.save(key, Contents::Everything).await?;
        }
        // If nothing runs in the template, the next build can start from its memory, and share that
        // too.
        let is_quiet = match self.guest_state {
            Some(guest_state) if !guest_state.serves => self.cache_quiet().await.map(|()| true)?,
            Some(_) => false,
            None => self.job.services.operations.cached(self.key(&"quiet")?).await?.is_some(),
        };
        Ok(BuildOutput { warm: self.at, cold, quiet: if is_quiet { self.at } else { quiet } })
    }

    async fn cache_quiet(&self) -> Result<(), StepError> {
        let change = TemplateChange::Cache { key: self.key(&"quiet")?, item: Item::Step(self.at) };
        Ok(self.job.services.operations.change_template(change).await?)
    }

    fn key(&self, step: &(impl Serialize + ?Sized)) -> Result<CacheKey, StepError> {
        cache_key::of_step(self.at, step)
    }

    /// Advances to the step's cached snapshot, and returns whether there was one.
    async fn try_cache(&mut self, key: CacheKey) -> Result<bool, StepError> {
        let cached =
            if self.force { None } else { self.job.services.operations.cached(key).await? };
        let Some(Item::Step(snapshot)) = cached else { return Ok(false) };
        self.discard_sandbox().await;
        self.at = snapshot;
        Ok(true)
    }

    async fn run_step(
        &mut self,
        step: Step,
        archive: Option<Archive>,
    ) -> Result<GuestState, StepError> {
        let request = Request { step, as_root: self.as_root, proxies: self.proxies.clone() };
        Ok(*self.guest_state.insert(self.builder.run_step(self.at, &request, archive).await?))
    }

    async fn save(&mut self, key: CacheKey, contents: Contents) -> Result<(), StepError> {
        self.at = self.builder.save(self.at, key, contents).await?;
        Ok(())
    }

    async fn discard_sandbox(&mut self) {
        self.builder.clear().await;
        self.guest_state = None;
    }
}

async fn uploaded(job: &Job, hash: &str) -> Result<Archive, StepError> {
    let blob = job.services.operations.uploaded(hash).await?;
    let blob =
        blob.ok_or_else(|| StepError(format!("its files, {hash}, have not been uploaded")))?;
    let stored = job.access.store.read_blob(blob, 0..blob.bytes).map_err(io::Error::other);
    decompressed(StreamReader::new(stored)).await.map_err(step_error)
}
