//! Pulls OCI images from the registries that users name.
//!
//! A user chooses the host, and the host can redirect, so every connection goes through a [`proxy`]
//! that keeps it from the region's own network. This crate only decompresses a layer; a guest
//! unpacks it.

mod proxy;

use std::io;
use std::path::PathBuf;
use std::pin::Pin;
use std::time::Duration;

use async_compression::tokio::bufread::{GzipDecoder, ZstdDecoder};
use forkyard_agent_protocol::build::ImageConfig;
use forkyard_model::error_chain;
use ipnet::Ipv4Net;
use oci_client::client::{ClientConfig, ClientProtocol, linux_amd64_resolver};
use oci_client::manifest::OciDescriptor;
pub use oci_client::secrets::RegistryAuth as Login;
use oci_client::{Client, Reference};
use proxy::GuardedProxy;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufRead, AsyncRead, AsyncReadExt, BufReader};
use tokio_util::io::StreamReader;

pub const MAX_LAYERS: usize = 256;
/// The limit on the sum of an image's layers, as the registry stores them.
const MAX_IMAGE_BYTES: u64 = 64 << 30;
/// The limit on a manifest, its index, a configuration and tokens, which the client reads into
/// memory whole.
const MAX_DESCRIPTION_BYTES: u64 = 16 << 20;
const CONNECT_WITHIN: Duration = Duration::from_secs(20);
const READ_TIMEOUT: Duration = Duration::from_secs(120);

/// The `[registries]` table of a gateway's config.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// Private ranges that images may be pulled from, by any team.
    #[serde(deserialize_with = "forkyard_egress::ranges")]
    pub open: Vec<Ipv4Net>,
    #[serde(deserialize_with = "forkyard_egress::ranges")]
    pub closed: Vec<Ipv4Net>,
    /// The `host:port` of each registry that has no TLS. One on loopback is taken to have none.
    pub plain_http: Vec<String>,
    /// A network namespace, such as `/proc/1/ns/net`, from whose loopback images may be pulled.
    pub loopback: Option<PathBuf>,
}

#[derive(Debug, thiserror::Error)]
#[error("cannot pull {image}: {cause}")]
pub struct Error {
    image: String,
    cause: String,
}

impl Error {
    fn of(image: &str, cause: String) -> Self {
        Self { image: image.chars().take(300).collect(), cause }
    }
}

/// An image that has been found, and of which nothing has been pulled.
pub struct Image {
    /// The digest of the manifest or index that the image's name stood for.
    pub digest: String,
    name: String,
    /// The reference includes `digest`, so that a tag which moves changes nothing.
    reference: Reference,
    login: Login,
    client: Client,
    proxy: GuardedProxy,
}

/// What an image consists of. This is stored in the build cache, so fields may only be added.
#[derive(Serialize, Deserialize)]
pub struct Manifest {
    /// The digest of the manifest for linux/amd64.
    pub digest: String,
    pub config: ImageConfig,
    /// The image's layers, lowest first.
    pub layers: Vec<OciDescriptor>,
}

#[derive(Deserialize)]
pub struct Description {
    #[serde(default)]
    os: String,
    #[serde(default)]
    architecture: String,
    config: Option<ImageConfig>,
}

impl Description {
    /// Parses an image's configuration, and refuses an image that is not for linux/amd64.
    pub fn read(json: &[u8]) -> Result<ImageConfig, String> {
        let Self { os, architecture, config } = serde_json::from_slice(json)
            .map_err(|error| format!("its configuration is not valid: {error}"))?;
        match (os.as_str(), architecture.as_str()) {
            ("linux" | "", "amd64" | "") => Ok(config.unwrap_or_default()),
            _ => Err(format!(
                "it is for {os:.20}/{architecture:.20}; make it with --platform linux/amd64"
            )),
        }
    }
}

