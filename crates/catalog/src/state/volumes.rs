//! Volumes: a tree of names in the catalog, whose files' contents are blobs in the store. The rows
//! are stored, so a field keeps its name and meaning for good.
//!
//! A blob never changes. A write makes a new one and points its file at it in one entry, so no
//! number of writers, and no crash, can leave a file half of one version and half of another.

use forkyard_model::{Blob, Epoch, SandboxId, TeamName, UnixMillis, VolumeId, VolumeName};
use serde::{Deserialize, Serialize};

use crate::{Catalog, Rejection};

/// A node's number in its volume. Whoever makes the node chooses it, at random.
pub type Inode = u64;
pub const ROOT: Inode = 1;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Volume {
    pub id: VolumeId,
    pub team: TeamName,
    pub name: VolumeName,
    pub created_at: UnixMillis,
}

/// A file, a folder or a link.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Node {
    pub volume: VolumeId,
    pub team: TeamName,
    pub inode: Inode,
    /// The folder that contains the node. The root's parent is zero.
    pub parent: Inode,
    pub name: String,
    pub content: Content,
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
    pub modified_at: UnixMillis,
    pub changed_at: UnixMillis,
    /// The versions of the node's last writes, newest last, by which a repeated write is
    /// recognised.
    pub versions: Vec<u64>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Content {
    /// An empty file has no blob.
    File(Option<Blob>),
    Folder,
    Link(String),
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Attributes {
    pub mode: Option<u32>,
    pub uid: Option<u32>,
    pub gid: Option<u32>,
    pub modified_at: Option<UnixMillis>,
}

/// Who asks to read or change a volume.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Requester {
    Team(TeamName),
    /// Only a sandbox's newest run may ask, and only of the volumes that it mounts.
    Run(SandboxId, Epoch),
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum VolumeChange {
    Create(VolumeName),
    Delete,
    /// Makes a node. With `replace`, the node takes the place of a file or a link of that name. It
    /// takes the attributes that are not given from a file that it replaces.
    Make {
        inode: Inode,
        parent: Inode,
        name: String,
        content: Content,
        attributes: Attributes,
        replace: bool,
    },
    /// Replaces a file's content. With `after`, it does so only if that is still the file's
    /// version.
    Write {
        inode: Inode,
        after: Option<u64>,
        version: u64,
        blob: Option<Blob>,
        modified_at: Option<UnixMillis>,
    },
    Set {
        inode: Inode,
        attributes: Attributes,
    },
    Move {
        inode: Inode,
        parent: Inode,
        name: String,
        replace: bool,
    },
    /// Removes a node, if the node is still in `parent` under `name`.
    Remove {
        inode: Inode,
        parent: Inode,
        name: String,
        recursive: bool,
    },
}

/// What a file system would answer.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum FsError {
    #[error("it was not found")]
    Missing,
    #[error("it exists already")]
    Exists,
    #[error("a part of it is not a folder")]
    NotAFolder,
    #[error("it is a folder")]
    IsAFolder,
    #[error("the folder is not empty")]
    NotEmpty,
    #[error("another writer has changed it")]
    Stale,
    #[error("it, or a name in it, is too long")]
    TooLong,
    #[error("that cannot be done to it")]
    Invalid,
}

impl Node {
    pub fn version(&self) -> u64 {
        self.versions.last().copied().unwrap_or(0)
    }

    pub fn blob(&self) -> Option<Blob> {
        match self.content {
            Content::File(blob) => blob,
            _ => None,
        }
    }

    pub fn bytes(&self) -> u64 {
        match &self.content {
            Content::Link(target) => target.len() as u64,
            _ => self.blob().map_or(0, |blob| blob.bytes),
        }
    }
}

impl Catalog {
    pub fn volumes(&self, team: &TeamName) -> impl Iterator<Item = &Volume> + use<'_> {
        self.index.volumes_of.get(team).filter_map(|(_, id)| self.volumes.get(id))
    }

    pub fn team_of(&self, requester: &Requester) -> Result<TeamName, Rejection> {
        match requester {
            Requester::Team(team) => Ok(team.clone()),
            Requester::Run(id, epoch) => match self.sandbox(id)? {
                run if run.epoch == *epoch && !run.is_paused() => Ok(run.team.clone()),
                _ => Err(Rejection::StaleEpoch(id.clone())),
            },
        }
    }

    /// The volume, if `requester` may use it. Any other requester is told that the volume does not
    /// exist.
    pub fn volume(&self, requester: &Requester, id: VolumeId) -> Result<&Volume, Rejection> {
        let team = self.team_of(requester)?;
        let is_mounted = match requester {
            Requester::Team(_) => true,
            Requester::Run(sandbox, _) => {
                self.index.mounted_by.set(&id).is_some_and(|by| by.contains(sandbox))
            }
        };
        let found = self.volumes.get(&id).filter(|volume| volume.team == team && is_mounted);
        found.ok_or_else(|| Rejection::NotFound(format!("volume {id}")))
    }

    pub fn node(&self, volume: VolumeId, inode: Inode) -> Result<&Node, FsError> {
        self.nodes.get(&(volume, inode)).map(AsRef::as_ref).ok_or(FsError::Missing)
    }

    pub fn folder(&self, volume: VolumeId, inode: Inode) -> Result<&Node, FsError> {
        Some(self.node(volume, inode)?)
            .filter(|it| it.content == Content::Folder)
            .ok_or(FsError::NotAFolder)
    }

    pub fn child(&self, volume: VolumeId, parent: Inode, name: &str) -> Result<&Node, FsError> {
        self.folder(volume, parent)?;
        let inode = self.index.children.get(&(volume, parent, name.to_owned()));
        self.node(volume, *inode.ok_or(FsError::Missing)?)
    }

    /// The nodes in a folder whose names come after `after`, in the order of their names.
    pub fn entries(
        &self,
        volume: VolumeId,
        parent: Inode,
        after: &str,
    ) -> impl Iterator<Item = &Node> + use<'_> {
        let later = self.index.children.range((volume, parent, format!("{after}\0"))..);
        let own = later.take_while(move |((of, folder, _), _)| (*of, *folder) == (volume, parent));
        own.filter_map(move |(_, inode)| self.node(volume, *inode).ok())
    }

    /// Every blob that a row names, with repeats.
    pub(crate) fn blobs(&self) -> impl Iterator<Item = Blob> {
        self.rows().flat_map(|row| row.blobs())
    }
}
