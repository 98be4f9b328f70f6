//! Where a region's objects live, as an operator writes it.

use std::fmt;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::sync::Arc;

use object_store::aws::{AmazonS3, AmazonS3Builder, AmazonS3ConfigKey};
use object_store::azure::MicrosoftAzureBuilder;
use object_store::gcp::GoogleCloudStorageBuilder;
use object_store::local::LocalFileSystem;
use object_store::multipart::MultipartStore;
use object_store::path::Path as Key;
use object_store::prefix::PrefixStore;
use object_store::{ClientConfigKey, ObjectStore, RetryConfig};
use serde::{Deserialize, Serialize};
use url::Url;

use crate::transport::Connector;
use crate::{Error, access_key};

#[derive(Debug, thiserror::Error)]
#[error("cannot use that store: {0}; write a folder, or s3://, gs:// or az:// and BUCKET/PREFIX")]
pub struct InvalidLocation(String);

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub enum Location {
    Folder(PathBuf),
    /// A URL whose scheme is `s3`, `gs` or `az`. Credentials come from the environment, so this is
    /// safe to log.
    Bucket(Url),
}

pub(crate) struct Client {
    pub objects: Arc<dyn ObjectStore>,
    /// The client for uploads in parts. A folder has none.
    pub multipart: Option<Arc<dyn MultipartStore>>,
}

impl FromStr for Location {
    type Err = InvalidLocation;

    fn from_str(text: &str) -> Result<Self, InvalidLocation> {
        let text = text.trim();
        let refuse = |why: String| Err(InvalidLocation(why));
        if text.is_empty() {
            return refuse("it is empty".into());
        }
        if !text.contains("://") {
            return Ok(Self::Folder(text.into()));
        }
        let url = Url::parse(text).map_err(|error| InvalidLocation(error.to_string()))?;
        match url.scheme() {
            "file" => match url.to_file_path() {
                Ok(path) => return Ok(Self::Folder(path)),
                Err(()) => return refuse("a file URL needs three slashes".into()),
            },
            "s3" | "gs" | "az" => {}
            other => return refuse(format!("{other}:// is not supported")),
        }
        if url.host_str().is_none_or(str::is_empty) || url.port().is_some() {
            return refuse("it names no bucket (a server goes in ?endpoint=URL)".into());
        }
        if !url.username().is_empty() || url.password().is_some() {
            return refuse("credentials belong in the environment, not in the URL".into());
        }
        for (key, value) in url.query_pairs() {
            match (url.scheme(), &*key) {
                ("s3", "region") => {}
                ("s3", "endpoint") if parse_endpoint(&value).is_some() => {}
                ("s3", "endpoint") => return refuse("its endpoint is not an http(s) URL".into()),
                _ => return refuse(format!("it has the unknown option {key:?}")),
            }
        }
        Key::from_url_path(url.path()).map_err(|error| InvalidLocation(error.to_string()))?;
        Ok(Self::Bucket(url))
    }
}

fn parse_endpoint(text: &str) -> Option<Url> {
    Url::parse(text).ok().filter(|url| matches!(url.scheme(), "http" | "https"))
}

impl TryFrom<String> for Location {
    type Error = InvalidLocation;

    fn try_from(text: String) -> Result<Self, InvalidLocation> {
        text.parse()
    }
}

impl From<Location> for String {
    fn from(location: Location) -> String {
        location.to_string()
    }
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Folder(path) => path.display().fmt(f),
            Self::Bucket(url) => url.fmt(f),
        }
    }
}

impl Location {
    pub fn is_folder(&self) -> bool {
        matches!(self, Self::Folder(_))
    }

    /// Resolves a relative folder against `base`.
    pub fn relative_to(self, base: &Path) -> Self {
        match self {
            Self::Folder(path) => Self::Folder(base.join(path)),
            bucket => bucket,
        }
    }

    /// The server of an S3 store, unless that is AWS itself.
    pub fn endpoint(&self) -> Option<Url> {
        parse_endpoint(&custom_endpoint(&self.s3_settings()?)?)
    }

    pub(crate) fn prefix(&self) -> Key {
        match self {
            Self::Folder(_) => Key::default(),
            Self::Bucket(url) => Key::from_url_path(url.path()).unwrap_or_default(),
        }
    }

    pub(crate) fn open(&self, retry: RetryConfig) -> Result<Client, Error> {
        let failed = |error| Error::unavailable(self, error);
        let url = match self {
            Self::Folder(path) => {
                std::fs::create_dir_all(path)
                    .map_err(|source| Error::Folder { path: path.clone(), source })?;
                let folder = LocalFileSystem::new_with_prefix(path).map_err(failed)?;
                return Ok(Client { objects: Arc::new(folder.with_fsync(true)), multipart: None });
            }
            Self::Bucket(url) => url,
        };
        if let Some(settings) = self.s3_settings() {
            let settings = settings.with_retry(retry).with_http_connector(Connector);
            return Ok(self.under_prefix(self.open_s3(settings)?));
        }
        if let Some((_, settings)) = self.gcs_settings() {
            let settings = settings.with_retry(retry).with_http_connector(Connector);
            return Ok(self.under_prefix(settings.build().map_err(failed)?));
        }
        let settings = MicrosoftAzureBuilder::from_env().with_url(url.as_str());
        let settings = settings.with_retry(retry).with_http_connector(Connector);
        Ok(self.under_prefix(settings.build().map_err(failed)?))
    }

