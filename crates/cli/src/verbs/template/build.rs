//! `template build`.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use forkyard_api_types::{
    BuildRequest, BuildStatus, Hidden, RegistryLogin, RequestedBuild, StartBuildRequest,
};
use forkyard_base_image::{STOCK, Stock};
use forkyard_model::{BuildId, SnapshotName, Tag, TemplateName};
use serde::Serialize;
use tokio::runtime::Handle;
use tokio::task::spawn_blocking;

use super::base::Base;
use crate::client::Api;

use crate::options::{Shared, pair};
use crate::recipe::{self, Recipe, SavedImage};
use crate::terminal::{Progress, note};

const ASK_EVERY: Duration = Duration::from_millis(300);
const PASSWORD: &str = "FORKYARD_REGISTRY_PASSWORD";

#[derive(clap::Args)]
pub struct Build {
    /// NAME or NAME:TAG. Alone, one of the stock templates: agent, browser, code-interpreter, postgres-16
    name: SnapshotName,
    /// A folder with a Dockerfile, and the files that it copies
    context: Option<PathBuf>,
    /// The Dockerfile [default: CONTEXT/Dockerfile]
    #[arg(short, long, value_name = "PATH")]
    file: Option<PathBuf>,
    /// Start from this image or template, in place of a Dockerfile's FROM
    #[arg(long, value_name = "IMAGE")]
    from: Option<String>,
    /// Start from the image in this OCI or `docker save` archive
    #[arg(long, value_name = "PATH", conflicts_with = "from")]
    archive: Option<PathBuf>,
    /// Log in to the registry as this user, with the password in FORKYARD_REGISTRY_PASSWORD
    #[arg(long, value_name = "NAME")]
    username: Option<String>,
    /// Give a Dockerfile's ARG a value
    #[arg(long, value_name = "KEY=VALUE", value_parser = pair)]
    build_arg: Vec<(String, String)>,
    /// One more tag [default: default]
    #[arg(short, long)]
    tag: Vec<Tag>,
    /// Its processors [default: those of what it starts from]
    #[arg(long, value_name = "N")]
    cpus: Option<u32>,
    /// Its memory [default: that of what it starts from]
    #[arg(long, value_name = "MIB")]
    memory_mib: Option<u32>,
    /// Its disk [default: that of its template, or 16384 for an image]
    #[arg(long, value_name = "MIB")]
    disk_mib: Option<u32>,
    /// A command that is running in every sandbox [default: ENTRYPOINT and CMD]
    #[arg(long, value_name = "COMMAND")]
    start: Option<String>,
    /// A command that succeeds once that is ready [default: HEALTHCHECK]
    #[arg(long, value_name = "COMMAND")]
    ready: Option<String>,
    /// Run every step again
    #[arg(long)]
    no_cache: bool,
    #[command(flatten)]
    shared: Shared,
}

/// What `--json` prints.
#[derive(Serialize)]
struct Built {
    #[serde(rename = "templateID")]
    template: TemplateName,
    #[serde(rename = "buildID")]
    build: BuildId,
}

impl Build {
    pub async fn run(mut self) -> Result<()> {
        let api = self.shared.api()?;
        let login = match &self.username {
            Some(username) => {
                let password = std::env::var(PASSWORD)
                    .with_context(|| format!("--username needs a password in {PASSWORD}"))?;
                Some(RegistryLogin::Registry {
                    username: username.clone(),
                    password: Hidden(password),
                })
            }
            None => None,
        };
        let (base, Recipe { steps, start, ready, instructions, proxies, uploads }) =
            self.recipe(api.clone(), login).await?;
        let request = BuildRequest {
            name: self.name.to_string(),
            tags: Some(self.tag.iter().map(Tag::to_string).collect()),
            cpu_count: self.cpus,
            memory_mb: self.memory_mib,
            disk_size_mb: self.disk_mib,
            ..BuildRequest::default()
        };
        let build = api.request_build(&request).await?;
        for upload in uploads {
            Progress::during("Uploading", api.upload(&build, upload)).await?;
        }
        let plan = StartBuildRequest {
            steps: Some(steps),
            start_cmd: self.start.or(start),
            ready_cmd: self.ready.or(ready),
            force: Some(self.no_cache),
            dockerfile: Some(true),
            instructions,
            proxies: (!proxies.is_empty()).then_some(Hidden(proxies)),
            ..base.into_request()
        };
        api.start_build(&build, &plan).await?;
        follow(&api, &build).await?;
        let built = Built { template: build.template_id, build: build.build_id };
        self.shared.report(&built, || format!("{}\n", self.name))
    }

