//! Creates a sandbox at any size, and first makes the template's variant of that size if need be.
//!
//! A variant is the last step of a build alone: the template's disk boots in a builder of the new
//! size, its servers start, and the builder is saved. The catalog gives one gateway the lease to do
//! that, and every other create asks again until the variant is there. If that gateway dies, its
//! lease runs out and another create takes over.

use std::sync::Arc;
use std::time::Duration;

use forkyard_agent_protocol::build::{Request, Step};
use forkyard_catalog::{
    BuildFailure, MissingVariant, Rejection, Shortage, TemplateChange, VariantState,
};
use forkyard_model::{BuildId, Contents, Size, SnapshotId, SnapshotName};
use forkyard_rpc::ControlError;
use forkyard_rpc::trace::carried;
use tokio::time::{Instant, sleep, timeout};

use super::log::Log;
use super::sandbox::BuildSandbox;
use super::{RENEW_EVERY, StepError};
use crate::operations::{CreateOptions, OperationError, Operations, Outcome, Started};
use crate::proxy::Proxy;

/// How long the making of a variant may take. It covers a boot, a ready command and an upload.
const MAX_VARIANT_TIME: Duration = Duration::from_secs(20 * 60);
const ASK_EVERY: Duration = Duration::from_millis(250);
/// How often one create makes its variant, which a rebuild or a prune may take away before it is used.
const MAX_ATTEMPTS: usize = 3;

pub async fn create(
    operations: &Arc<Operations>,
    proxy: &Arc<Proxy>,
    new: CreateOptions,
) -> Outcome<Started> {
    if new.size == Size::default() {
        return operations.create(new).await;
    }
    let give_up = Instant::now() + MAX_VARIANT_TIME;
    let mut attempts = 0;
    loop {
        let outcome = operations.create(new.clone()).await;
        let rejection = outcome.as_ref().err().and_then(OperationError::rejection);
        let Some(Rejection::NoVariant(missing)) = rejection else { return outcome };
        match &missing.state {
            Some(VariantState::Failed { build, failure, .. }) => {
                let why = operations.open_failure(*build, failure);
                let message =
                    format!("template {} did not start at that size: {why}", new.template);
                return Err(Rejection::NotCaptured(message).into());
            }
            Some(_) if Instant::now() < give_up => sleep(ASK_EVERY).await,
            None if attempts < MAX_ATTEMPTS => {
                attempts += 1;
                let maker = Maker {
                    operations: operations.clone(),
                    proxy: proxy.clone(),
                    from: new.template.clone(),
                    missing: MissingVariant::clone(missing),
                    build: uuid::Builder::from_random_bytes(rand::random()).into_uuid(),
                };
                // The work has a task of its own, so that a client which times out finds the
                // variant when it asks again.
                tokio::spawn(carried(maker.run())).await??;
            }
            _ => return outcome,
        }
    }
}

struct Maker {
    operations: Arc<Operations>,
    proxy: Arc<Proxy>,
    from: SnapshotName,
    missing: MissingVariant,
    build: BuildId,
}

impl Maker {
    /// Succeeds if the create should ask control again, which then has the variant or its failure.
    async fn run(self) -> Outcome<()> {
        match self.lease().await {
            Err(ControlError::Rejected(Rejection::Conflict(_))) => return Ok(()),
            leased => leased?,
        }
        let log = Log::default();
        let builder = BuildSandbox::new(&self.operations, &self.proxy, self.build, &log);
        let made = tokio::select! {
            made = timeout(MAX_VARIANT_TIME, self.boot_and_save(&builder)) => made.unwrap_or_else(|_| {
                Ok(Err(StepError(format!("it took over {} minutes", MAX_VARIANT_TIME.as_secs() / 60))))
            }).map(Some),
            () = self.renew_until_lost() => Ok(None),
            never = builder.keep_alive() => match never {},
        };
        // The builder ends first, so that the creates which wait have its room and its quota.
        builder.clear().await;
        let Self { operations, missing: MissingVariant { id, .. }, build, from, .. } = &self;
        let outcome = match &made {
            Ok(Some(Ok(snapshot))) => Some(Ok(*snapshot)),
            Ok(Some(Err(StepError(message)))) => {
                let message = message.clone();
                let failure = BuildFailure { step: None, message, sealed_message: None };
                Some(Err(operations.seal_failure(*build, failure).await))
            }
            Ok(None) | Err(_) => None,
        };
        let is_ready = matches!(outcome, Some(Ok(_)));
        tracing::info!(template = %from, variant = %id, is_ready, "the making of a variant ended");
        let end = TemplateChange::EndVariant { id: *id, build: *build, outcome };
        operations.commit_template(end).await?;
        made.map(drop)
    }

    async fn lease(&self) -> Result<(), ControlError> {
        let from = self.from.clone();
        let make = TemplateChange::MakeVariant { from, id: self.missing.id, build: self.build };
        self.operations.commit_template(make).await
    }

    async fn renew_until_lost(&self) {
        loop {
            sleep(RENEW_EVERY).await;
            if let Err(ControlError::Rejected(_)) = self.lease().await {
                return;
            }
        }
    }

    /// The inner error is the template's failure to start at this size, which every create that
    /// waits is told. The outer error, such as a full region, is for this create alone.
    async fn boot_and_save(
        &self,
        builder: &BuildSandbox<'_>,
    ) -> Outcome<Result<SnapshotId, StepError>> {
        let MissingVariant { id, is_built, .. } = self.missing;
        let size = Size {
            vcpus: Some(id.shape.vcpus),
            memory_mib: Some(id.shape.memory_mib),
            disk_mib: Some(id.shape.disk_mib),
            may_boot: true,
        };
        let sandbox = match builder.create(id.source, size).await {
            Ok(sandbox) => sandbox,
            Err(error) => return template_failure(error).map(Err),
        };
        // `base` has no start command, and any step would give it the `/run` of a built template.
        let launch = Request { step: Step::Launch, as_root: false, proxies: [].into() };
        if is_built && let Err(failure) = builder.run_step(id.source, &launch, None).await {
            return Ok(Err(failure));
        }
        builder.snapshot(sandbox, Contents::Everything).await.map(Ok)
    }
}

/// Returns a builder's failure to start as the template's, unless the region is to blame.
fn template_failure(error: OperationError) -> Outcome<StepError> {
    match error {
        OperationError::NotStarted { reason, .. } if Shortage::explains(&reason) => {
            Err(Rejection::NoCapacity(reason).into())
        }
        OperationError::NotStarted { reason, .. } => Ok(StepError(reason)),
        error => Err(error),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_workers_refusal_is_not_blamed_on_the_template() {
        let judge = |reason: &str| {
            let id = "s1".parse().unwrap();
            template_failure(OperationError::NotStarted { id, reason: reason.into() })
        };
        let busy = Shortage::Disk.reason(&"w".parse().unwrap(), "free some space");
        let error = judge(&busy).err().unwrap();
        assert_eq!(error.rejection(), Some(&Rejection::NoCapacity(busy)));
        assert_eq!(judge("the guest halted").unwrap().0, "the guest halted");
    }
}
