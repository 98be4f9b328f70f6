//! The slow part of an image: the root disk, the kernel and its drivers, in one folder.

use std::fs::{self, File, Permissions};
use std::io::{self, Read, Seek};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Instant, SystemTime};

use rustix::fs::SeekFrom;
use rustix::io::Errno;

use crate::archive::Archive;
use crate::error::{Error, cannot};
use crate::{Settings, apt, tool};

pub const DISK_MIB: u32 = 4096;
const RECIPE: &str = include_str!("base.sh");
pub const DEBIAN: &str = include_str!("debian.sh");

const TOOLBOX: &str = include_str!("toolbox.sh");

/// Programs that a build runs, and their packages.
const TOOLS: [(&str, &str); 4] =
    [("mkfs.ext4", "e2fsprogs"), ("mount", "mount"), ("unshare", "util-linux"), ("xz", "xz-utils")];
/// Programs that a build runs, and that only Debian and its relatives have.
const DEBIAN_ONLY_TOOLS: [&str; 2] = ["mmdebstrap", "dpkg-deb"];

pub struct System {
    folder: PathBuf,
}

impl System {
    pub fn in_folder(folder: PathBuf) -> Self {
        Self { folder }
    }

    pub fn kernel(&self) -> PathBuf {
        self.folder.join("kernel")
    }

    pub fn vmlinux(&self) -> PathBuf {
        self.folder.join("vmlinux")
    }

    pub fn disk(&self) -> PathBuf {
        self.folder.join("disk.ext4")
    }

    fn digest_path(&self) -> PathBuf {
        self.folder.join("digest")
    }

    /// When the system was built. It is `None` if a part is missing, since someone may have deleted
    /// one to free space.
    pub fn built_at(&self) -> Option<SystemTime> {
        let parts = [self.kernel(), self.vmlinux(), self.disk(), self.modules()];
        modified(&self.digest_path()).filter(|_| parts.iter().all(|part| part.exists()))
    }

    /// The hash of the kernel and the disk, as [`System::finish`] recorded it.
    pub fn digest(&self) -> Result<Vec<u8>, Error> {
        let path = self.digest_path();
        fs::read(&path).map_err(cannot("read", &path))
    }

    pub fn modules(&self) -> PathBuf {
        self.folder.join("modules")
    }

    /// Records the digest, and makes every file read-only and durable.
    pub fn finish(&self) -> Result<(), Error> {
        let mut hasher = blake3::Hasher::new();
        for path in [self.kernel(), self.disk()] {
            hash_sparse(&path, &mut hasher).map_err(cannot("read", &path))?;
        }
        let digest = self.digest_path();
        fs::write(&digest, hasher.finalize().to_string()).map_err(cannot("write", &digest))?;
        make_read_only_and_sync(&self.folder).map_err(cannot("save", &self.folder))
    }
}

/// The cache's key for a system. With no suite, the key stands for whichever release the host had
/// or chose when it built the system.
pub fn recipe_hash(suite: Option<&str>) -> blake3::Hash {
    blake3::Hasher::new()
        .update(RECIPE.as_bytes())
        .update(DEBIAN.as_bytes())
        .update(&DISK_MIB.to_le_bytes())
        .update(suite.unwrap_or_default().as_bytes())
        .finalize()
}

/// Runs the recipe in the empty folder `work`, and returns the subfolder that contains the system.
pub fn build(work: &Path, settings: &Settings) -> Result<PathBuf, Error> {
    tracing::info!("base template: building it from Debian's packages");
    let started = Instant::now();
    let mut recipe = prepare(work, RECIPE, settings)?;
    recipe.arg(DISK_MIB.to_string());
    tool::run("the base template's build", recipe)?;
    tracing::info!("base template: built in {} s", started.elapsed().as_secs());
    Ok(work.join("out"))
}

/// The command that runs `recipe` in `work`, with the guests' Debian release as its first argument.
pub fn prepare(work: &Path, recipe: &str, settings: &Settings) -> Result<Command, Error> {
    if !rustix::process::geteuid().is_root() {
        return Err(Error::NotRoot);
    }
    let archive = Archive::for_this_host(settings)?;
    TOOLS.iter().try_for_each(|(tool, package)| tool::require(tool, package))?;
    // The shell is the first process of a PID namespace, so all that it started dies with it.
    let mut command = tool::command("unshare");
    command.args(["--pid", "--kill-child", "--mount-proc", "--propagation=slave", "--uts"]);
    command.args(["sh", "recipe.sh", &archive.suite]).current_dir(work);
    if tool::is_installed("apt-get") {
        tool::require("mmdebstrap", "mmdebstrap")?;
    } else {
        tool::require("debootstrap", "debootstrap")?;
        install_stand_ins(work, &archive, &mut command)?;
    }
    let inputs = [
        ("sources.list", archive.sources(work)?),
        ("apt.conf", apt::download_settings()?),
        ("debian.sh", DEBIAN.to_owned()),
        ("recipe.sh", recipe.to_owned()),
    ];
    for (name, text) in inputs {
        let path = work.join(name);
        fs::write(&path, text).map_err(cannot("write", &path))?;
    }
    Ok(command)
}

/// Puts stand-ins for Debian's tools at the head of the recipe's `PATH`.
fn install_stand_ins(work: &Path, archive: &Archive, recipe: &mut Command) -> Result<(), Error> {
    let folder = work.join("stand-ins");
    let install = |name| {
        fs::write(folder.join(name), TOOLBOX)?;
        fs::set_permissions(folder.join(name), Permissions::from_mode(0o755))
    };
    let installed =
        fs::create_dir(&folder).and_then(|()| DEBIAN_ONLY_TOOLS.into_iter().try_for_each(install));
    installed.map_err(cannot("write to", &folder))?;
    recipe.env("PATH", format!("{}:{}", folder.display(), tool::PATH));
    recipe.env("DEBIAN_SUITE", &archive.suite).env("DEBIAN_MIRROR", &archive.mirror);
    recipe.env("DEBIAN_KEYRING", &archive.keyring);
    Ok(())
}

/// Hashes a file's length and its data with their places, without reading its holes.
fn hash_sparse(path: &Path, hasher: &mut blake3::Hasher) -> io::Result<()> {
    let mut file = File::open(path)?;
    hasher.update(&file.metadata()?.len().to_le_bytes());
    let mut end = 0;
    loop {
        let start = match rustix::fs::seek(&file, SeekFrom::Data(end)) {
            Err(Errno::NXIO) => return Ok(()),
            start => start?,
        };
        end = rustix::fs::seek(&file, SeekFrom::Hole(start))?;
        file.seek(io::SeekFrom::Start(start))?;
        hasher.update(&start.to_le_bytes()).update(&end.to_le_bytes());
        hasher.update_reader((&file).take(end - start))?;
    }
}

pub fn make_read_only_and_sync(path: &Path) -> io::Result<()> {
    if path.is_dir() {
        fs::read_dir(path)?.try_for_each(|entry| make_read_only_and_sync(&entry?.path()))?;
    } else {
        fs::set_permissions(path, Permissions::from_mode(0o444))?;
    }
    File::open(path)?.sync_all()
}

pub fn modified(path: &Path) -> Option<SystemTime> {
    path.metadata().and_then(|it| it.modified()).ok()
}
