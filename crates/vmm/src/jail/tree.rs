//! The cgroups of one worker's VMMs: `forkyard-<its folder's digest>/<user>`.
//!
//! The cgroups are the only record of which users are taken, and of which VMMs a dead worker has
//! left. A worker keeps a shared lock on its tree, so any other worker can tell that a tree is
//! abandoned.

use std::collections::HashSet;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;

use super::{Cgroup, Limits};
use crate::Error;
use crate::fingerprint::digest;

const PREFIX: &str = "forkyard-";

/// The user ids for VMMs. No distribution gives these to people, services or containers.
const USERS: Range<u32> = 0x7000_0000..0x7800_0000;

#[derive(Clone)]
pub struct Jails(Arc<Tree>);

struct Tree {
    home: Cgroup,
    own: Cgroup,
    _lock: File,
}

impl Jails {
    /// Opens the tree of the worker whose folder is `dir`, an absolute path.
    pub fn open(dir: &Path) -> Result<Self, Error> {
        clear_abandoned_jails();
        let open = || loop {
            let home = Cgroup::home()?;
            let own = home.child(&format!("{PREFIX}{}", digest(dir.as_os_str().as_bytes())));
            std::fs::create_dir_all(own.dir()).map_err(crate::with_path(own.dir()))?;
            // Until the tree is locked, another worker may take it for abandoned and remove it.
            let Ok(lock) = File::open(own.dir()) else { continue };
            lock.lock_shared()?;
            if own.dir().metadata().map(|now| now.ino()).ok() == Some(lock.metadata()?.ino()) {
                own.make().and_then(|()| own.make_parent())?;
                return Ok(Self(Arc::new(Tree { home, own, _lock: lock })));
            }
        };
        open().map_err(Error::NoCgroups)
    }

    /// Picks a user that no VMM has, and makes its cgroup.
    pub(super) fn add(&self, limits: Limits) -> io::Result<(u32, Cgroup)> {
        let trees = trees(&self.0.home)?;
        let is_free = |user: &u32| trees.iter().all(|it| !it.dir().join(user.to_string()).exists());
        let user = std::iter::repeat_with(|| rand::random_range(USERS)).find(is_free);
        let user = user.expect("the draws never end");
        let cgroup = self.0.own.child(&user.to_string());
        let made = cgroup.make().and_then(|()| cgroup.limit(limits));
        made.inspect_err(|_| cgroup.remove())?;
        Ok((user, cgroup))
    }

    /// Ends the VMMs that earlier workers left, except the pids in `kept`, in the background. Call
    /// this before any VMM is launched.
    pub fn sweep(&self, kept: &HashSet<u32>) -> io::Result<()> {
        let mut left = self.0.own.children()?;
        left.retain(|(_, cgroup)| !cgroup.processes().iter().any(|pid| kept.contains(pid)));
        tokio::task::spawn_blocking(move || left.iter().for_each(|(_, cgroup)| cgroup.remove()));
        Ok(())
    }
}

fn trees(home: &Cgroup) -> io::Result<Vec<Cgroup>> {
    let ours = home.children()?.into_iter().filter(|(name, _)| name.starts_with(PREFIX));
    Ok(ours.map(|(_, tree)| tree).collect())
}

/// Removes the empty cgroups of workers that are not running. It ends no process.
pub fn clear_abandoned_jails() {
    for tree in Cgroup::home().and_then(|home| trees(&home)).unwrap_or_default() {
        let Ok(lock) = File::open(tree.dir()) else { continue };
        if lock.try_lock().is_ok() {
            let jails = tree.children().unwrap_or_default();
            jails.iter().for_each(|(_, jail)| _ = jail.remove_if_empty());
            _ = tree.remove_if_empty();
        }
    }
}
