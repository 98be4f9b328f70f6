//! The region's folder.
//!
//! ```text
//! region.json                   its keys and the options that cannot change
//! NODE/, NODE.toml, NODE.log    a node's state, config and log
//! certs/                        the CA, the nodes' certificates, and the sealing keys
//! roots.pem                     with --tls, the CAs that clients trust
//! store/                        the default store
//! nodes.json, env               there only while the region is ready
//! ```
//!
//! A lock on the folder itself admits one `dev` at a time. Files are replaced atomically. A folder
//! that was made for a region that never started is removed again.

use std::collections::BTreeMap;
use std::fs::{self, File, OpenOptions, Permissions, TryLockError};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::net::Ipv4Addr;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt, chown};
use std::path::{Path, PathBuf};

use forkyard_encryption::Keys;
use forkyard_store::Location;
use forkyard_tls::{Authority, DEFAULT_VALIDITY};
use serde::{Deserialize, Serialize};

use super::Options;
use super::error::{Error, cannot};
use crate::bootstrap;

const IDENTITY: &str = "region.json";
const STORE: &str = "store";
const CERTS: &str = "certs";
const NODES: &str = "nodes.json";
const ENV: &str = "env";

const QUOTED_LINES: usize = 20;
const QUOTED_BYTES: u64 = 16 << 10;

/// The contents of `region.json`, which make a later `dev` on this folder the same region.
#[derive(Serialize, Deserialize)]
pub struct Identity {
    format: Format,
    controls: u8,
    /// The store's URL. It is absent for the default store, so that the folder can be moved.
    store: Option<String>,
    pub api_key: String,
    pub token_secret: String,
}

#[derive(Serialize, Deserialize)]
enum Format {
    #[serde(rename = "forkyard-dev-1")]
    V1,
}

/// A node's entry in `nodes.json`.
#[derive(Serialize)]
pub struct NodeEntry {
    pub pid: u32,
    pub metrics: String,
}

pub struct Folder {
    path: PathBuf,
    /// The folders that this process made, innermost first, which a drop removes. The list is
    /// emptied once the region has started.
    created: Vec<PathBuf>,
    _lock: File,
}

impl Folder {
    /// Makes the folder if need be, locks it, and removes the `env` and `nodes.json` of a killed
    /// `dev`.
    pub fn lock(path: &Path) -> Result<Self, Error> {
        let unusable = || cannot(format!("use {} as the region's folder", path.display()));
        let path = std::path::absolute(path).map_err(unusable())?;
        let created = path.ancestors().take_while(|folder| !folder.exists());
        let created = created.map(Path::to_owned).collect();
        let lock = fs::create_dir_all(&path).and_then(|()| File::open(&path));
        let lock = lock.map_err(unusable())?;
        match lock.try_lock() {
            Err(TryLockError::WouldBlock) => return Err(Error::InUse(path)),
            locked => locked.map_err(io::Error::from).map_err(unusable())?,
        }
        let folder = Self { path: path.canonicalize().map_err(unusable())?, created, _lock: lock };
        let ready_file =
            [ENV, NODES].map(|name| folder.join(name)).into_iter().find(|f| f.exists());
        if let Some(file) = ready_file.filter(|_| !folder.join(IDENTITY).exists()) {
            return Err(Error::NotARegion(file));
        }
        folder.remove_ready_files()?;
        Ok(folder)
    }

    pub fn join(&self, name: &str) -> PathBuf {
        self.path.join(name)
    }

    pub fn certificate_of(&self, node: &str) -> PathBuf {
        self.join(CERTS).join(format!("{node}.pem"))
    }

    /// Gives a node a certificate that is valid from now, whether or not it had one.
    pub fn certify(&self, name: &str) -> Result<(), Error> {
        let authority = Authority::create_or_open(&self.join(CERTS))?;
        authority.keep_secret(Keys::FILE, Keys::generate)?;
        let node = name.parse().map_err(cannot("name a node"))?;
        if !authority.add(&node, DEFAULT_VALIDITY)? {
            authority.renew(&node.name, DEFAULT_VALIDITY)?;
        }
        Ok(())
    }