impl Image {
    /// Looks an image's name up with a `HEAD`, which Docker Hub does not count as a pull. A name
    /// with no registry means Docker Hub.
    pub async fn find(config: &Config, name: &str, login: &Login) -> Result<Self, Error> {
        let name = name.trim();
        let failed = |cause| Error::of(name, cause);
        let reference: Reference = name.parse().map_err(|error| failed(error_chain(&error)))?;
        let proxy = GuardedProxy::open(config, MAX_DESCRIPTION_BYTES)
            .await
            .map_err(|error| failed(error_chain(&error)))?;
        let registry = reference.resolve_registry();
        let is_plain =
            proxy::is_loopback(registry.rsplit_once(':').map_or(registry, |(host, _)| host))
                || config.plain_http.iter().any(|it| it.trim().eq_ignore_ascii_case(registry));
        let client = Client::try_from(ClientConfig {
            protocol: if is_plain { ClientProtocol::Http } else { ClientProtocol::Https },
            platform_resolver: Some(Box::new(linux_amd64_resolver)),
            http_proxy: Some(proxy.url()),
            https_proxy: Some(proxy.url()),
            connect_timeout: Some(CONNECT_WITHIN),
            read_timeout: Some(READ_TIMEOUT),
            ..ClientConfig::default()
        });
        let client = client.map_err(|error| failed(error_chain(&error)))?;
        let digest = client.fetch_manifest_digest(&reference, login).await;
        let digest = digest.map_err(|error| failed(proxy.explain(&error)))?;
        let name = name.split('@').next().unwrap_or(name).to_owned();
        let digest = reference.digest().map_or(digest, str::to_owned);
        // The registry's answer goes into URLs, so parsing must show that it is a digest.
        let reference =
            format!("{name}@{digest}").parse().map_err(|error| failed(error_chain(&error)))?;
        Ok(Self { digest, name, reference, login: login.clone(), client, proxy })
    }

    /// A name that stands for this image whatever becomes of its tag.
    pub fn pinned_name(&self) -> String {
        format!("{}@{}", self.name, self.digest)
    }

    /// Pulls the manifest and the configuration. A registry counts this as a pull.
    pub async fn manifest(&self) -> Result<Manifest, Error> {
        let failed = |cause| Error::of(&self.name, cause);
        let pulled = self.client.pull_manifest_and_config(&self.reference, &self.login).await;
        let (manifest, digest, description) =
            pulled.map_err(|error| failed(self.proxy.explain(&error)))?;
        let bytes =
            manifest.layers.iter().map(|it| it.size.unsigned_abs()).fold(0, u64::saturating_add);
        if manifest.layers.len() > MAX_LAYERS || bytes > MAX_IMAGE_BYTES {
            return Err(failed(format!(
                "it has over {MAX_LAYERS} layers or {} GiB",
                MAX_IMAGE_BYTES >> 30
            )));
        }
        let config = Description::read(description.as_bytes()).map_err(failed)?;
        // A layer may name other hosts to fetch it from, which only Windows images do.
        let layers =
            manifest.layers.into_iter().map(|it| OciDescriptor { urls: None, ..it }).collect();
        Ok(Manifest { digest, config, layers })
    }

    /// Streams a layer as the registry stores it. The stream fails at its end if it does not match
    /// the layer's digest.
    pub async fn layer(
        &self,
        layer: &OciDescriptor,
    ) -> Result<impl AsyncBufRead + Send + Unpin + use<>, Error> {
        // The client reads an error's body into memory whole, so the limit is raised to the layer's
        // size only after a success.
        self.proxy.allow(MAX_DESCRIPTION_BYTES);
        let pulled = self.client.pull_blob_stream(&self.reference, layer).await;
        let pulled = pulled.map_err(|error| Error::of(&self.name, self.proxy.explain(&error)))?;
        self.proxy.allow(MAX_DESCRIPTION_BYTES + layer.size.unsigned_abs() / 8 * 9);
        Ok(StreamReader::new(pulled.stream))
    }
}

/// Decompresses gzip or zstd. The format is judged by the first bytes, since the media types in the
/// wild are often wrong.
pub async fn decompressed(
    mut source: impl AsyncRead + Send + Unpin + 'static,
) -> io::Result<Pin<Box<dyn AsyncRead + Send>>> {
    let mut magic = Vec::new();
    (&mut source).take(4).read_to_end(&mut magic).await?;
    let whole = BufReader::with_capacity(256 << 10, io::Cursor::new(magic.clone()).chain(source));
    // With several members allowed, each decoder reads its source to the end, where the digest is
    // checked.
    Ok(match magic[..] {
        [0x1f, 0x8b, ..] => {
            let mut decoder = GzipDecoder::new(whole);
            decoder.multiple_members(true);
            Box::pin(decoder)
        }
        [0x28, 0xb5, 0x2f, 0xfd] => {
            let mut decoder = ZstdDecoder::new(whole);
            decoder.multiple_members(true);
            Box::pin(decoder)
        }
        _ => Box::pin(whole),
    })
}
