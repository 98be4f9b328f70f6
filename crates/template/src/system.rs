//! The slow part of an image: the root disk, the kernel and its drivers, in one folder.

use std::fs::{self, File, Permissions};
use std::io::{self, Read, Seek};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Instant;

use rustix::fs::SeekFrom;
use rustix::io::Errno;

use crate::error::{Error, cannot};
use crate::initrd::Module;
use crate::{apt, tool};

pub const DISK_MIB: u32 = 4096;
const RECIPE: &str = include_str!("base.sh");
pub const DEBIAN: &str = include_str!("debian.sh");

/// Programs that a build runs, and their Debian packages.
const TOOLS: [(&str, &str); 6] = [
    ("apt-get", "apt"),
    ("mkfs.ext4", "e2fsprogs"),
    ("mmdebstrap", "mmdebstrap"),
    ("mount", "mount"),
    ("unshare", "util-linux"),
    ("xz", "xz-utils"),
];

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

    /// False too when someone has freed space by deleting a part.
    pub fn is_whole(&self) -> bool {
        let modules = self.folder.join("modules");
        let parts = [self.kernel(), self.vmlinux(), self.disk(), self.digest_path(), modules];
        parts.iter().all(|part| part.exists())
    }

    /// The hash of the kernel and the disk, as [`System::seal`] recorded it.
    pub fn digest(&self) -> Result<Vec<u8>, Error> {
        let path = self.digest_path();
        fs::read(&path).map_err(cannot("read", &path))
    }

    /// The drivers, in the order in which they load.
    pub fn modules(&self) -> Result<Vec<Module>, Error> {
        let folder = self.folder.join("modules");
        let read = |entry: io::Result<fs::DirEntry>| {
            let entry = entry?;
            let name = entry.file_name().to_string_lossy().into_owned();
            Ok(Module { name, code: fs::read(entry.path())? })
        };
        let modules = fs::read_dir(&folder).and_then(|entries| entries.map(read).collect());
        let mut modules: Vec<Module> = modules.map_err(cannot("read", &folder))?;
        modules.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(modules)
    }

    /// Records the digest, and makes every file read-only and durable.
    pub fn seal(&self) -> Result<(), Error> {
        let mut hasher = blake3::Hasher::new();
        for path in [self.kernel(), self.disk()] {
            hash_sparse(&path, &mut hasher).map_err(cannot("read", &path))?;
        }
        let digest = self.digest_path();
        fs::write(&digest, hasher.finalize().to_string()).map_err(cannot("write", &digest))?;
        freeze(&self.folder).map_err(cannot("save", &self.folder))
    }
}

pub fn recipe_hash() -> blake3::Hash {
    blake3::Hasher::new()
        .update(RECIPE.as_bytes())
        .update(DEBIAN.as_bytes())
        .update(&DISK_MIB.to_le_bytes())
        .finalize()
}

/// Runs the recipe in the empty folder `work`, and returns the folder in it that holds the system.
pub fn build(work: &Path) -> Result<PathBuf, Error> {
    tracing::info!("base template: building it from Debian's packages, once");
    let started = Instant::now();
    let mut recipe = prepare(work, RECIPE)?;
    recipe.arg(DISK_MIB.to_string());
    tool::run("the base template's build", recipe)?;
    tracing::info!("base template: built in {} s", started.elapsed().as_secs());
    Ok(work.join("out"))
}

/// The command that runs `recipe` in `work`, with the host's Debian release as its first argument.
pub fn prepare(work: &Path, recipe: &str) -> Result<Command, Error> {
    if !rustix::process::geteuid().is_root() {
        return Err(Error::NotRoot);
    }
    let codename = apt::codename()?;
    TOOLS.iter().try_for_each(|(tool, package)| tool::require(tool, package))?;
    let inputs = [
        ("sources.list", apt::sources(&codename, work)?),
        ("apt.conf", apt::download_settings()?),
        ("debian.sh", DEBIAN.to_owned()),
        ("recipe.sh", recipe.to_owned()),
    ];
    for (name, text) in inputs {
        let path = work.join(name);
        fs::write(&path, text).map_err(cannot("write", &path))?;
    }
    // The shell is the first process of a PID namespace, so all that it started dies with it.
    let mut command = tool::command("unshare");
    command.args(["--pid", "--kill-child", "--mount-proc", "--propagation=slave", "--uts"]);
    command.args(["sh", "recipe.sh", &codename]).current_dir(work);
    Ok(command)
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

pub fn freeze(path: &Path) -> io::Result<()> {
    if path.is_dir() {
        fs::read_dir(path)?.try_for_each(|entry| freeze(&entry?.path()))?;
    } else {
        fs::set_permissions(path, Permissions::from_mode(0o444))?;
    }
    File::open(path)?.sync_all()
}
