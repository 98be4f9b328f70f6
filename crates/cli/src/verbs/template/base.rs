//! What `template build` starts from.

use anyhow::Result;
use forkyard_agent_protocol::build::ImageConfig;
use forkyard_model::TemplateName;
use serde::Serialize;
use serde_json::Value;

use crate::client::Api;
use crate::recipe::SavedImage;

/// As the API takes it. One of the image, the template and the layers is set.
#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Base {
    from_image: Option<String>,
    from_image_registry: Option<Value>,
    from_template: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    from_layers: Option<Layers>,
}

#[derive(Serialize)]
struct Layers {
    hashes: Vec<String>,
    config: ImageConfig,
}

impl Base {
    pub fn saved(SavedImage { config, layers }: &SavedImage) -> Self {
        let hashes = layers.iter().map(|layer| layer.hash.clone()).collect();
        Self { from_layers: Some(Layers { hashes, config: config.clone() }), ..Self::default() }
    }

    /// A template if the team has one of that name, and otherwise an image.
    pub async fn called(api: &Api, name: &str, login: Option<Value>) -> Result<Self> {
        let is_template = match name.parse() {
            Ok(name) => api.has_template(&name).await?,
            Err(_) => false,
        };
        let name = Some(name.to_owned());
        Ok(match is_template {
            true => Self { from_template: name, ..Self::default() },
            false => Self { from_image: name, from_image_registry: login, ..Self::default() },
        })
    }

    /// What a Dockerfile inherits. From here on an image is named by its digest, so that the build
    /// starts from the one that was described.
    pub async fn describe(&mut self, api: &Api) -> Result<ImageConfig> {
        if let Some(layers) = &self.from_layers {
            return Ok(layers.config.clone());
        }
        if self.from_image.as_deref() == Some("scratch")
            || self.from_template.as_deref() == Some(TemplateName::base().as_str())
        {
            return Ok(ImageConfig::default());
        }
        let described = api.describe_base(self).await?;
        self.from_image = described.pinned_image.or(self.from_image.take());
        Ok(described.config)
    }
}
