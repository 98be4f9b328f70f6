//! A team's templates, and the files that it uploads for their builds.

use std::time::{Duration, SystemTime};

use forkyard_catalog::{
    Build, BuildBase, BuildFailure, BuildState, Item, Rejection, TemplateChange,
};
use forkyard_encryption::Purpose;
use forkyard_model::limits::MAX_REASON_CHARS;
use forkyard_model::{Blob, BuildId, CacheKey, SnapshotName, TeamName, TemplateName, UnixMillis};
use forkyard_rpc::ControlError;
use forkyard_rpc::control::{
    ChangeTemplate, GetBuild, GetBuildBase, GetCached, ListTemplates, TemplateView,
};
use tokio::io::AsyncBufRead;

use super::{Operations, Outcome, failed_write};
use crate::tokens::TokenOwner;

const TICKET: &str = "forkyard upload ticket v1";
/// How long a client has to begin its upload.
const TICKET_LASTS: Duration = Duration::from_secs(3600);

/// A client names an upload by a hash of its own, which cannot be checked, so the key is
/// valid for that team alone.
fn key_of_upload(hash: &str) -> CacheKey {
    CacheKey::of(&[b"upload", hash.as_bytes()])
}

impl Operations {
    pub async fn change_template(&self, change: TemplateChange) -> Outcome<()> {
        self.commit_template(change).await.map_err(failed_write)
    }

    pub async fn commit_template(&self, change: TemplateChange) -> Result<(), ControlError> {
        self.control.change_template(ChangeTemplate { team: self.team.clone(), change }).await
    }

    /// Seals a failure's message for the catalog, because the message quotes the step that failed.
    pub async fn seal_failure(&self, build: BuildId, failure: BuildFailure) -> BuildFailure {
        let text = failure.message.chars().take(MAX_REASON_CHARS).collect();
        let sealed = self.sealing.seal_text(Purpose::BuildFailure(build), text).await;
        let (message, sealed_message) = sealed.unwrap_or_else(|why| (why.to_string(), None));
        BuildFailure { step: failure.step, message, sealed_message }
    }

    pub fn open_failure(&self, build: BuildId, failure: &BuildFailure) -> String {
        let BuildFailure { message, sealed_message, .. } = failure;
        self.sealing.open_text(
            Purpose::BuildFailure(build),
            message.clone(),
            sealed_message.as_ref(),
        )
    }

    pub async fn templates(&self) -> Outcome<Vec<TemplateView>> {
        Ok(self.control.templates(ListTemplates { team: self.team.clone(), called: None }).await?)
    }

    /// Finds a template of the team's own, or else a public one.
    pub async fn template(&self, name: TemplateName) -> Outcome<TemplateView> {
        let one = ListTemplates { team: self.team.clone(), called: Some(name.clone()) };
        Ok(self
            .control
            .templates(one)
            .await?
            .pop()
            .ok_or(Rejection::NotFound(format!("template {name}")))?)
    }

    pub async fn build(&self, template: &TemplateName, id: BuildId) -> Outcome<Build> {
        let mut build = self.control.build(GetBuild { team: self.team.clone(), id }).await?;
        if let BuildState::Failed(failure) = &mut build.state {
            failure.message = self.open_failure(id, failure);
        }
        Ok(Some(build)
            .filter(|it| it.template == *template)
            .ok_or(Rejection::NotFound(format!("build {id}")))?)
    }

    pub async fn build_base(&self, name: SnapshotName) -> Outcome<BuildBase> {
        Ok(self.control.build_base(GetBuildBase { team: self.team.clone(), name }).await?)
    }

    /// Looks in the team's build cache. An item that is found is kept for longer.
    pub async fn cached(&self, key: CacheKey) -> Outcome<Option<Item>> {
        let Some(item) = self.control.cached(GetCached { team: self.team.clone(), key }).await?
        else {
            return Ok(None);
        };
        match self.commit_template(TemplateChange::Cache { key, item }).await {
            Err(ControlError::Rejected(_)) => Ok(None),
            touched => touched.map(|()| Some(item)).map_err(Into::into),
        }
    }

    pub async fn uploaded(&self, hash: &str) -> Outcome<Option<Blob>> {
        Ok(match self.cached(key_of_upload(hash)).await? {
            Some(Item::Upload(blob)) => Some(blob),
            _ => None,
        })
    }

    /// Signs a ticket with which anyone may make that one upload, for `TICKET_LASTS`.
    pub fn ticket_for(&self, hash: &str) -> String {
        let UnixMillis(until) = UnixMillis::from(SystemTime::now()) + TICKET_LASTS;
        self.tokens.sign(
            TICKET,
            &self.team,
            &format!("{}~{until}", key_of_upload(hash)),
            self.token_owner,
        )
    }

    pub fn upload_of(&self, ticket: &str) -> Option<(TeamName, CacheKey, TokenOwner)> {
        let (team, payload, token_owner) = self.tokens.verify(TICKET, ticket)?;
        let (key, until) = payload.split_once('~')?;
        (UnixMillis(until.parse().ok()?) > SystemTime::now().into()).then_some((
            team,
            key.parse().ok()?,
            token_owner,
        ))
    }

    pub async fn upload(
        &self,
        key: CacheKey,
        source: impl AsyncBufRead + Send + Unpin,
    ) -> Outcome<()> {
        let cache = |blob: Option<Blob>| async move {
            let empty = || {
                ControlError::Rejected(Rejection::Invalid(
                    "the upload is empty; send a tar archive".into(),
                ))
            };
            self.commit_template(TemplateChange::Cache {
                key,
                item: Item::Upload(blob.ok_or_else(empty)?),
            })
            .await
        };
        Ok(self.access().await?.upload(source, cache).await?)
    }
}
