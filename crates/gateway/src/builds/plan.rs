//! What a build is to do, and its way through the cache.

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
use super::{Base, Job, Trouble, bases, trouble};

/// A disk costs only what is written to it, and the SDKs cannot ask for a size.
const IMAGE_DISK_MIB: u32 = 16_384;
/// Past this, the last snapshot is taken of a fresh boot, which has not read all that the steps did.
const MAX_LEFTOVER_MIB: u64 = 32;

pub struct Plan {
    pub base: Base,
    pub steps: Vec<PlannedStep>,
    pub start: Option<String>,
    pub ready: Option<String>,
    pub instructions: Option<Instructions>,
    pub proxies: BTreeMap<String, String>,
    /// Nothing is taken from the cache.
    pub force: bool,
    pub as_root: bool,
}

pub struct PlannedStep {
    pub step: Step,
    /// The hash of the archive that it takes.
    pub upload: Option<String>,
    pub force: bool,
    pub label: String,
}

/// A build under way.
struct Course<'a> {
    job: &'a Job,
    bench: &'a BuildSandbox<'a>,
    as_root: bool,
    proxies: BTreeMap<String, String>,
    force: bool,
    /// The state that the steps so far have made.
    at: SnapshotId,
    /// Of the sandbox on the bench, if it has taken a step.
    standing: Option<GuestState>,
}

impl Plan {
    pub(super) async fn carry_out<'a>(
        self,
        job: &'a Job,
        bench: &'a BuildSandbox<'a>,
    ) -> Result<BuildOutput, BuildFailure> {
        let failed = |step: &str, what: &str, Trouble(why)| BuildFailure {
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
        let mut course = Course {
            job,
            bench,
            as_root: self.as_root,
            proxies: self.proxies,
            force: self.force,
            at: SnapshotId([0; 16]),
            standing: None,
        };
        course.found(base).await.map_err(|why| failed("base", &heading, why))?;

        let count = self.steps.len();
        for (number, planned) in (1..).zip(self.steps) {
            let (step, label) = (format!("{number}"), planned.label.clone());
            job.log.begin(&step, &format!("[{number}/{count}] {label}"));
            course
                .step(planned)
                .await
                .map_err(|why| failed(&step, &format!("step {number} ({label})"), why))?;
        }
        job.log.begin("finalize", "Finishing");
        course
            .finish(Step::Finish {
                start: self.start,
                ready: self.ready,
                instructions: self.instructions,
            })
            .await
            .map_err(|why| failed("finalize", "finishing the template", why))
    }
}

