//! The folder that a Dockerfile copies from, without what its `.dockerignore` leaves out.

use std::fs::{self, File};
use std::io::{self, BufWriter, Read, Seek};
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context as _, Result, ensure};
use forkyard_registry::decompressed;
use futures::executor::block_on;
use globset::{GlobBuilder, GlobMatcher};
use tokio::io::AsyncReadExt as _;
use walkdir::WalkDir;

use super::Upload;

const MAX_TEXT_BYTES: u64 = 1 << 20;
const BLOCK_BYTES: usize = 512;
/// This much of a compressed archive contains its first block.
const HEAD_BYTES: u64 = 256 << 10;

pub struct Context {
    root: PathBuf,
    /// The last rule that matches a path, or a folder above it, says whether the path is left out.
    rules: Vec<(GlobMatcher, bool)>,
    /// Whether a link that a source names may lead out of the context.
    is_trusted: bool,
}

/// Reads a text file, with plain newlines and no byte order mark.
pub fn read_text(path: &Path) -> Result<String> {
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_TEXT_BYTES + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= MAX_TEXT_BYTES, "it is over {MAX_TEXT_BYTES} bytes");
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
    ensure!(!is_malformed, "it is not text in UTF-8");
    Ok(text.replace("\r\n", "\n"))
}

fn pattern(path: &Path) -> Result<GlobMatcher> {
    let text = path.to_string_lossy().replace('{', "[{]").replace('}', "[}]");
    Ok(GlobBuilder::new(&text).literal_separator(true).build()?.compile_matcher())
}

/// Returns the path from the context's root, whether or not it was written with a leading `/`.
fn relative(text: &str) -> Option<PathBuf> {
    let mut clean = PathBuf::new();
    for part in Path::new(text).components() {
        match part {
            Component::Normal(name) => clean.push(name),
            Component::ParentDir if !clean.pop() => return None,
            _ => {}
        }
    }
    Some(clean)
}

impl Context {
    pub fn at(folder: &Path, dockerfile: &Path) -> Result<Self> {
        let mut context = Self { is_trusted: false, ..Self::trusted(folder)? };
        let files = [dockerfile.with_added_extension("dockerignore"), folder.join(".dockerignore")];
        let Some(file) = files.iter().find(|file| file.exists()) else { return Ok(context) };
        let text = read_text(file).with_context(|| format!("cannot read {}", file.display()))?;
        for (number, line) in
            (1..).zip(text.lines().map(str::trim)).filter(|(_, line)| !line.starts_with('#'))
        {
            let exception = line.strip_prefix('!').map(str::trim);
            if let Some(path) =
                relative(exception.unwrap_or(line)).filter(|it| it.file_name().is_some())
            {
                let rule =
                    pattern(&path).with_context(|| format!("{}, line {number}", file.display()))?;
                context.rules.push((rule, exception.is_none()));
            }
        }
        Ok(context)
    }

    pub fn trusted(folder: &Path) -> Result<Self> {
        let root =
            folder.canonicalize().with_context(|| format!("cannot find {}", folder.display()))?;
        Ok(Self { root, rules: Vec::new(), is_trusted: true })
    }

    fn ignores(&self, path: &Path) -> bool {
        let applies = |rule: &GlobMatcher| {
            path.ancestors().any(|it| it.file_name().is_some() && rule.is_match(it))
        };
        self.rules.iter().rev().find(|(rule, _)| applies(rule)).is_some_and(|(_, ignores)| *ignores)
    }

    /// Returns the source's path, and the leading part of it that has no wildcard.
    fn locate(&self, source: &str) -> Result<(PathBuf, PathBuf)> {
        let outside = || format!("{source} is outside the build's folder");
        let source = relative(source).with_context(outside)?;
        let plain: PathBuf = source
            .iter()
            .take_while(|name| !name.to_string_lossy().contains(['*', '?', '[']))
            .collect();
        // A name such as `[id]` that exists is more often meant literally than as a pattern.
        let plain = if self.root.join(&source).exists() { source.clone() } else { plain };
        let real = self.root.join(&plain).canonicalize();
        ensure!(self.is_trusted || real.is_err() || real?.starts_with(&self.root), outside());
        Ok((source, plain))
    }

    /// Returns the source as an upload if it is a single tar archive.
    pub fn archive(&self, source: &str) -> Result<Option<Upload>> {
        let (path, _) = self.locate(source)?;
        if !self.root.join(&path).is_file() || self.ignores(&path) {
            return Ok(None);
        }
        let file = File::open(self.root.join(path))?;
        let mut head = Vec::new();
        (&file).take(HEAD_BYTES).read_to_end(&mut head)?;
        ensure!(
            !head.starts_with(b"\xfd7zXZ") && !head.starts_with(b"BZh"),
            "ADD unpacks only plain, gzip and Zstandard archives; COPY {source}, and unpack it with RUN"
        );
        let mut header = [0; BLOCK_BYTES];
        let peek =
            async { decompressed(io::Cursor::new(head)).await?.read_exact(&mut header).await };
        // As in Docker, a file is a tar archive if its first header is valid.
        let is_tar = block_on(peek).is_ok()
            && tar::Archive::new(&header[..])
                .entries()?
                .raw(true)
                .next()
                .is_some_and(|it| it.is_ok());
        is_tar.then(|| Upload::of(file)).transpose()
    }

