//! The gateway's sealing keys, and which of them the region has chosen.
//!
//! The task that runs [`Sealing::follow`] is the only writer of the choice, which it learns from
//! control. Nothing is encrypted until the choice is known and this gateway has the chosen key. The
//! state is in memory, so a gateway that restarts asks again.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use forkyard_encryption::{Keys, Purpose};
use forkyard_model::{Sealed, TeamName};
use forkyard_rpc::{ControlError, Leader};
use forkyard_store::Keyring;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

const RETRY_AFTER: Duration = Duration::from_millis(200);

/// How long a request waits for a gateway that has just started to learn the region's choice.
const CHOICE_WITHIN: Duration = Duration::from_secs(12);

const UNREADABLE: &str = "(sealed under a key that this gateway lacks)";

pub struct Sealing {
    pub keys: Keys,
    pub objects: Arc<Keyring>,
    /// `None` until control has answered. An error says why this gateway must encrypt nothing.
    status: watch::Sender<Option<Result<(), String>>>,
}

#[derive(Debug, thiserror::Error)]
#[error("this gateway cannot encrypt: {0}")]
pub struct CannotEncrypt(String);

impl Sealing {
    pub fn new(keys: Keys) -> Self {
        let objects = Arc::new(Keyring::new(keys.for_objects(), None));
        Self { keys, objects, status: watch::Sender::new(None) }
    }

    pub async fn follow(self: Arc<Self>, control: Leader) -> Infallible {
        let ids: Vec<_> = self.keys.ids().collect();
        let mut choice = loop {
            match control.choice(ids.clone()).await {
                Ok(choice) => break choice,
                Err(ControlError::Rejected(why)) => self.set_status(Err(why.to_string())),
                Err(_) => {}
            }
            sleep(RETRY_AFTER).await;
        };
        loop {
            self.objects.follow(choice);
            let chosen = choice.map_or(Ok(()), |it| self.keys.choose(it.key));
            self.set_status(chosen.map_err(|error| error.to_string()));
            choice = control.next_choice(ids.clone(), choice).await;
        }
    }

    fn set_status(&self, status: Result<(), String>) {
        let before = self.status.send_replace(Some(status.clone()));
        if let Some(why) = status.as_ref().err().filter(|_| before.as_ref() != Some(&status)) {
            tracing::error!("{why}");
        }
    }

    pub fn readiness(&self) -> Result<(), String> {
        let unknown = || Err("no leader has told it which key the region encrypts with".into());
        self.status.borrow().clone().unwrap_or_else(unknown)
    }

    /// Waits until the region's choice is known. Call this before anything is encrypted.
    pub async fn ready(&self) -> Result<(), CannotEncrypt> {
        _ = timeout(CHOICE_WITHIN, self.status.subscribe().wait_for(Option::is_some)).await;
        self.readiness().map_err(CannotEncrypt)
    }

    /// Returns what the catalog stores for a command's `text`. A region that does not encrypt
    /// stores the text itself; any other stores an empty text and the sealed one. `place` has a
    /// random id, so the value does not need to be bound to a team.
    pub async fn seal_text(
        &self,
        place: Purpose<'_>,
        text: String,
    ) -> Result<(String, Option<Sealed>), CannotEncrypt> {
        self.ready().await?;
        if self.objects.encryption().is_none() {
            return Ok((text, None));
        }
        let sealed = self.keys.seal(&TeamName::default(), place, &text);
        Ok((String::new(), Some(sealed.map_err(|error| CannotEncrypt(error.to_string()))?)))
    }

    /// Opens what [`Self::seal_text`] returned. The text is only for display, so a value that
    /// cannot be opened gives a placeholder and no error.
    pub fn open_text(&self, place: Purpose, text: String, sealed: Option<&Sealed>) -> String {
        let Some(sealed) = sealed else { return text };
        self.keys.open(&TeamName::default(), place, sealed).unwrap_or_else(|_| UNREADABLE.into())
    }
}