impl Course<'_> {
    async fn found(&mut self, base: Base) -> Result<(), Trouble> {
        match base {
            Base::Template(name) => {
                self.at = self.job.derive(name, 0).await?;
                Ok(())
            }
            Base::Image(name, login) => {
                let (image, Manifest { digest, config, layers }) =
                    self.job.find_image(&name, &login).await?;
                let (image, layers) = (&image, &layers);
                let layer = |index| async move {
                    let stored = image.layer(&layers[index]).await.map_err(trouble)?;
                    decompressed(stored).await.map_err(trouble)
                };
                self.lay_image(&digest, layers.len(), layer, config).await
            }
            Base::Layers(hashes, config) => {
                let job = self.job;
                self.lay_image(&hashes, hashes.len(), |index| uploaded(job, &hashes[index]), config)
                    .await
            }
        }
    }

    /// In a guest of `base`, whose agent is in memory and needs nothing of the disk that it empties.
    async fn lay_image<F>(
        &mut self,
        identity: &(impl Serialize + Sync),
        layers: usize,
        layer: impl Fn(usize) -> F,
        config: ImageConfig,
    ) -> Result<(), Trouble>
    where
        F: Future<Output = Result<Archive, Trouble>>,
    {
        self.at = self.job.derive(TemplateName::base().into(), IMAGE_DISK_MIB).await?;
        let key = self.key(&(identity, &config, self.as_root))?;
        if self.recall(key).await? {
            self.job.log.say("cached");
            return Ok(());
        }
        self.take(Step::Wipe, None).await?;
        for index in 0..layers {
            self.job.log.say(&format!("layer {} of {layers}", index + 1));
            let taken = self.take(Step::Layer, Some(layer(index).await?)).await;
            taken.map_err(|Trouble(why)| Trouble(format!("layer {}: {why}", index + 1)))?;
        }
        self.take(Step::Adopt(config), None).await?;
        self.save(key, Contents::DiskOnly).await?;
        // Its agent remembers the roots that `base` trusted.
        self.leave().await;
        Ok(())
    }

    async fn step(
        &mut self,
        PlannedStep { step, upload, force, .. }: PlannedStep,
    ) -> Result<(), Trouble> {
        self.force |= force;
        let key = self.key(&(&step, &upload, self.as_root))?;
        if self.recall(key).await? {
            self.job.log.say("cached");
            return Ok(());
        }
        let archive = match &upload {
            Some(hash) => Some(uploaded(self.job, hash).await?),
            None => None,
        };
        self.take(step, archive).await?;
        self.save(key, Contents::DiskOnly).await
    }

    async fn finish(&mut self, finish: Step) -> Result<BuildOutput, Trouble> {
        let wanted_mib = u64::from(self.job.build_options.free_disk_mib);
        let key = self.key(&(&finish, wanted_mib, self.as_root))?;
        if !self.recall(key).await? {
            let GuestState { free_disk_mib, .. } = self.take(finish, None).await?;
            if free_disk_mib < wanted_mib {
                return Err(Trouble(format!(
                    "its disk has only {free_disk_mib} MiB free; ask for more, or for a size"
                )));
            }
            self.save(key, Contents::DiskOnly).await?;
        }
        let (quiet, key) = (self.at, self.key(&Step::Arm)?);
        if !self.recall(key).await? {
            self.take(Step::Arm, None).await?;
            self.save(key, Contents::DiskOnly).await?;
        }
        let (cold, key) = (self.at, self.key(&Step::Launch)?);
        if self.recall(key).await? {
            self.job.log.say("cached");
        } else {
            if self
                .standing
                .is_some_and(|it| it.needs_boot || it.used_memory_mib > MAX_LEFTOVER_MIB)
            {
                self.leave().await;
            }
            self.take(Step::Launch, None).await?;
            self.save(key, Contents::Everything).await?;
        }
        // With nothing running in it, the next build can start from its memory, and share that too.
        let is_quiet = match self.standing {
            Some(standing) if !standing.serves => self.remember_quiet().await.map(|()| true)?,
            Some(_) => false,
            None => self.job.workshop.operations.cached(self.key(&"quiet")?).await?.is_some(),
        };
        Ok(BuildOutput { warm: self.at, cold, quiet: if is_quiet { self.at } else { quiet } })
    }

    async fn remember_quiet(&self) -> Result<(), Trouble> {
        let change = TemplateChange::Cache { key: self.key(&"quiet")?, item: Item::Step(self.at) };
        Ok(self.job.workshop.operations.change_template(change).await?)
    }

    fn key(&self, step: &(impl Serialize + ?Sized)) -> Result<CacheKey, Trouble> {
        bases::key(self.at, step)
    }

    /// Goes on from the cache, if that has the step.
    async fn recall(&mut self, key: CacheKey) -> Result<bool, Trouble> {
        let cached =
            if self.force { None } else { self.job.workshop.operations.cached(key).await? };
        let Some(Item::Step(snapshot)) = cached else { return Ok(false) };
        self.leave().await;
        self.at = snapshot;
        Ok(true)
    }

    async fn take(&mut self, step: Step, archive: Option<Archive>) -> Result<GuestState, Trouble> {
        let request = Request { step, as_root: self.as_root, proxies: self.proxies.clone() };
        Ok(*self.standing.insert(self.bench.take(self.at, &request, archive).await?))
    }

    async fn save(&mut self, key: CacheKey, contents: Contents) -> Result<(), Trouble> {
        self.at = self.bench.save(self.at, key, contents).await?;
        Ok(())
    }

    async fn leave(&mut self) {
        self.bench.clear().await;
        self.standing = None;
    }
}

async fn uploaded(job: &Job, hash: &str) -> Result<Archive, Trouble> {
    let blob = job.workshop.operations.uploaded(hash).await?;
    let blob = blob.ok_or_else(|| Trouble(format!("its files, {hash}, have not been uploaded")))?;
    let stored = job.access.store.read_blob(blob, 0..blob.bytes).map_err(io::Error::other);
    decompressed(StreamReader::new(stored)).await.map_err(trouble)
}
