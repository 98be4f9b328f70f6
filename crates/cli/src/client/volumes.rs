//! Volumes.

use anyhow::Result;
use forkyard_api_types::{Volume, VolumeRequest};
use forkyard_model::VolumeName;
use reqwest::Method;

use super::Api;

impl Api {
    /// The answer's token is dropped, so that it is never printed.
    pub async fn create_volume(&self, name: &VolumeName) -> Result<Volume> {
        let body = VolumeRequest { name: name.to_string() };
        let volume = self.call(self.with_body(Method::POST, "/volumes", &body)).await?;
        Ok(Volume { token: None, ..volume })
    }

    pub async fn volumes(&self) -> Result<Vec<Volume>> {
        self.call(self.request(Method::GET, "/volumes")).await
    }

    pub async fn delete_volume(&self, name: &VolumeName) -> Result<()> {
        self.send(self.request(Method::DELETE, &format!("/volumes/{name}"))).await.map(drop)
    }
}