    fn under_prefix(&self, bucket: impl ObjectStore + MultipartStore) -> Client {
        let bucket = Arc::new(PrefixStore::new(bucket, self.prefix()));
        Client { objects: bucket.clone(), multipart: Some(bucket) }
    }

    /// The bucket's name, and the environment's settings.
    pub(crate) fn gcs_settings(&self) -> Option<(&str, GoogleCloudStorageBuilder)> {
        let Self::Bucket(url) = self else { return None };
        let bucket = url.host_str().filter(|_| url.scheme() == "gs")?;
        Some((bucket, GoogleCloudStorageBuilder::from_env().with_bucket_name(bucket)))
    }

    /// The environment's settings, overridden by the URL's.
    pub(crate) fn s3_settings(&self) -> Option<AmazonS3Builder> {
        let Self::Bucket(url) = self else { return None };
        let bucket = url.host_str().filter(|_| url.scheme() == "s3")?;
        let settings = AmazonS3Builder::from_env().with_bucket_name(bucket);
        Some(url.query_pairs().fold(settings, |settings, (key, value)| match &*key {
            "region" => settings.with_region(value),
            _ => settings.with_config(AmazonS3ConfigKey::S3Endpoint, value),
        }))
    }

    pub(crate) fn open_s3(&self, settings: AmazonS3Builder) -> Result<AmazonS3, Error> {
        let endpoint = custom_endpoint(&settings);
        if endpoint.as_deref().is_some_and(|text| parse_endpoint(text).is_none()) {
            return Err(Error::unavailable(self, "its endpoint is not an http(s) URL"));
        }
        // With no key, `object_store` asks the instance-metadata address, whatever the environment
        // says, and would hand what it got to whichever server the endpoint names.
        let no_metadata = std::env::var("AWS_EC2_METADATA_DISABLED")
            .is_ok_and(|value| value.trim().eq_ignore_ascii_case("true"));
        let sources = [
            AmazonS3ConfigKey::AccessKeyId,
            AmazonS3ConfigKey::WebIdentityTokenFile,
            AmazonS3ConfigKey::ContainerCredentialsRelativeUri,
            AmazonS3ConfigKey::ContainerCredentialsFullUri,
        ];
        if (no_metadata || endpoint.is_some())
            && sources.iter().all(|key| settings.get_config_value(key).is_none())
        {
            return Err(Error::NoCredentials(self.to_string()));
        }
        let plain = endpoint.is_some_and(|endpoint| endpoint.starts_with("http://"));
        let settings = settings
            .with_config(AmazonS3ConfigKey::Client(ClientConfigKey::AllowHttp), plain.to_string());
        access_key::replaceable(settings).build().map_err(|error| Error::unavailable(self, error))
    }
}

pub(crate) fn custom_endpoint(settings: &AmazonS3Builder) -> Option<String> {
    [AmazonS3ConfigKey::S3Endpoint, AmazonS3ConfigKey::Endpoint]
        .iter()
        .find_map(|key| settings.get_config_value(key))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn folders_and_buckets_are_read_as_people_type_them() {
        let folder = Location::Folder("/srv/my store".into());
        assert_eq!(" /srv/my store\r\n".parse::<Location>().unwrap(), folder);
        assert_eq!("file:///srv/my%20store".parse::<Location>().unwrap(), folder);

        let bucket: Location = "S3://b/a/c/?endpoint=http://127.0.0.1:9&region=r".parse().unwrap();
        assert_eq!(bucket.prefix().as_ref(), "a/c");
        assert_eq!(bucket.endpoint().unwrap().as_str(), "http://127.0.0.1:9/");
        assert_eq!(bucket.to_string().parse::<Location>().unwrap(), bucket);
    }

    #[test]
    fn a_refusal_names_its_cause_and_no_secret() {
        for (text, cause) in [
            ("", "empty"),
            ("ftp://b", "ftp:// is not supported"),
            ("file://relative/path", "three slashes"),
            ("s3://", "no bucket"),
            ("s3://localhost:9000/b", "?endpoint=URL"),
            ("s3://key:hunter2@b", "credentials"),
            ("s3://b?endpoint=localhost:9", "not an http(s) URL"),
            ("s3://b?secret=hunter2", "unknown option \"secret\""),
        ] {
            let message = text.parse::<Location>().unwrap_err().to_string();
            assert!(message.contains(cause) && !message.contains("hunter2"), "{text}: {message}");
        }
    }
}