    async fn recipe(&mut self, api: Api, login: Option<RegistryLogin>) -> Result<(Base, Recipe)> {
        let from = self.from.take();
        let archive = self.archive.take();
        let arguments = std::mem::take(&mut self.build_arg);
        let context = self.context.take().or(self.file.as_ref().map(|_| ".".into()));
        let mut stock = None;
        if context.is_none() && from.is_none() && archive.is_none() {
            let names = STOCK.map(|stock| stock.name).join(", ");
            let found = Stock::called(self.name.split()?.0.as_str()).with_context(|| {
                format!("{} is not a stock template ({names}); give a folder with a Dockerfile, --from or --archive", self.name)
            })?;
            self.cpus = self.cpus.or(Some(found.vcpus));
            self.memory_mib = self.memory_mib.or(Some(found.memory_mib));
            stock = Some(found);
        }
        let file = self.file.take();
        let runtime = Handle::current();
        let read = move || {
            let read_image = |path: PathBuf| {
                SavedImage::read(&path)
                    .with_context(|| format!("cannot read an image from {}", path.display()))
            };
            let saved = archive.map(read_image).transpose()?;
            let find = |name: &str| runtime.block_on(Base::called(&api, name, login.clone()));
            let mut base = match &from {
                Some(name) => Some(find(name)?),
                None => saved.as_ref().map(Base::saved),
            };
            let mut describe = |name: &str| {
                let found = base.take().map_or_else(|| find(name), Ok)?;
                runtime.block_on(base.insert(found).describe(&api))
            };
            let mut recipe = match (stock, context) {
                (Some(stock), _) => {
                    let folder = tempfile::tempdir()?;
                    stock.context(&forkyard_base_image::default_cache(), folder.path())?;
                    let context = recipe::Context::trusted(folder.path())?;
                    let file = folder.path().join("Dockerfile");
                    recipe::from_dockerfile(&context, &file, &arguments, &mut describe)?
                }
                (None, Some(folder)) => {
                    let file = file.unwrap_or(folder.join("Dockerfile"));
                    let context = recipe::Context::at(&folder, &file)?;
                    recipe::from_dockerfile(&context, &file, &arguments, &mut describe)?
                }
                (None, None) => {
                    ensure!(arguments.is_empty(), "--build-arg needs a Dockerfile");
                    Recipe::default()
                }
            };
            recipe.uploads.extend(saved.into_iter().flat_map(|image| image.layers));
            Ok((base.context("the Dockerfile has no FROM")?, recipe))
        };
        Progress::during(
            if stock.is_some() { "Getting its packages" } else { "Packing" },
            spawn_blocking(read),
        )
        .await?
    }
}

async fn follow(api: &Api, build: &RequestedBuild) -> Result<()> {
    let mut seen = 0;
    loop {
        let status = api
            .build_status(build, seen)
            .await
            .with_context(|| format!("cannot follow build {}, which may go on", build.build_id))?;
        let BuildStatus { status, logs, reason, .. } = status;
        let is_failure = |line: &String| reason.as_ref().is_some_and(|it| it.message == *line);
        logs.iter()
            .filter(|line| !is_failure(line))
            .for_each(|line| note(&line.replace('\t', "    ")));
        seen += logs.len();
        match (status.as_str(), reason) {
            ("waiting" | "building", _) => tokio::time::sleep(ASK_EVERY).await,
            _ if !logs.is_empty() => {}
            (_, Some(reason)) => bail!(reason.message),
            (_, None) => return Ok(()),
        }
    }
}
