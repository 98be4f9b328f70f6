//! Builds a template, in ordinary sandboxes of its team.
//!
//! The gateway that is asked to start a build runs it, under a lease in the catalog. Each step's
//! disk is a snapshot, which is cached under a key made of the snapshot before it and the step
//! itself. The template changes in one commit at the end, so a build that fails, or whose gateway
//! dies, leaves the template as it was.

mod bases;
mod cache_key;
pub mod log;
mod plan;
mod sandbox;
pub mod variants;

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

pub use bases::{Base, describe};
use forkyard_catalog::{BUILD_LEASE, Build, BuildFailure, BuildOptions, TemplateChange};
use forkyard_model::BuildId;
use forkyard_model::limits::MAX_BUILD_TIME;
use forkyard_rpc::ControlError;
use forkyard_volume::Access;
use log::Log;
pub use plan::{Plan, PlannedStep};
use tokio::time::{Instant, sleep, timeout};
use tracing::Instrument;

use crate::api_error::ApiError;
use crate::operations::{Operations, Outcome};
use crate::proxy::Proxy;

const RENEW_EVERY: Duration = BUILD_LEASE.checked_div(6).unwrap();

/// The parts of the gateway that a build uses.
pub struct BuildRunner {
    pub operations: Arc<Operations>,
    pub proxy: Arc<Proxy>,
    pub registries: Arc<forkyard_registry::Config>,
}

struct Job {
    services: BuildRunner,
    access: Access,
    /// The build's id, which is nil in a job that only describes a template.
    build: BuildId,
    build_options: BuildOptions,
    runner: u64,
    log: Log,
}

/// Starts a build in the background. Returns once this gateway has the build's lease.
pub async fn start(services: BuildRunner, build: Build, plan: Plan) -> Outcome<()> {
    let job = Job::new(services, build.id, build.build_options).await?;
    let run = TemplateChange::Run { build: job.build, runner: job.runner, log: None };
    job.services.operations.change_template(run).await?;
    let span = tracing::info_span!("build", id = %build.id, template = %build.template);
    tokio::spawn(job.run(plan).instrument(span));
    Ok(())
}

impl Job {
    async fn new(
        services: BuildRunner,
        build: BuildId,
        build_options: BuildOptions,
    ) -> Outcome<Self> {
        let access = services.operations.access().await?;
        Ok(Self {
            services,
            access,
            build,
            build_options,
            runner: rand::random(),
            log: Log::default(),
        })
    }

    fn builder(&self) -> sandbox::BuildSandbox<'_> {
        let BuildRunner { operations, proxy, .. } = &self.services;
        sandbox::BuildSandbox::new(operations, proxy, self.build, &self.log)
    }

    async fn run(self, plan: Plan) {
        let builder = self.builder();
        let outcome = tokio::select! {
            outcome = timeout(MAX_BUILD_TIME, plan.execute(&self, &builder)) => outcome.unwrap_or_else(|_| {
                let message = format!("the build took over {} hours", MAX_BUILD_TIME.as_secs() / 3600);
                Err(BuildFailure { step: None, message, sealed_message: None })
            }),
            Err(why) = self.report() => Err(BuildFailure { step: None, message: why.to_string(), sealed_message: None }),
            never = builder.keep_alive() => match never {},
        };
        builder.clear().await;
        match &outcome {
            Ok(_) => self.log.info("The template is ready"),
            Err(failure) => self.log.fail(&failure.message),
        }
        tracing::info!(is_ready = outcome.is_ok(), "ended");

        let build = self.build;
        let runner = self.runner;
        let (whole, lines) = self.log.since(0);
        let outcome = match outcome {
            Err(failure) => Err(self.services.operations.seal_failure(build, failure).await),
            ready => ready,
        };
        let end = |log| {
            self.services.operations.commit_template(TemplateChange::End {
                build,
                runner,
                outcome: outcome.clone(),
                log,
            })
        };
        // If the log cannot be stored, the build ends without it: the template matters more.
        if self.access.upload(&whole[..], |blob| end(blob.zip(Some(lines)))).await.is_err()
            && let Err(error) = end(None).await
        {
            tracing::warn!(%error, "cannot record the end of a build");
        }
    }

    /// Stores the log as it grows, and renews the lease. Returns only if this gateway has lost the
    /// build.
    async fn report(&self) -> Result<Infallible, ControlError> {
        let build = self.build;
        let runner = self.runner;
        let mut stored = 0;
        let renew = |log| {
            self.services.operations.commit_template(TemplateChange::Run { build, runner, log })
        };
        let began = Instant::now();
        let mut renewed = Instant::now();
        loop {
            sleep(log::store_every(began.elapsed())).await;
            let (piece, lines) = self.log.since(stored);
            let mut reported = None;
            if lines > 0 {
                let upload = self.access.upload(&piece[..], |blob| renew(blob.zip(Some(lines))));
                reported = timeout(RENEW_EVERY, upload).await.ok().and_then(Result::ok);
                stored += reported.map_or(0, |()| lines);
            }
            if reported.is_none() && renewed.elapsed() >= RENEW_EVERY {
                reported = match renew(None).await {
                    Err(ControlError::Unavailable { .. }) => None,
                    outcome => Some(outcome?),
                };
            }
            renewed = reported.map_or(renewed, |()| Instant::now());
        }
    }
}

/// Why a step failed, in words for the build's user.
struct StepError(String);

impl<E: Into<ApiError>> From<E> for StepError {
    fn from(error: E) -> Self {
        Self(error.into().message().to_owned())
    }
}

fn step_error(error: impl std::error::Error + 'static) -> StepError {
    StepError(forkyard_rpc::chain(&error))
}
