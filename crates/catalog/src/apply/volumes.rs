//! Changes volumes and their trees.

use forkyard_model::limits::{MAX_FILE_NAME_BYTES, MAX_PATH_BYTES, MAX_VOLUME_NODES, MAX_VOLUMES};
use forkyard_model::{TeamName, UnixMillis, VolumeId, VolumeName};

use super::Entry;
use crate::{
    Attributes, Content, FsError, Inode, Key, Node, ROOT, Rejection, Requester, Row, Volume,
    VolumeChange,
};

/// How many nodes all of a region's volumes may have at format level 1. From level 2, each team's
/// share of the catalog takes the place of this limit.
const REGION_NODES_AT_LEVEL_1: usize = 500_000;
const VERSIONS_REMEMBERED: usize = 32;
/// The uid and gid of `user` in the stock templates.
const DEFAULT_OWNER: u32 = 1000;
/// Bounds a move's search for a loop. No valid path has more parts than this.
const MAX_DEPTH: usize = MAX_PATH_BYTES / 2;

impl Entry<'_> {
    pub(super) fn change_volume(
        &mut self,
        requester: &Requester,
        volume: VolumeId,
        change: VolumeChange,
        now: UnixMillis,
    ) -> Result<(), Rejection> {
        use VolumeChange::*;
        let team = self.catalog.team_of(requester)?;
        match (&change, requester) {
            (Create(_) | Delete, Requester::Run(..)) => return Err(FsError::Invalid.into()),
            (Create(_), _) => {}
            _ => _ = self.catalog.volume(requester, volume)?,
        }
        match change {
            Create(name) => self.create_volume(team, volume, name, now),
            Delete => self.delete_volume(volume),
            Make { inode, .. } if self.catalog.node(volume, inode).is_ok() => Ok(()),
            Make { inode, parent, name, content, attributes, replace } => self.make(
                Node { parent, name, ..new_node(volume, team, inode, content, now) },
                attributes,
                replace,
            ),
            Write { inode, after, version, blob, modified_at } => {
                let mut node =
                    self.catalog.node(volume, inode).map_err(|_| FsError::Stale)?.clone();
                if node.versions.contains(&version) {
                    return Ok(());
                } else if !matches!(node.content, Content::File(_)) {
                    return Err(FsError::Invalid.into());
                } else if after.is_some_and(|after| after != node.version()) {
                    return Err(FsError::Stale.into());
                }
                blob.map_or(Ok(()), |blob| self.consume_claim(&team, blob))?;
                node.versions.drain(..node.versions.len().saturating_sub(VERSIONS_REMEMBERED - 1));
                node.versions.push(version);
                node.content = Content::File(blob);
                node.modified_at = modified_at.unwrap_or(now);
                self.put_node(node, now);
                Ok(())
            }
            Set { inode, attributes } => {
                let node = self.catalog.node(volume, inode)?;
                let changed = with_attributes(node.clone(), attributes);
                if changed != *node {
                    self.put_node(changed, now);
                }
                Ok(())
            }
            Move { inode, parent, name, replace } => {
                let node = self.catalog.node(volume, inode)?.clone();
                self.move_node(Node { parent, name, ..node }, replace, now)
            }
            Remove { inode, parent, name, recursive } => match self.catalog.node(volume, inode) {
                Err(_) => Ok(()),
                Ok(_) if inode == ROOT => Err(FsError::Invalid.into()),
                Ok(node) if (node.parent, &node.name) != (parent, &name) => {
                    Err(FsError::Missing.into())
                }
                Ok(node) if !recursive && self.has_children(node) => Err(FsError::NotEmpty.into()),
                Ok(_) => {
                    self.remove_tree(volume, inode);
                    self.touch(volume, parent, now);
                    Ok(())
                }
            },
        }
    }

    fn create_volume(
        &mut self,
        team: TeamName,
        id: VolumeId,
        name: VolumeName,
        now: UnixMillis,
    ) -> Result<(), Rejection> {
        self.catalog.team(&team)?;
        if let Some(known) = self.catalog.volumes.get(&id) {
            return (known.team == team).then_some(()).ok_or(Rejection::IdTaken(id.to_string()));
        } else if self.catalog.volumes(&team).any(|volume| volume.name == name) {
            return Err(Rejection::Conflict(format!(
                "volume {name} exists already; connect to it, or choose another name"
            )));
        } else if self.catalog.index.volumes_of.count(&team) >= MAX_VOLUMES {
            return Err(Rejection::OverQuota(format!(
                "team {team} has {MAX_VOLUMES} volumes, its limit; delete some"
            )));
        }
        self.put(Row::Volume(Volume { id, team: team.clone(), name, created_at: now }));
        // A template's user may have any id.
        self.put_node(Node { mode: 0o777, ..new_node(id, team, ROOT, Content::Folder, now) }, now);
        Ok(())
    }

    fn delete_volume(&mut self, id: VolumeId) -> Result<(), Rejection> {
        if let Some(sandbox) = self.catalog.index.mounted_by.get(&id).next() {
            return Err(Rejection::Conflict(format!(
                "volume {id} is mounted by {} sandboxes, running or paused, such as {sandbox}; kill them first",
                self.catalog.index.mounted_by.count(&id)
            )));
        }
        self.remove_tree(id, ROOT);
        self.delete(Key::Volume(id));
        Ok(())
    }

    fn make(
        &mut self,
        mut node: Node,
        attributes: Attributes,
        replace: bool,
    ) -> Result<(), Rejection> {
        let Node { volume, parent, .. } = node;
        match &node.content {
            _ if node.inode <= ROOT => return Err(FsError::Invalid.into()),
            Content::Link(target) if target.len() > MAX_PATH_BYTES => {
                return Err(FsError::TooLong.into());
            }
            _ => {}
        }
        let old = self.node_to_replace(&node, replace)?;
        let count = self.catalog.index.node_counts.get(&volume).map_or(0, |count| *count as usize);
        if old.is_none() && count >= MAX_VOLUME_NODES {
            return Err(Rejection::OverQuota(format!(
                "a volume has at most {MAX_VOLUME_NODES} files and folders; pack small files into archives"
            )));
        }
        if old.is_none()
            && self.catalog.level() < 2
            && self.catalog.nodes.len() >= REGION_NODES_AT_LEVEL_1
        {
            return Err(Rejection::OverQuota(format!(
                "a region's volumes have at most {REGION_NODES_AT_LEVEL_1} files and folders until an operator runs `forkyard cluster upgrade`"
            )));
        }
        node.blob().map_or(Ok(()), |blob| self.consume_claim(&node.team, blob))?;
        if let Some(old) = old {
            if !matches!(old.content, Content::Link(_)) {
                node.mode = old.mode;
                node.uid = old.uid;
                node.gid = old.gid;
            }
            self.delete(Key::Node(volume, old.inode));
        }
        let now = node.changed_at;
        self.put_node(with_attributes(node, attributes), now);
        self.touch(volume, parent, now);
        Ok(())
    }

    fn move_node(&mut self, moved: Node, replace: bool, now: UnixMillis) -> Result<(), Rejection> {
        let Node { volume, inode, parent, .. } = moved;
        let before = self.catalog.node(volume, inode)?;
        if *before == moved {
            return Ok(());
        }
        let old_parent = before.parent;
        let old = self.node_to_replace(&moved, replace)?;
        let up = |at: &Inode| self.catalog.node(volume, *at).ok().map(|node| node.parent);
        let above: Vec<_> = std::iter::successors(Some(parent), up).take(MAX_DEPTH).collect();
        if above.contains(&inode) || above.len() == MAX_DEPTH {
            return Err(FsError::Invalid.into());
        }
        old.into_iter().for_each(|old| self.delete(Key::Node(volume, old.inode)));
        self.put_node(moved, now);
        self.touch(volume, old_parent, now);
        self.touch(volume, parent, now);
        Ok(())
    }

    /// The node that `node` would replace, if there is one, or why `node` may not have its name.
    fn node_to_replace(&self, node: &Node, replace: bool) -> Result<Option<Node>, FsError> {
        let Node { volume, parent, name, .. } = node;
        if name.len() > MAX_FILE_NAME_BYTES {
            return Err(FsError::TooLong);
        } else if matches!(name.as_str(), "" | "." | "..") || name.contains(['/', '\0']) {
            return Err(FsError::Invalid);
        }
        self.catalog.folder(*volume, *parent)?;
        let Ok(old) = self.catalog.child(*volume, *parent, name) else { return Ok(None) };
        match (old.content == Content::Folder, node.content == Content::Folder) {
            _ if !replace => Err(FsError::Exists),
            (true, false) => Err(FsError::IsAFolder),
            (false, true) => Err(FsError::NotAFolder),
            _ if self.has_children(old) => Err(FsError::NotEmpty),
            _ => Ok(Some(old.clone())),
        }
    }

    fn has_children(&self, node: &Node) -> bool {
        self.catalog.entries(node.volume, node.inode, "").next().is_some()
    }

    fn remove_tree(&mut self, volume: VolumeId, top: Inode) {
        let mut left = vec![top];
        while let Some(inode) = left.pop() {
            left.extend(self.catalog.entries(volume, inode, "").map(|child| child.inode));
            self.delete(Key::Node(volume, inode));
        }
    }

    fn touch(&mut self, volume: VolumeId, folder: Inode, now: UnixMillis) {
        if let Ok(node) = self.catalog.node(volume, folder) {
            self.put_node(Node { modified_at: now, ..node.clone() }, now);
        }
    }

    fn put_node(&mut self, node: Node, changed_at: UnixMillis) {
        self.put(Row::Node(Node { changed_at, ..node }.into()));
    }
}

fn new_node(
    volume: VolumeId,
    team: TeamName,
    inode: Inode,
    content: Content,
    now: UnixMillis,
) -> Node {
    let mode = match content {
        Content::File(_) => 0o644,
        Content::Folder => 0o755,
        Content::Link(_) => 0o777,
    };
    Node {
        volume,
        team,
        inode,
        parent: 0,
        name: String::new(),
        content,
        mode,
        uid: DEFAULT_OWNER,
        gid: DEFAULT_OWNER,
        modified_at: now,
        changed_at: now,
        versions: Vec::new(),
    }
}

fn with_attributes(node: Node, Attributes { mode, uid, gid, modified_at }: Attributes) -> Node {
    Node {
        mode: mode.map_or(node.mode, |mode| mode & 0o7777),
        uid: uid.unwrap_or(node.uid),
        gid: gid.unwrap_or(node.gid),
        modified_at: modified_at.unwrap_or(node.modified_at),
        ..node
    }
}