    /// The files and folders that a pattern matches, or else the source itself.
    pub fn matches(&self, source: &str) -> Result<Vec<String>> {
        let (path, plain) = self.locate(source)?;
        if path == plain {
            return Ok(vec![source.to_owned()]);
        }
        let wanted = pattern(&path)?;
        let mut found: Vec<PathBuf> = Vec::new();
        self.visit(source, |_, name| {
            // The match itself may be left out by a rule that excepts something in it.
            let matched = name
                .ancestors()
                .filter(|it| it.file_name().is_some() && wanted.is_match(it))
                .last()
                .unwrap_or(name);
            if found.last().is_none_or(|last| last != matched) {
                found.push(matched.to_owned());
            }
            Ok(())
        })?;
        Ok(found.iter().map(|name| name.to_string_lossy().into_owned()).collect())
    }

    /// Packs all that the source matches, under its names in the context.
    pub fn pack(&self, source: &str) -> Result<Upload> {
        let mut archive = tar::Builder::new(BufWriter::new(tempfile::tempfile()?));
        let mut hasher = blake3::Hasher::new();
        self.visit(source, |entry, name| add(&mut archive, &mut hasher, entry, name))?;
        let mut file = archive.into_inner()?.into_inner()?;
        file.rewind()?;
        Ok(Upload { hash: hasher.finalize().to_string(), file })
    }

    /// Goes through all that the source matches, each folder before what is in it.
    fn visit(
        &self,
        source: &str,
        mut each: impl FnMut(&walkdir::DirEntry, &Path) -> Result<()>,
    ) -> Result<()> {
        let (path, plain) = self.locate(source)?;
        let wanted = (path != plain).then(|| pattern(&path)).transpose()?;
        let depth = path.iter().count();
        let has_exceptions = self.rules.iter().any(|(_, ignores)| !ignores);
        let is_deep = path.iter().any(|name| name == "**");
        let is_wanted = |name: &Path| {
            wanted.as_ref().is_none_or(|it| name.ancestors().any(|name| it.is_match(name)))
        };
        let name_of = |entry: &walkdir::DirEntry| {
            entry.path().strip_prefix(&self.root).unwrap_or(entry.path()).to_owned()
        };
        let may_contain_any = |name: &Path| {
            (has_exceptions || !self.ignores(name))
                && (is_deep || name.iter().count() < depth || is_wanted(name))
        };

        let mut found = 0;
        let walk = WalkDir::new(self.root.join(&plain)).sort_by_file_name().into_iter();
        for entry in walk.filter_entry(|entry| may_contain_any(&name_of(entry))) {
            let entry = entry.with_context(|| format!("cannot copy {source}"))?;
            let name = name_of(&entry);
            found += usize::from(name == path && !self.ignores(&name));
            if name.file_name().is_some() && is_wanted(&name) && !self.ignores(&name) {
                each(&entry, &name).with_context(|| format!("cannot copy {}", name.display()))?;
                found += 1;
            }
        }
        // As in Docker, a pattern may match nothing.
        ensure!(found > 0 || wanted.is_some(), "{source} is left out by .dockerignore");
        Ok(())
    }
}

/// Adds an entry to the archive and to the hash. The hash leaves out the entry's time, so that a
/// fresh checkout finds the cache.
fn add(
    archive: &mut tar::Builder<impl io::Write>,
    hasher: &mut blake3::Hasher,
    entry: &walkdir::DirEntry,
    name: &Path,
) -> Result<()> {
    let metadata =
        if entry.depth() == 0 { fs::metadata(entry.path())? } else { entry.metadata()? };
    let mut header = tar::Header::new_gnu();
    header.set_metadata(&metadata);
    hasher
        .update(name.as_os_str().as_encoded_bytes())
        .update(&[0])
        .update(&metadata.mode().to_le_bytes());
    if metadata.is_symlink() {
        let target = fs::read_link(entry.path())?;
        hasher.update(target.as_os_str().as_encoded_bytes()).update(&[0]);
        archive.append_link(&mut header, name, target)?;
    } else if metadata.is_file() {
        hasher.update(
            blake3::Hasher::new().update_reader(File::open(entry.path())?)?.finalize().as_bytes(),
        );
        let mut contents = File::open(entry.path())?.take(metadata.len());
        archive.append_data(&mut header, name, &mut contents)?;
        ensure!(contents.limit() == 0, "it shrank while it was being read; try again");
    } else if metadata.is_dir() {
        archive.append_data(&mut header, name, io::empty())?;
    }
    Ok(())
}