    /// Makes the gateway's certificate for its clients, and returns the file that they must trust.
    pub fn certify_site(&self, domain: &str) -> Result<PathBuf, Error> {
        let authority = Authority::create_or_open(&self.join(CERTS))?;
        authority
            .certify_site(&[Ipv4Addr::LOCALHOST.to_string(), domain.into()], DEFAULT_VALIDITY)?;
        self.replace(bootstrap::ROOTS_FILE, &authority.roots_for_clients()?, chown_to_sudo_user)
    }

    pub fn sealing_keys(&self) -> PathBuf {
        self.join(CERTS).join(Keys::FILE)
    }

    pub fn default_store(&self) -> Location {
        Location::Folder(self.join(STORE))
    }

    /// The identity of the region in the folder, if `options` agree with it. A new folder gets a
    /// new identity.
    pub fn identity(&self, options: &Options) -> Result<Identity, Error> {
        let default_store = self.default_store().to_string();
        let store = options.store.as_ref().map(Location::to_string);
        let store = store.filter(|store| *store != default_store);
        let file = self.join(IDENTITY);
        let text = match fs::read(&file) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                return Ok(Identity {
                    format: Format::V1,
                    controls: options.controls,
                    store,
                    api_key: bootstrap::new_api_key(),
                    token_secret: bootstrap::new_token_secret(),
                });
            }
            text => text.map_err(cannot(format!("read {}", file.display())))?,
        };
        let kept: Identity =
            serde_json::from_slice(&text).map_err(|source| Error::Identity { file, source })?;
        let made_with = if kept.controls != options.controls {
            format!("--controls {}", kept.controls)
        } else if kept.store != store {
            kept.store.map_or("no --store".to_owned(), |store| format!("--store {store}"))
        } else {
            return Ok(kept);
        };
        Err(Error::OtherRegion { dir: self.path.clone(), made_with })
    }

    /// Writes `region.json`. From then on the folder belongs to a region, and is not removed on
    /// drop.
    pub fn persist(&mut self, identity: &Identity) -> Result<(), Error> {
        let text = serde_json::to_string_pretty(identity).map_err(cannot("encode the keys"))?;
        self.write(IDENTITY, &text)?;
        self.created.clear();
        if identity.store.is_none() {
            // The store will contain guests' memory.
            fs::set_permissions(self.join(STORE), Permissions::from_mode(0o700))
                .map_err(cannot("make the store private"))?;
        }
        Ok(())
    }

    /// Replaces a file atomically. Only its owner may read it.
    pub fn write(&self, name: &str, text: &str) -> Result<PathBuf, Error> {
        self.replace(name, text, |_| Ok(()))
    }

    fn replace(
        &self,
        name: &str,
        text: &str,
        finish: impl FnOnce(&Path) -> io::Result<()>,
    ) -> Result<PathBuf, Error> {
        let path = self.join(name);
        let write = || {
            let mut file = tempfile::NamedTempFile::new_in(&self.path)?;
            file.write_all(text.as_bytes())?;
            finish(file.path())?;
            file.as_file().sync_all()?;
            file.persist(&path).map_err(io::Error::from)
        };
        write().map_err(cannot(format!("write {}", path.display())))?;
        Ok(path)
    }

    /// Writes `nodes.json`, and then `env`, whose path it returns.
    pub fn write_ready_files(
        &self,
        nodes: &BTreeMap<String, NodeEntry>,
        variables: &str,
    ) -> Result<PathBuf, Error> {
        let listed = serde_json::to_string_pretty(nodes).map_err(cannot("list the nodes"))?;
        self.replace(NODES, &listed, chown_to_sudo_user)?;
        self.replace(ENV, variables, chown_to_sudo_user)
    }

    pub fn remove_ready_files(&self) -> Result<(), Error> {
        [ENV, NODES].iter().try_for_each(|name| match fs::remove_file(self.join(name)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            removed => removed.map_err(cannot(format!("remove {}", self.join(name).display()))),
        })
    }

    pub fn log_path(&self, node: &str) -> PathBuf {
        self.join(&format!("{node}.log"))
    }

    /// Starts a node's log afresh, keeping the last start's as `NODE.log.1`.
    pub fn open_log(&self, node: &str) -> io::Result<File> {
        let path = self.log_path(node);
        if path.exists() {
            fs::rename(&path, path.with_added_extension("1"))?;
        }
        // The log is opened for appending, because a worker and its pager both write to it.
        OpenOptions::new().create(true).append(true).mode(0o600).open(path)
    }

    pub fn last_lines(&self, node: &str) -> String {
        let read = || {
            let mut log = File::open(self.log_path(node))?;
            log.seek(SeekFrom::Start(log.metadata()?.len().saturating_sub(QUOTED_BYTES)))?;
            let mut tail = Vec::new();
            log.take(QUOTED_BYTES).read_to_end(&mut tail)?;
            io::Result::Ok(String::from_utf8_lossy(&tail).into_owned())
        };
        let tail = read().unwrap_or_else(|error| format!("(unreadable: {error})"));
        let lines: Vec<_> = tail.lines().collect();
        lines[lines.len().saturating_sub(QUOTED_LINES)..].join("\n")
    }
}

