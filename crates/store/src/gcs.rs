//! What `object_store` cannot do for a bucket of Google Cloud Storage: list its unfinished uploads,
//! and tell whether it keeps what is deleted.

use std::time::{Duration, SystemTime};

use object_store::gcp::{GoogleCloudStorage, GoogleConfigKey};
use object_store::multipart::MultipartStore;
use object_store::path::Path as Key;
use reqwest::StatusCode;
use serde::Deserialize;

use crate::{Error, Location, retry};

const TIMEOUT: Duration = Duration::from_secs(10);
const GOOGLE: &str = "https://storage.googleapis.com";

pub(crate) struct Gcs<'a> {
    location: &'a Location,
    objects: GoogleCloudStorage,
    http: reqwest::Client,
    server: String,
    name: String,
    token: String,
}

/// A page of the XML API's answer.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Uploads {
    #[serde(default)]
    upload: Vec<Upload>,
    #[serde(default)]
    is_truncated: bool,
    #[serde(default)]
    next_key_marker: String,
    #[serde(default)]
    next_upload_id_marker: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Upload {
    key: String,
    upload_id: String,
    initiated: String,
}

impl<'a> Gcs<'a> {
    /// Connects to the bucket, or returns `None` for any other kind of store. The token expires, so
    /// do not keep the result.
    pub async fn at(location: &'a Location) -> Result<Option<Self>, Error> {
        let Some((name, settings)) = location.gcs_settings() else { return Ok(None) };
        let failed = |error| Error::unavailable(location, error);
        let server = settings.get_config_value(&GoogleConfigKey::BaseUrl);
        let objects = settings.with_retry(retry::by_client()).build().map_err(failed)?;
        let token = objects.credentials().get_credential().await.map_err(failed)?.bearer.clone();
        // A key with no token is for an emulator, whose address `object_store` keeps to itself.
        let Some(server) = server.or((!token.is_empty()).then(|| GOOGLE.into())) else {
            return Ok(None);
        };
        let http = reqwest::Client::builder().timeout(TIMEOUT).build();
        let http = http.map_err(|error| Error::unavailable(location, error))?;
        let server = server.trim_end_matches('/').to_owned();
        Ok(Some(Self { location, objects, http, server, name: name.to_owned(), token }))
    }

    /// Aborts the uploads under `prefix` that began before `cutoff`, and counts them. Returns
    /// `None` if the credentials may not list them.
    pub async fn clear_uploads(
        &self,
        prefix: &str,
        cutoff: SystemTime,
    ) -> Result<Option<usize>, Error> {
        let mut cleared = 0;
        let mut markers = Vec::new();
        loop {
            let list = self.http.get(format!("{}/{}?uploads", self.server, self.name));
            let list = list.query(&[("prefix", prefix)]).query(&markers);
            let Some(page) = self.ask(list).await? else { return Ok(None) };
            let page: Uploads = quick_xml::de::from_str(&page).map_err(|it| self.failed(it))?;
            let is_stale =
                |it: &&Upload| humantime::parse_rfc3339(&it.initiated).is_ok_and(|at| at < cutoff);
            for upload in page.upload.iter().filter(is_stale) {
                let key = Key::parse(&upload.key).map_err(|error| self.failed(error))?;
                match self.objects.abort_multipart(&key, &upload.upload_id).await {
                    Ok(()) => cleared += 1,
                    // Another worker got there first.
                    Err(object_store::Error::NotFound { .. }) => {}
                    Err(error) => return Err(self.failed(error)),
                }
            }
            if !page.is_truncated || page.next_key_marker.is_empty() {
                return Ok(Some(cleared));
            }
            markers = vec![
                ("key-marker", page.next_key_marker),
                ("upload-id-marker", page.next_upload_id_marker),
            ];
        }
    }

    /// Whether soft delete or versioning is on. Returns `None` if the credentials may not ask.
    pub async fn keeps_deleted(&self) -> Result<Option<bool>, Error> {
        let get = self.http.get(format!("{}/storage/v1/b/{}", self.server, self.name));
        let Some(bucket) = self.ask(get).await? else { return Ok(None) };
        let bucket: serde_json::Value =
            serde_json::from_str(&bucket).map_err(|error| self.failed(error))?;
        // The JSON API writes 64-bit numbers as strings.
        let seconds = bucket["softDeletePolicy"]["retentionDurationSeconds"].as_str();
        Ok(Some(seconds.is_some_and(|it| it != "0") || bucket["versioning"]["enabled"] == true))
    }

    /// Returns the answer's body, or `None` if the request is forbidden.
    async fn ask(&self, request: reqwest::RequestBuilder) -> Result<Option<String>, Error> {
        let answer = async {
            match request.bearer_auth(&self.token).send().await? {
                answer if answer.status() == StatusCode::FORBIDDEN => Ok(None),
                answer => answer.error_for_status()?.text().await.map(Some),
            }
        };
        answer.await.map_err(|error| self.failed(error))
    }

    fn failed(&self, cause: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Error {
        Error::unavailable(self.location, cause)
    }
}
