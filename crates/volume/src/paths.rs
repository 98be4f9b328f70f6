//! Access to a volume by paths, as the API needs it. A link is an entry like any other, and is
//! never followed.

use std::fmt;
use std::str::FromStr;

use forkyard_catalog::{Attributes, Content, FsError, Inode, Node, ROOT, VolumeChange};
use forkyard_model::VolumeId;
use forkyard_model::limits::{MAX_LIST_PAGE, MAX_PATH_BYTES};
use forkyard_rpc::control::VolumeQuery;
use tokio::io::AsyncBufRead;

use crate::{Access, Error};

/// A path from the volume's root, whether or not it was written with a leading `/`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Path(Vec<String>);

impl FromStr for Path {
    type Err = FsError;

    fn from_str(text: &str) -> Result<Self, FsError> {
        if text.len() > MAX_PATH_BYTES {
            return Err(FsError::TooLong);
        }
        let mut names = Vec::new();
        for name in text.split('/') {
            match name {
                "" | "." => {}
                ".." => drop(names.pop().ok_or(FsError::Missing)?),
                name => names.push(name.to_owned()),
            }
        }
        Ok(Self(names))
    }
}

impl fmt::Display for Path {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "/{}", self.0.join("/"))
    }
}

fn new_inode() -> Inode {
    rand::random_range(ROOT + 1..=Inode::MAX)
}

impl Access {
    pub async fn stat(&self, volume: VolumeId, path: &Path) -> Result<Node, Error> {
        self.find(volume, ROOT, &path.0).await
    }

    /// Lists a folder to `depth` levels, and stops once it has found more than `limit` entries.
    pub async fn list(
        &self,
        volume: VolumeId,
        path: &Path,
        depth: u32,
        limit: usize,
    ) -> Result<Vec<(Path, Node)>, Error> {
        let mut left =
            vec![(path.clone(), self.stat(volume, path).await?.inode, depth, String::new())];
        let mut found = Vec::new();
        while let Some((path, folder, depth, after)) = left.pop().filter(|_| found.len() <= limit) {
            let page = self.query(volume, folder, VolumeQuery::Children { after }).await?;
            if let Some(last) = page.get(MAX_LIST_PAGE - 1) {
                left.push((path.clone(), folder, depth, last.name.clone()));
            }
            for node in page {
                let path = Path([&path.0[..], std::slice::from_ref(&node.name)].concat());
                if depth > 1 && node.content == Content::Folder {
                    left.push((path.clone(), node.inode, depth - 1, String::new()));
                }
                found.push((path, node));
            }
        }
        found.sort_by(|(a, _), (b, _)| a.0.cmp(&b.0));
        Ok(found)
    }

    /// Makes a folder. With `force`, the folders above it are made too, and one that exists already
    /// is no error.
    pub async fn make_folder(
        &self,
        volume: VolumeId,
        path: &Path,
        attributes: Attributes,
        force: bool,
    ) -> Result<Node, Error> {
        if force {
            return self.make_folders(volume, &path.0, attributes).await;
        }
        let (name, above) = path.0.split_last().ok_or(FsError::Exists)?;
        self.make(volume, self.find(volume, ROOT, above).await?.inode, name, attributes).await
    }

    /// Writes a file, and makes the folders above it. Readers see all of the old file until they
    /// see all of the new.
    pub async fn write(
        &self,
        volume: VolumeId,
        path: &Path,
        attributes: Attributes,
        replace: bool,
        source: impl AsyncBufRead + Send + Unpin,
    ) -> Result<Node, Error> {
        let (name, above) = path.0.split_last().ok_or(FsError::IsAFolder)?;
        let parent =
            self.make_folders(volume, above, Attributes { mode: None, ..attributes }).await?.inode;
        let make = |blob| {
            let inode = new_inode();
            let name = name.clone();
            let content = Content::File(blob);
            self.change(
                volume,
                VolumeChange::Make { inode, parent, name, content, attributes, replace },
            )
        };
        Ok(self.upload(source, make).await?.ok_or(FsError::Stale)?)
    }

    pub async fn set(
        &self,
        volume: VolumeId,
        path: &Path,
        attributes: Attributes,
    ) -> Result<Node, Error> {
        let inode = self.stat(volume, path).await?.inode;
        Ok(self
            .change(volume, VolumeChange::Set { inode, attributes })
            .await?
            .ok_or(FsError::Missing)?)
    }

    /// Removes an entry, with all that is under it.
    pub async fn remove(&self, volume: VolumeId, path: &Path) -> Result<(), Error> {
        let Node { inode, parent, name, .. } = self.stat(volume, path).await?;
        self.change(volume, VolumeChange::Remove { inode, parent, name, recursive: true }).await?;
        Ok(())
    }

    async fn make_folders(
        &self,
        volume: VolumeId,
        names: &[String],
        attributes: Attributes,
    ) -> Result<Node, Error> {
        let mut found = self.find(volume, ROOT, names).await;
        if found.as_ref().is_err_and(|error| error.fs_error() == Some(FsError::Missing)) {
            found = self.find(volume, ROOT, &[]).await;
            for name in names {
                let parent = found?.inode;
                found = match self.make(volume, parent, name, attributes).await {
                    Err(error) if error.fs_error() == Some(FsError::Exists) => {
                        self.find(volume, parent, std::slice::from_ref(name)).await
                    }
                    made => made,
                };
            }
        }
        Ok(Some(found?).filter(|it| it.content == Content::Folder).ok_or(FsError::NotAFolder)?)
    }

    async fn make(
        &self,
        volume: VolumeId,
        parent: Inode,
        name: &str,
        attributes: Attributes,
    ) -> Result<Node, Error> {
        let inode = new_inode();
        let name = name.to_owned();
        let content = Content::Folder;
        let make = VolumeChange::Make { inode, parent, name, content, attributes, replace: false };
        Ok(self.change(volume, make).await?.ok_or(FsError::Missing)?)
    }
}

#[test]
fn a_path_stays_within_its_volume() {
    let clean = |text: &str| text.parse::<Path>().map(|path| path.to_string());
    assert_eq!(clean("a//./b/../c/").unwrap(), "/a/c");
    assert_eq!(clean("").unwrap(), "/");
    assert_eq!(clean("/a/../.."), Err(FsError::Missing));
    assert_eq!(clean(&"a/".repeat(2048)), Err(FsError::TooLong));
}
