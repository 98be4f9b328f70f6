//! The git working tree that `run` copies: its tracked files, and the others that are not ignored.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{ErrorKind, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

pub struct WorkingTree {
    root: PathBuf,
    /// The folder that the user is in, from the root.
    pub here: String,
    /// The files' paths from the root. Some may have been deleted since git last looked.
    paths: BTreeSet<PathBuf>,
}

impl WorkingTree {
    pub fn around(folder: &Path) -> Result<Self> {
        let root = output(git(folder).args(["rev-parse", "--show-toplevel"]))
            .context("`run` copies a git working tree; go into one, or make one with `git init`")?;
        let root = fs::canonicalize(OsStr::from_bytes(root.strip_suffix(b"\n").unwrap_or(&root)))?;
        let folder = fs::canonicalize(folder)?;
        let here = folder.strip_prefix(&root).ok().and_then(Path::to_str);
        let here =
            here.context("this folder is outside the working tree, or not named in UTF-8")?;

        let mut paths = BTreeSet::new();
        let mut repositories = vec![PathBuf::new()];
        while let Some(repository) = repositories.pop() {
            let mut list = git(&root.join(&repository));
            list.args(["ls-files", "-z", "--cached", "--others", "--exclude-standard"]);
            if repository != Path::new("") {
                // In a git hook, these variables describe the outermost repository.
                list.env_remove("GIT_DIR").env_remove("GIT_INDEX_FILE").env_remove("GIT_WORK_TREE");
            }
            for name in output(&mut list)?.split(|&byte| byte == 0).filter(|name| !name.is_empty())
            {
                let path: PathBuf = repository.join(OsStr::from_bytes(name)).components().collect();
                let whole = root.join(&path);
                // Git lists a submodule, or any repository inside this one, as one entry.
                let is_inner = !whole.is_symlink() && whole.join(".git").exists();
                if paths.insert(path.clone()) && is_inner {
                    repositories.push(path);
                }
            }
        }
        Ok(Self { here: here.to_owned(), root, paths })
    }

    /// Writes a tar archive, with modes, times and symbolic links as they are.
    pub fn pack(&self, output: impl Write) -> Result<()> {
        let mut archive = tar::Builder::new(output);
        for path in &self.paths {
            self.add(&mut archive, path)
                .with_context(|| format!("cannot copy {}", path.display()))?;
        }
        Ok(archive.into_inner()?.flush()?)
    }

    fn add(&self, archive: &mut tar::Builder<impl Write>, path: &Path) -> Result<()> {
        let whole = self.root.join(path);
        let metadata = match fs::symlink_metadata(&whole) {
            Err(error)
                if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) =>
            {
                return Ok(());
            }
            metadata => metadata?,
        };
        // A tracked file's folder may have become a link, to files that are no part of the tree.
        let folder = whole.parent().unwrap_or(&self.root);
        if fs::canonicalize(folder)? != folder {
            return Ok(());
        }
        let mut header = tar::Header::new_gnu();
        header.set_metadata(&metadata);
        if metadata.is_symlink() {
            archive.append_link(&mut header, path, fs::read_link(&whole)?)?;
        } else if metadata.is_file() {
            // Any other length than the header's would garble the rest of the archive.
            let mut contents = File::open(&whole)?.take(metadata.len());
            archive.append_data(&mut header, path, &mut contents)?;
            ensure!(contents.limit() == 0, "it shrank while it was being read; try again");
        } else if metadata.is_dir() {
            archive.append_data(&mut header, path, std::io::empty())?;
        }
        Ok(())
    }
}

fn git(folder: &Path) -> Command {
    let mut git = Command::new("git");
    git.current_dir(folder);
    git
}

fn output(git: &mut Command) -> Result<Vec<u8>> {
    let output = git.output().context("cannot run git; install it")?;
    ensure!(output.status.success(), "git: {}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(output.stdout)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_git_would_see_is_packed_and_nothing_else() {
        let scratch = tempfile::tempdir().unwrap();
        let script = r#"set -e
            mkdir outside tree; echo secret >outside/file; cd tree; git init -q
            mkdir src linked; echo '*.log' >.gitignore
            touch src/a.log forced.log deleted linked/file; git add -f forced.log deleted linked
            rm -r deleted linked; ln -s ../outside linked
            echo run >'src/a b'; chmod 755 'src/a b'
            git init -q inner; echo junk >inner/.gitignore; touch inner/junk inner/kept"#;
        let mut shell = Command::new("sh");
        assert!(shell.args(["-c", script]).current_dir(&scratch).status().unwrap().success());

        let tree = WorkingTree::around(&scratch.path().join("tree/src")).unwrap();
        let mut packed = Vec::new();
        tree.pack(&mut packed).unwrap();
        let mut names = Vec::new();
        for entry in tar::Archive::new(&packed[..]).entries().unwrap().map(Result::unwrap) {
            let name = entry.path().unwrap().display().to_string();
            match &*name {
                "linked" => assert_eq!(&*entry.link_name_bytes().unwrap(), b"../outside"),
                "src/a b" => assert_eq!(entry.header().mode().unwrap() & 0o777, 0o755),
                _ => {}
            }
            names.push(name);
        }
        assert_eq!(tree.here, "src");
        assert_eq!(
            names.join(","),
            ".gitignore,forced.log,inner,inner/.gitignore,inner/kept,linked,src/a b"
        );
    }
}
