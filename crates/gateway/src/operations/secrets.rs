//! A team's secrets. A value is sealed here, and no operation opens one.

use std::collections::BTreeMap;
use std::time::SystemTime;

use forkyard_catalog::{Rejection, SECRET_ID_PREFIX, Secret};
use forkyard_encryption::{Placeholder, Purpose};
use forkyard_model::limits::MAX_SECRET_BYTES;
use forkyard_model::{Sealed, SecretId, SecretName, SecretRef, UnixMillis};
use forkyard_rpc::control::{DeleteSecret, ListSecrets, SecretPage};

use super::{OperationError, Operations, Outcome, failed_write};

// E2B's own bounds on a secret's metadata.
const MAX_PAIRS: usize = 32;
const MAX_KEY_BYTES: usize = 128;
const MAX_VALUE_BYTES: usize = 1024;
const MAX_METADATA_BYTES: usize = 8192;

type Metadata = BTreeMap<String, String>;

pub struct NewSecret {
    pub name: SecretName,
    pub value: String,
    pub metadata: Metadata,
    pub is_randomized: bool,
}

impl Operations {
    pub async fn create_secret(&self, new: NewSecret) -> Outcome<Secret> {
        let NewSecret { name, value, metadata, is_randomized } = new;
        self.sealing.ready().await?;
        let named = Placeholder::named(&name);
        if name.as_str().starts_with(SECRET_ID_PREFIX) || named.is_randomized() {
            let cause = "would be read as an id or a randomized placeholder; choose another name";
            return Err(Rejection::Invalid(format!("{name} {cause}")).into());
        }
        let placeholder = if is_randomized { Placeholder::random() } else { named };
        let reference = placeholder.reference();
        let now = UnixMillis::from(SystemTime::now());
        let seal = || {
            self.sealing.keys.seal(
                &self.team,
                Purpose::Placeholder(reference),
                &placeholder.to_string(),
            )
        };
        self.put_secret(Secret {
            team: self.team.clone(),
            name,
            id: SecretId(rand::random()),
            reference,
            placeholder: is_randomized.then(seal).transpose()?,
            value: self.seal_secret(reference, &value)?,
            version: 1,
            metadata,
            created_at: now,
            updated_at: now,
        })
        .await
    }

    /// Sets a secret's value. The whole secret is sealed anew, which moves it to the newest sealing key.
    pub async fn update_secret(
        &self,
        name_or_id: SecretName,
        value: &str,
        metadata: Option<Metadata>,
    ) -> Outcome<Secret> {
        let old = self.secret(name_or_id).await?;
        let place = Purpose::Placeholder(old.reference);
        let reseal = |it| {
            self.sealing.keys.seal(
                &self.team,
                place,
                &self.sealing.keys.open(&self.team, place, it)?,
            )
        };
        self.put_secret(Secret {
            placeholder: old.placeholder.as_ref().map(reseal).transpose()?,
            value: self.seal_secret(old.reference, value)?,
            version: old.version.saturating_add(1),
            metadata: metadata.unwrap_or_else(|| old.metadata.clone()),
            updated_at: SystemTime::now().into(),
            ..old.clone()
        })
        .await
    }

    pub async fn delete_secret(&self, name_or_id: SecretName) -> Outcome<()> {
        let Secret { team, id, .. } = self.secret(name_or_id).await?;
        self.control.delete_secret(DeleteSecret { team, id }).await.map_err(failed_write)
    }

    /// Finds a secret by its name or id.
    pub async fn secret(&self, name_or_id: SecretName) -> Outcome<Secret> {
        let team = self.team.clone();
        let one = ListSecrets { team, called: Some(name_or_id.clone()), after: None, limit: 1 };
        self.control
            .secrets(one)
            .await?
            .secrets
            .pop()
            .ok_or(OperationError::UnknownSecret(name_or_id))
    }

    pub async fn secrets(
        &self,
        after: Option<(UnixMillis, SecretId)>,
        limit: usize,
    ) -> Outcome<SecretPage> {
        let page = ListSecrets { team: self.team.clone(), called: None, after, limit };
        Ok(self.control.secrets(page).await?)
    }

    /// The text that stands for a secret in a header rule.
    pub fn placeholder_of(&self, secret: &Secret) -> Outcome<String> {
        Ok(match &secret.placeholder {
            Some(it) => {
                self.sealing.keys.open(&self.team, Purpose::Placeholder(secret.reference), it)?
            }
            None => Placeholder::named(&secret.name).to_string(),
        })
    }

    async fn put_secret(&self, secret: Secret) -> Outcome<Secret> {
        check_metadata(&secret.metadata)?;
        self.control.put_secret(secret.clone()).await.map_err(failed_write)?;
        Ok(secret)
    }

    /// A value is only ever sent in a header, where the blanks around it mean nothing.
    fn seal_secret(&self, secret: SecretRef, value: &str) -> Outcome<Sealed> {
        let value = value.trim();
        let cause = if !(1..=MAX_SECRET_BYTES).contains(&value.len()) {
            format!("a secret has 1 to {MAX_SECRET_BYTES} bytes, not {}", value.len())
        } else if value.chars().any(|c| c.is_ascii_control() && c != '\t') {
            "a secret is sent in a header, so it cannot hold a line break or another control \
             character; encode it first"
                .to_owned()
        } else {
            return Ok(self.sealing.keys.seal(&self.team, Purpose::Secret(secret), value)?);
        };
        Err(Rejection::Invalid(cause).into())
    }
}

fn check_metadata(metadata: &Metadata) -> Result<(), Rejection> {
    let mut sizes = metadata.iter().map(|(key, value)| (key.len(), value.len()));
    let bytes: usize = sizes.clone().map(|(key, value)| key + value).sum();
    let is_long = sizes.any(|(key, value)| key > MAX_KEY_BYTES || value > MAX_VALUE_BYTES);
    if metadata.len() > MAX_PAIRS || is_long || bytes > MAX_METADATA_BYTES {
        return Err(Rejection::Invalid(format!(
            "a secret's metadata has at most {MAX_PAIRS} entries, {MAX_KEY_BYTES} bytes in a key, \
             {MAX_VALUE_BYTES} in a value, and {MAX_METADATA_BYTES} in all"
        )));
    }
    Ok(())
}
