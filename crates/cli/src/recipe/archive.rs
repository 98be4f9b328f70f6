//! An image in a tar archive, in OCI's layout or as `docker save` writes it. Nothing is unpacked here.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use flate2::read::MultiGzDecoder;
use forkyard_agent_protocol::build::ImageConfig;
use forkyard_registry::{Description, MAX_LAYERS};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::Upload;

const MAX_JSON_BYTES: u64 = 16 << 20;
/// The limit on indexes within indexes, and on links to links.
const MAX_HOPS: usize = 8;

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Saved {
    config: PathBuf,
    layers: Vec<PathBuf>,
}

/// An index or a manifest.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Document {
    manifests: Vec<Descriptor>,
    config: Option<Descriptor>,
    layers: Vec<Descriptor>,
}

#[derive(Deserialize)]
struct Descriptor {
    digest: String,
    platform: Option<serde_json::Value>,
}

impl Descriptor {
    fn path(&self) -> PathBuf {
        format!("blobs/{}", self.digest.replacen(':', "/", 1)).into()
    }
}

enum Member {
    Bytes {
        offset: u64,
        length: u64,
    },
    /// `docker save` writes a layer that comes twice as a link.
    Link(PathBuf),
}

struct Archive {
    file: File,
    members: HashMap<PathBuf, Member>,
}

pub struct SavedImage {
    pub config: ImageConfig,
    /// The lowest layer comes first.
    pub layers: Vec<Upload>,
}

impl SavedImage {
    pub fn read(path: &Path) -> Result<Self> {
        let archive = Archive::open(path)?;
        let Saved { config, layers } = archive.image()?;
        ensure!(layers.len() <= MAX_LAYERS, "it has over {MAX_LAYERS} layers");
        let config =
            Description::read(archive.json::<serde_json::Value>(&config)?.to_string().as_bytes())
                .map_err(|why| anyhow!(why))?;
        let mut uploads = Vec::new();
        for layer in layers {
            let mut copy = tempfile::tempfile()?;
            let mut source = archive.member(&layer)?;
            io::copy(&mut source, &mut copy)?;
            ensure!(source.limit() == 0, "it is cut short in {}", layer.display());
            uploads.push(Upload::of(copy)?);
        }
        Ok(Self { config, layers: uploads })
    }
}

fn clean(path: &Path) -> PathBuf {
    path.components().fold(PathBuf::new(), |mut clean, part| {
        match part {
            Component::Normal(name) => clean.push(name),
            Component::ParentDir => _ = clean.pop(),
            _ => {}
        }
        clean
    })
}

impl Archive {
    fn open(path: &Path) -> Result<Self> {
        let mut file = File::open(path)?;
        let mut magic = [0; 2];
        file.read_exact(&mut magic)?;
        file.rewind()?;
        if magic == [0x1f, 0x8b] {
            let mut packed =
                MultiGzDecoder::new(std::mem::replace(&mut file, tempfile::tempfile()?));
            io::copy(&mut packed, &mut file)?;
            file.rewind()?;
        }
        let mut members = HashMap::new();
        for entry in tar::Archive::new(&file).entries_with_seek()? {
            let entry =
                entry.map_err(|_| anyhow!("it is not a whole tar archive, plain or in gzip"))?;
            let name = clean(&entry.path()?);
            let member = match entry.link_name()? {
                Some(target) if entry.header().entry_type().is_symlink() => {
                    Member::Link(clean(&name.join("..").join(target)))
                }
                Some(target) => Member::Link(clean(&target)),
                None => Member::Bytes { offset: entry.raw_file_position(), length: entry.size() },
            };
            members.insert(name, member);
        }
        Ok(Self { file, members })
    }

    fn image(&self) -> Result<Saved> {
        let several = "it has more images than one, or none for linux/amd64; save just that one";
        if self.members.contains_key(Path::new("manifest.json")) {
            let [saved] = <[Saved; 1]>::try_from(self.json::<Vec<_>>("manifest.json".as_ref())?)
                .ok()
                .context(several)?;
            return Ok(saved);
        }
        let mut path = PathBuf::from("index.json");
        for _ in 0..MAX_HOPS {
            let Document { mut manifests, config, layers } = self.json(&path)?;
            if let Some(config) = config {
                return Ok(Saved {
                    config: config.path(),
                    layers: layers.iter().map(Descriptor::path).collect(),
                });
            }
            manifests.retain(|it| {
                it.platform
                    .as_ref()
                    .is_none_or(|it| it["os"] == "linux" && it["architecture"] == "amd64")
            });
            manifests.dedup_by(|a, b| a.digest == b.digest);
            let [only] = &manifests[..] else { bail!(several) };
            path = only.path();
        }
        bail!("its indexes nest over {MAX_HOPS} deep")
    }

    fn member(&self, path: &Path) -> Result<io::Take<&File>> {
        let mut name = &clean(path);
        for _ in 0..MAX_HOPS {
            match self.members.get(name) {
                Some(Member::Link(target)) => name = target,
                Some(&Member::Bytes { offset, length }) => {
                    (&self.file).seek(SeekFrom::Start(offset))?;
                    return Ok((&self.file).take(length));
                }
                None => break,
            }
        }
        bail!("it has no {}; make it with `docker save`, or as an OCI archive", path.display())
    }

    fn json<T: DeserializeOwned>(&self, path: &Path) -> Result<T> {
        let text = io::BufReader::new(self.member(path)?.take(MAX_JSON_BYTES));
        serde_json::from_reader(text)
            .with_context(|| format!("its {} is not valid", path.display()))
    }
}
