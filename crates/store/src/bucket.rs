//! What `object_store` cannot do for an S3 bucket: create it, clear abandoned uploads, and tell
//! whether it keeps what is deleted.
//!
//! These calls are about the whole bucket, so a policy that is scoped to a prefix may forbid them.

use std::time::{Duration, SystemTime};

use aws_sdk_s3::config::timeout::TimeoutConfig;
use aws_sdk_s3::config::{BehaviorVersion, Credentials, Region};
use aws_sdk_s3::error::SdkError;
use aws_sdk_s3::primitives::DateTime;
use aws_sdk_s3::types::{BucketVersioningStatus, CreateBucketConfiguration};
use aws_sdk_s3::{Client, Config};
use object_store::aws::AmazonS3ConfigKey;
use url::Url;

use crate::location::custom_endpoint;
use crate::transport::is_true;
use crate::{Error, Location, retry};

const TIMEOUT: Duration = Duration::from_secs(10);

/// S3 refuses this region as a location constraint: it is what no constraint means.
const DEFAULT_REGION: &str = "us-east-1";

pub(crate) struct Bucket<'a> {
    location: &'a Location,
    client: Client,
    name: String,
    region: String,
}

impl<'a> Bucket<'a> {
    /// Connects to the bucket. Returns `None` for a store that is not S3, or whose endpoint does
    /// not show where its server is. Credentials can expire, so do not keep the result.
    pub async fn at(location: &'a Location) -> Result<Option<Self>, Error> {
        let Some(settings) = location.s3_settings() else { return Ok(None) };
        let setting = |key| settings.get_config_value(&key);
        let name = setting(AmazonS3ConfigKey::Bucket).unwrap_or_default();
        let region = setting(AmazonS3ConfigKey::Region).unwrap_or_else(|| DEFAULT_REGION.into());
        let virtual_hosted = is_true(setting(AmazonS3ConfigKey::VirtualHostedStyleRequest));
        let mut endpoint = custom_endpoint(&settings);
        if let Some(endpoint) = endpoint.as_mut().filter(|_| virtual_hosted) {
            let Some(server) = without_bucket(endpoint, &name) else { return Ok(None) };
            *endpoint = server;
        }

        // Both clients use the credentials that `object_store` finds, so they cannot disagree.
        let key = location.open_s3(settings.with_retry(retry::by_client()))?;
        let key = key.credentials().get_credential().await;
        let key = key.map_err(|error| Error::unavailable(location, error))?;
        let key = Credentials::new(&key.key_id, &key.secret_key, key.token.clone(), None, "store");
        let mut config = Config::builder()
            .behavior_version(BehaviorVersion::latest())
            .credentials_provider(key)
            .region(Region::new(region.clone()))
            .force_path_style(endpoint.is_some() && !virtual_hosted)
            .timeout_config(TimeoutConfig::builder().operation_timeout(TIMEOUT).build());
        config.set_endpoint_url(endpoint);
        Ok(Some(Self { location, client: Client::from_conf(config.build()), name, region }))
    }

    pub async fn ensure(&self) -> Result<(), Error> {
        match self.client.head_bucket().bucket(&self.name).send().await {
            Ok(_) => return Ok(()),
            Err(error) if error.as_service_error().is_some_and(|e| e.is_not_found()) => {}
            // HeadBucket needs the right to list all of it. The caller's write tells the rest.
            Err(error) if is_forbidden(&error) => return Ok(()),
            // An answer to HEAD has no body, so its status is all there is to tell.
            Err(error) => {
                return Err(match error.raw_response().map(|response| response.status()) {
                    Some(status) => self.failed(format!("it answered with status {status}")),
                    None => self.failed(error),
                });
            }
        }
        let place = (self.region != DEFAULT_REGION).then(|| {
            let region = self.region.as_str().into();
            CreateBucketConfiguration::builder().location_constraint(region).build()
        });
        let create = self.client.create_bucket().bucket(&self.name);
        match create.set_create_bucket_configuration(place).send().await {
            Ok(_) => tracing::info!(bucket = self.name, "created the bucket"),
            Err(e) if e.as_service_error().is_some_and(|e| e.is_bucket_already_owned_by_you()) => {}
            Err(error) => return Err(self.failed(error)),
        }
        Ok(())
    }

    /// Aborts the multipart uploads under `prefix` that began before `cutoff`, and counts them.
    /// Returns `None` if the credentials may not list them.
    pub async fn clear_uploads(
        &self,
        prefix: &str,
        cutoff: SystemTime,
    ) -> Result<Option<usize>, Error> {
        let cutoff = DateTime::from(cutoff);
        let mut list = self.client.list_multipart_uploads().bucket(&self.name).prefix(prefix);
        let mut cleared = 0;
        loop {
            let page = match list.clone().send().await {
                Err(error) if is_forbidden(&error) => return Ok(None),
                page => page.map_err(|error| self.failed(error))?,
            };
            let stale = page.uploads().iter().filter(|u| u.initiated.is_some_and(|at| at < cutoff));
            for upload in stale {
                let abort = self.client.abort_multipart_upload().bucket(&self.name);
                let abort =
                    abort.set_key(upload.key.clone()).set_upload_id(upload.upload_id.clone());
                match abort.send().await {
                    Ok(_) => cleared += 1,
                    // Another worker got there first.
                    Err(e) if e.as_service_error().is_some_and(|e| e.is_no_such_upload()) => {}
                    Err(error) => return Err(self.failed(error)),
                }
            }
            if page.is_truncated != Some(true) || page.next_key_marker.is_none() {
                return Ok(Some(cleared));
            }
            list = list
                .set_key_marker(page.next_key_marker)
                .set_upload_id_marker(page.next_upload_id_marker);
        }
    }

    /// Whether versioning is on. Returns `None` if the credentials may not ask, or the store has no
    /// such call.
    pub async fn keeps_deleted(&self) -> Option<bool> {
        let versioning =
            self.client.get_bucket_versioning().bucket(&self.name).send().await.ok()?;
        Some(versioning.status == Some(BucketVersioningStatus::Enabled))
    }

    fn failed(&self, cause: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Error {
        Error::unavailable(self.location, cause)
    }
}

fn is_forbidden<E>(error: &SdkError<E>) -> bool {
    error.raw_response().is_some_and(|response| response.status().as_u16() == 403)
}

/// A virtual-hosted endpoint has the bucket's name for `object_store`, but the SDK adds it itself.
fn without_bucket(endpoint: &str, bucket: &str) -> Option<String> {
    let mut url = Url::parse(endpoint).ok()?;
    let server = url.host_str()?.strip_prefix(&format!("{}.", bucket.to_lowercase()))?.to_owned();
    url.set_host(Some(&server)).ok()?;
    Some(url.as_str().trim_end_matches('/').to_owned())
}

#[test]
fn the_sdk_gets_a_virtual_hosted_endpoint_without_its_bucket() {
    let server = |endpoint| without_bucket(endpoint, "my.data");
    assert_eq!(server("https://My.Data.s3.example:9000/").unwrap(), "https://s3.example:9000");
    assert_eq!(server("https://my.database.example"), None);
}
