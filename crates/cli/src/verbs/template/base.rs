//! What `template build` starts from.

use anyhow::Result;
use forkyard_agent_protocol::build::ImageConfig;
use forkyard_api_types::{BaseRequest, Layers, RegistryLogin, StartBuildRequest, UploadHash};
use forkyard_model::TemplateName;

use crate::client::Api;
use crate::recipe::SavedImage;

pub enum Base {
    /// An image in a registry, or a template.
    Named(BaseRequest),
    /// An image from an archive, whose layers this program uploads.
    Saved(Layers),
}

impl Base {
    pub fn saved(SavedImage { config, layers }: &SavedImage) -> Self {
        let hashes = layers.iter().map(|layer| UploadHash(layer.hash.clone())).collect();
        Self::Saved(Layers { hashes, config: Some(config.clone()) })
    }

    /// The name stands for a template if the team has one of that name, and otherwise for an image.
    pub async fn called(api: &Api, name: &str, login: Option<RegistryLogin>) -> Result<Self> {
        let is_template = match name.parse() {
            Ok(name) => api.has_template(&name).await?,
            Err(_) => false,
        };
        let name = Some(name.to_owned());
        Ok(Self::Named(match is_template {
            true => BaseRequest { from_template: name, ..BaseRequest::default() },
            false => {
                BaseRequest { from_image: name, from_image_registry: login, from_template: None }
            }
        }))
    }

    /// Returns what a Dockerfile inherits. From here on an image is named by its digest, so that
    /// the build starts from the one that was described.
    pub async fn describe(&mut self, api: &Api) -> Result<ImageConfig> {
        let named = match self {
            Self::Saved(layers) => return Ok(layers.config.clone().unwrap_or_default()),
            Self::Named(named) => named,
        };
        if named.from_image.as_deref() == Some("scratch")
            || named.from_template.as_deref() == Some(TemplateName::base().as_str())
        {
            return Ok(ImageConfig::default());
        }
        let described = api.describe_base(named).await?;
        named.from_image = described.pinned_image.or(named.from_image.take());
        Ok(described.config)
    }

    /// Returns a request that has this base, and nothing else yet.
    pub fn into_request(self) -> StartBuildRequest {
        match self {
            Self::Named(BaseRequest { from_image, from_image_registry, from_template }) => {
                StartBuildRequest {
                    from_image,
                    from_image_registry,
                    from_template,
                    ..StartBuildRequest::default()
                }
            }
            Self::Saved(layers) => {
                StartBuildRequest { from_layers: Some(layers), ..StartBuildRequest::default() }
            }
        }
    }
}
