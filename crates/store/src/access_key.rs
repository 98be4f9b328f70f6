//! The S3 key that the environment gave. A pager outlives the restart that brings its worker a new
//! one, and would lose its guests when the old one was revoked, so the key can be replaced while
//! the process runs.

use std::sync::Arc;

use object_store::CredentialProvider;
pub use object_store::aws::AwsCredential as AccessKey;
use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey};
use parking_lot::RwLock;

use crate::Location;

/// The replacement is for the whole process, like the environment that it overrides.
static REPLACEMENT: RwLock<Option<Arc<AccessKey>>> = RwLock::new(None);

/// Replaces the key, from the next request on, in each store that was opened with one.
pub fn replace_key(key: AccessKey) {
    *REPLACEMENT.write() = Some(key.into());
}

impl Location {
    /// The key to this store. There is none unless the store is an S3 bucket and the environment
    /// has the key itself.
    pub fn key(&self) -> Option<AccessKey> {
        key_in(&self.s3_settings()?)
    }
}

fn key_in(settings: &AmazonS3Builder) -> Option<AccessKey> {
    Some(AccessKey {
        key_id: settings.get_config_value(&AmazonS3ConfigKey::AccessKeyId)?,
        secret_key: settings.get_config_value(&AmazonS3ConfigKey::SecretAccessKey)?,
        token: settings.get_config_value(&AmazonS3ConfigKey::Token),
    })
}

pub(crate) fn replaceable(settings: AmazonS3Builder) -> AmazonS3Builder {
    match key_in(&settings) {
        Some(key) => settings.with_credentials(Arc::new(UntilReplaced(key.into()))),
        None => settings,
    }
}

#[derive(Debug)]
struct UntilReplaced(Arc<AccessKey>);

#[async_trait::async_trait]
impl CredentialProvider for UntilReplaced {
    type Credential = AccessKey;

    async fn get_credential(&self) -> object_store::Result<Arc<AccessKey>> {
        Ok(REPLACEMENT.read().as_ref().unwrap_or(&self.0).clone())
    }
}