impl Drop for Folder {
    fn drop(&mut self) {
        for folder in &self.created {
            _ = fs::remove_dir(folder);
        }
    }
}

/// Gives a file to the user who ran `sudo`, whose programs are the region's clients.
fn chown_to_sudo_user(file: &Path) -> io::Result<()> {
    let id = |name| std::env::var(name).ok()?.parse().ok();
    chown(file, id("SUDO_UID"), id("SUDO_GID"))
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;

    fn options(arguments: &[&str]) -> Options {
        #[derive(Parser)]
        struct Dev {
            #[command(flatten)]
            options: Options,
        }
        Dev::parse_from(["dev", "--dir=unused"].iter().chain(arguments)).options
    }

    #[test]
    fn a_folder_of_format_1_is_the_same_region_under_the_same_options() {
        let dir = tempfile::tempdir().unwrap();
        let fixture = r#"{"format": "forkyard-dev-1", "controls": 3, "store": null,
            "api_key": "key", "token_secret": "secret"}"#;
        fs::write(dir.path().join(IDENTITY), fixture).unwrap();
        fs::write(dir.path().join(ENV), "stale").unwrap();
        let folder = Folder::lock(dir.path()).unwrap();
        assert!(!dir.path().join(ENV).exists());
        assert!(matches!(Folder::lock(dir.path()), Err(Error::InUse(_))));

        assert_eq!(folder.identity(&options(&["--controls=3"])).unwrap().api_key, "key");
        let refusal = |arguments| folder.identity(&options(arguments)).err().unwrap().to_string();
        assert!(refusal(&[]).contains("--controls 3"));
        assert!(refusal(&["--controls=3", "--store=/elsewhere"]).contains("no --store"));
    }

    #[test]
    fn a_new_folder_stays_only_once_it_is_persisted() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("a/b");
        drop(Folder::lock(&path).unwrap());
        assert_eq!(fs::read_dir(&dir).unwrap().count(), 0);

        let mut folder = Folder::lock(&path).unwrap();
        fs::create_dir(path.join(STORE)).unwrap();
        folder.persist(&folder.identity(&options(&[])).unwrap()).unwrap();
        drop(folder);
        assert!(path.join(IDENTITY).exists());
    }

    #[test]
    fn someone_elses_env_file_is_left_alone() {
        let dir = tempfile::tempdir().unwrap();
        fs::write(dir.path().join(ENV), "mine").unwrap();
        assert!(matches!(Folder::lock(dir.path()), Err(Error::NotARegion(_))));
        assert_eq!(fs::read(dir.path().join(ENV)).unwrap(), b"mine");
    }
}
