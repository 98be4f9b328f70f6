//! The S3 key that the environment gave. A pager outlives the restart that brings its worker a new
//! one, and would lose its guests when the old one was revoked, so it can be handed the new.

use std::sync::Arc;

use object_store::CredentialProvider;
pub use object_store::aws::AwsCredential as AccessKey;
use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey};
use parking_lot::RwLock;

use crate::Location;

/// Like the environment that it overrides, it is the whole process's.
static REPLACEMENT: RwLock<Option<Arc<AccessKey>>> = RwLock::new(None);

/// For the next request of each store that was opened with a key.
pub fn replace_key(key: AccessKey) {
    *REPLACEMENT.write() = Some(key.into());
}

impl Location {
    /// `None` unless it is an S3 bucket, and the environment holds the key itself.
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
