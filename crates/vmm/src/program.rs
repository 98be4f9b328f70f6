//! Reads the version of a VMM's program, and notices when a package's update replaces it with
//! another.
//!
//! A worker probes its VMM once. A guest under another version would be recorded with the wrong
//! hardware, and its memory might then be restorable nowhere.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use forkyard_model::Version;
use tokio::sync::Mutex;

use crate::Error;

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

/// A program's real path, and the first line that it prints of its version.
pub async fn identify(path: &Path) -> Result<(PathBuf, String), Error> {
    let program = path.canonicalize();
    let program = program.map_err(|source| Error::NoProgram { path: path.to_owned(), source })?;
    let version = first_line(&program, "--version").await?;
    Ok((program, version))
}

pub async fn first_line(program: &Path, option: &str) -> Result<String, Error> {
    let output = tokio::process::Command::new(program).arg(option).output().await;
    let output = output.map_err(|source| Error::NoProgram { path: program.to_owned(), source })?;
    Ok(String::from_utf8_lossy(&output.stdout).lines().next().unwrap_or_default().to_owned())
}

/// Parses the major and minor version that follow `prefix`.
pub fn parse_version(line: &str, prefix: &str) -> Option<Version> {
    let mut numbers =
        line.split_once(prefix)?.1.split(|c: char| !c.is_ascii_digit()).map(str::parse);
    Some(Version(numbers.next()?.ok()?, numbers.next()?.ok()?))
}

#[test]
fn versions_are_read_as_they_are_printed() {
    let debian = "QEMU emulator version 7.2.22 (Debian 1:7.2+dfsg-7+deb12u18+b3)";
    assert_eq!(parse_version(debian, "version "), Some(Version(7, 2)));
    assert_eq!(parse_version("QEMU emulator version 10.0.2", "version "), Some(Version(10, 0)));
    assert_eq!(parse_version("Firecracker v1.17.0-dev", "Firecracker v"), Some(Version(1, 17)));
    assert_eq!(parse_version("v10.0.0", "v"), Some(Version(10, 0)));
    assert_eq!(parse_version("6.12.47+deb13-amd64", ""), Some(Version(6, 12)));
    assert_eq!(parse_version("6.16-amd64", ""), Some(Version(6, 16)));
    assert_eq!(parse_version("something else", "version "), None);
}

#[tokio::test]
async fn only_another_version_counts_as_a_replacement() {
    const INSTALL: &str = r#"printf '#!/bin/sh\necho version %s' $0 >a; chmod +x a; mv a qemu"#;
    let folder = tempfile::tempdir().unwrap();
    let program = ProgramFile::new(&folder.path().join("qemu"), Version(7, 2), "version ");
    for (version, is_replaced) in [("7.2.1", false), ("7.2.22", false), ("10.0.2", true)] {
        // A shell writes the file, since a file that this process has had open for writing may not
        // run yet.
        let mut shell = std::process::Command::new("sh");
        shell.args(["-c", INSTALL, version]).current_dir(&folder).status().unwrap();
        assert_eq!(program.is_replaced().await, is_replaced, "{version}");
    }
}
