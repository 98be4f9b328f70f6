//! Volumes.

use anyhow::Result;
use forkyard_model::VolumeName;
use reqwest::Method;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::Api;

/// Without its token.
#[derive(Serialize, Deserialize)]
pub struct Volume {
    #[serde(rename = "volumeID")]
    pub id: String,
    pub name: String,
}

impl Api {
    pub async fn create_volume(&self, name: &VolumeName) -> Result<Volume> {
        self.call(self.request(Method::POST, "/volumes").json(&json!({"name": name}))).await
    }

    pub async fn volumes(&self) -> Result<Vec<Volume>> {
        self.call(self.request(Method::GET, "/volumes")).await
    }

    pub async fn delete_volume(&self, name: &VolumeName) -> Result<()> {
        self.send(self.request(Method::DELETE, &format!("/volumes/{name}"))).await.map(drop)
    }
}
