//! Notices when a VMM's program is replaced by another version, as a package's update does.
//!
//! A worker surveys its VMM once. A guest under another version would be recorded with the wrong
//! hardware, and its memory could then be stranded.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use forkyard_model::Version;
use tokio::sync::Mutex;

use crate::launcher::{first_line, parse_version};

pub struct ProgramFile {
    path: PathBuf,
    version: Version,
    /// What comes before the version in the program's first line.
    prefix: &'static str,
    /// The file as it was when it last gave that version.
    checked: Mutex<Option<Stamp>>,
}

/// A file's inode, and when that last changed.
type Stamp = (u64, i64, i64);

impl ProgramFile {
    pub fn new(path: &Path, version: Version, prefix: &'static str) -> Self {
        Self { path: path.to_owned(), version, prefix, checked: Mutex::default() }
    }

    /// A program that cannot be run is not taken for replaced: its launch fails, and says why.
    pub async fn is_replaced(&self) -> bool {
        let mut checked = self.checked.lock().await;
        let found = self.path.metadata().ok().map(|it| (it.ino(), it.ctime(), it.ctime_nsec()));
        if *checked == found {
            return false;
        }
        let line = first_line(&self.path, "--version").await.unwrap_or_default();
        let Some(version) = parse_version(&line, self.prefix) else { return false };
        if version == self.version {
            *checked = found;
        }
        version != self.version
    }
}

#[tokio::test]
async fn only_another_version_counts_as_a_replacement() {
    const INSTALL: &str = r#"printf '#!/bin/sh\necho version %s' $0 >a; chmod +x a; mv a qemu"#;
    let folder = tempfile::tempdir().unwrap();
    let program = ProgramFile::new(&folder.path().join("qemu"), Version(7, 2), "version ");
    for (version, is_replaced) in [("7.2.1", false), ("7.2.22", false), ("10.0.2", true)] {
        // Through a shell, since a file that this process has had open for writing may not run yet.
        let mut shell = std::process::Command::new("sh");
        shell.args(["-c", INSTALL, version]).current_dir(&folder).status().unwrap();
        assert_eq!(program.is_replaced().await, is_replaced, "{version}");
    }
}
