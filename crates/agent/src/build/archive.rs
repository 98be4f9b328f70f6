//! Unpacks a tar archive that nobody trusts. Each entry's folder is opened within the [`Root`], and
//! its last name is never followed.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, Timespec, Timestamps, XattrFlags};
use rustix::io::Errno;
use tar::{Archive, Entry, EntryType};

use super::root::{self, Root, lexical};

const WHITEOUT: &[u8] = b".wh.";
const OPAQUE: &[u8] = b".wh..opq";
const XATTR: &[u8] = b"SCHILY.xattr.";
/// What an image has under these mount points would be hidden, and they cannot be replaced while in
/// use.
const MOUNTED: [&str; 3] = ["/dev", "/proc", "/sys"];
const MAX_PATH_BYTES: usize = 4095;
const BUFFER_BYTES: usize = 256 << 10;

pub enum Placement {
    /// The archive is laid over the root, with whiteouts. A folder replaces a link.
    Layer,
    /// The archive goes under a folder as it is, with its own owners unless one is given.
    Under { to: PathBuf, owner: Option<(u32, u32)> },
    /// The first `depth` names of each entry are a file or a folder that the source matched.
    Copy {
        depth: usize,
        to: PathBuf,
        into: bool,
        owner: (u32, u32),
        mode: Option<u32>,
        old: OldFolders,
    },
}

/// What a copy does with the owner and mode of a folder below its destination that is there already.
#[derive(Clone, Copy)]
pub enum OldFolders {
    /// Overwrites them, as Docker does.
    Overwrite,
    /// Keeps them, as E2B does, where what is copied is `user`'s by default.
    Keep,
}

impl Placement {
    /// `into` says that `to` is a folder.
    pub fn copy(
        source: &str,
        to: PathBuf,
        into: bool,
        owner: (u32, u32),
        mode: Option<u32>,
        old: OldFolders,
    ) -> Self {
        let names = lexical(source.as_ref());
        let depth = names.iter().skip(1).take_while(|name| *name != "**").count();
        Self::Copy { depth, to, into: into || source.contains(['*', '?']), owner, mode, old }
    }

    /// Where an entry goes, and whether it is a matched folder, of which only the contents are copied.
    fn place(&self, name: &Path, is_folder: bool) -> io::Result<(PathBuf, bool)> {
        if name.components().any(|part| part == Component::ParentDir)
            || name.as_os_str().len() > MAX_PATH_BYTES
        {
            return Err(io::Error::other("its name has `..` in it, or is too long"));
        }
        let name = lexical(name);
        let after = |depth: usize| name.iter().skip(1 + depth).collect::<PathBuf>();
        let (place, is_top) = match self {
            Self::Layer => (name.clone(), false),
            Self::Under { to, .. } => (to.join(after(0)), name.parent().is_none()),
            Self::Copy { depth, to, into, .. } => match after(*depth) {
                rest if !rest.as_os_str().is_empty() => (to.join(rest), false),
                _ if *into && !is_folder => (to.join(name.file_name().unwrap_or_default()), false),
                _ => (to.clone(), is_folder),
            },
        };
        Ok((lexical(&place), is_top))
    }
}

pub fn unpack(root: &Root, archive: impl Read, placement: &Placement) -> io::Result<()> {
    let mut unpacker = Unpacker {
        root,
        placement,
        written: HashSet::new(),
        made: HashSet::new(),
        folder_times: Vec::new(),
    };
    if let Placement::Under { to, owner } = placement {
        root.make_folder(to, owner.unwrap_or((0, 0)))?;
    }
    let mut archive = Archive::new(BufReader::with_capacity(BUFFER_BYTES, archive));
    let garbled = |error| io::Error::other(format!("it is not a whole tar archive: {error}"));
    for entry in archive.entries().map_err(garbled)? {
        let mut entry = entry.map_err(garbled)?;
        let name = entry.path()?.into_owned();
        unpacker.add(&name, &mut entry).map_err(|error| {
            let cure = if error.kind() == io::ErrorKind::StorageFull {
                "; give the template a larger disk"
            } else {
                ""
            };
            io::Error::other(format!("cannot unpack {:.200}: {error}{cure}", name.display()))
        })?;
    }
    for (path, times) in unpacker.folder_times {
        // A later entry may have put something else there.
        _ = root.folder(&path).and_then(|folder| fs::futimens(folder, &times));
    }
    Ok(())
}

struct Unpacker<'a> {
    root: &'a Root,
    placement: &'a Placement,
    /// What this layer has, with the folders above it. A whiteout hides only what lower layers have.
    written: HashSet<PathBuf>,
    /// When old folders are kept, the folders that were made for an entry before their own entry
    /// came.
    made: HashSet<PathBuf>,
    /// The folders' times, which are set last, since making an entry changes its folder's.
    folder_times: Vec<(PathBuf, Timestamps)>,
}

impl Unpacker<'_> {
    fn add(&mut self, name: &Path, entry: &mut Entry<impl Read>) -> io::Result<()> {
        let header = entry.header().clone();
        let is_folder = header.entry_type().is_dir()
            || (header.entry_type().is_file() && name.as_os_str().as_bytes().ends_with(b"/"));
        let (path, is_top) = self.placement.place(name, is_folder)?;
        let Some((above, name)) = path.parent().zip(path.file_name()) else { return Ok(()) };
        let is_layer = matches!(self.placement, Placement::Layer);
        if MOUNTED.iter().any(|it| path.starts_with(it))
            || header.entry_type().is_pax_global_extensions()
        {
            return Ok(());
        } else if let Some(hidden) = name.as_bytes().strip_prefix(WHITEOUT).filter(|_| is_layer) {
            return self.white_out(above, hidden);
        } else if is_layer {
            _ = path.ancestors().all(|it| self.written.insert(it.to_owned()));
        }

        let id = |id: io::Result<u64>| u32::try_from(id.unwrap_or(0)).map_err(io::Error::other);
        let (owner, maker, mode) = match *self.placement {
            Placement::Copy { owner, mode, .. } => (owner, owner, mode.unwrap_or(header.mode()?)),
            Placement::Under { owner: Some(owner), .. } => (owner, (0, 0), header.mode()?),
            _ => ((id(header.uid())?, id(header.gid())?), (0, 0), header.mode()?),
        };
        if is_top {
            return self.root.make_folder(&path, maker).map(drop);
        }
        let keeps_old = matches!(self.placement, Placement::Copy { old: OldFolders::Keep, .. });
        if keeps_old {
            let missing = above.ancestors().take_while(|it| self.root.folder(it).is_err());
            self.made.extend(missing.map(Path::to_owned));
        }
        let folder = self.root.make_folder(above, maker)?;
        let mode = Mode::from_raw_mode(mode & 0o7777);
        let time =
            Timespec { tv_sec: header.mtime().unwrap_or(0).try_into().unwrap_or(0), tv_nsec: 0 };
        let times = Timestamps { last_access: time, last_modification: time };

        if is_folder {
            let old = fs::statat(&folder, name, AtFlags::SYMLINK_NOFOLLOW)
                .map(|it| FileType::from_raw_mode(it.st_mode));
            match old {
                // A link to a folder stays, such as /lib where it leads to /usr/lib.
                Ok(FileType::Symlink) if !is_layer && self.root.folder(&path).is_ok() => {
                    return Ok(());
                }
                Ok(FileType::Directory) if keeps_old && !self.made.contains(&path) => return Ok(()),
                Ok(FileType::Directory) => {}
                _ => replacing(&folder, name, || fs::mkdirat(&folder, name, mode))?,
            }
            self.folder_times.push((path.clone(), times));
            root::set_owner(&folder, name, owner)?;
            return set_attributes(&self.root.folder(&path)?, mode, xattrs(entry)?);
        }
        let target = entry.link_name()?.unwrap_or_default().into_owned();
        let special = |kind| {
            let number = |it: io::Result<Option<u32>>| it.ok().flatten().unwrap_or(0);
            let device = fs::makedev(number(header.device_major()), number(header.device_minor()));
            replacing(&folder, name, || fs::mknodat(&folder, name, kind, mode, device))?;
            root::set_owner(&folder, name, owner)?;
            io::Result::Ok(fs::chmodat(&folder, name, mode, AtFlags::empty())?)
        };
        match header.entry_type() {
            EntryType::Link => {
                let (target, _) = self.placement.place(&target, false)?;
                let (above, old) = target.parent().zip(target.file_name()).ok_or(Errno::PERM)?;
                let from = self.root.folder(above)?;
                return match target == path {
                    true => Ok(()),
                    false => replacing(&folder, name, || {
                        fs::linkat(&from, old, &folder, name, AtFlags::empty())
                    }),
                };
            }
            EntryType::Symlink => {
                replacing(&folder, name, || fs::symlinkat(&target, &folder, name))?;
                root::set_owner(&folder, name, owner)?;
            }
            EntryType::Char => special(FileType::CharacterDevice)?,
            EntryType::Block => special(FileType::BlockDevice)?,
            EntryType::Fifo => special(FileType::Fifo)?,
            _ => {
                let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
                let file = File::from(replacing(&folder, name, || {
                    fs::openat(&folder, name, flags, mode)
                })?);
                let xattrs = xattrs(entry)?;
                let mut writer =
                    BufWriter::with_capacity(BUFFER_BYTES.min(entry.size() as usize), file);
                if io::copy(entry, &mut writer)? < entry.size() {
                    return Err(io::Error::other("the archive ends in the middle of it"));
                }
                // A change of owner clears the set-id bits and capabilities, so it comes first.
                let file = writer.into_inner()?;
                root::set_owner(&folder, name, owner)?;
                set_attributes(&file.into(), mode, xattrs)?;
            }
        }
        Ok(fs::utimensat(&folder, name, &times, AtFlags::SYMLINK_NOFOLLOW)?)
    }

    fn white_out(&self, above: &Path, hidden: &[u8]) -> io::Result<()> {
        match hidden {
            OPAQUE => self.clear(above),
            b"" | b"." | b".." => Err(io::Error::other("it is a whiteout of no name")),
            name => self.hide(above, OsStr::from_bytes(name)),
        }
    }

    fn clear(&self, path: &Path) -> io::Result<()> {
        let Ok(folder) = self.root.folder(path) else { return Ok(()) };
        let names: Vec<_> = std::fs::read_dir(root::path_of(&folder))?
            .map(|it| Ok(it?.file_name()))
            .collect::<io::Result<_>>()?;
        drop(folder);
        names.iter().try_for_each(|name| self.hide(path, name))
    }

    fn hide(&self, above: &Path, name: &OsStr) -> io::Result<()> {
        let path = above.join(name);
        let Ok(folder) = self.root.folder(above) else { return Ok(()) };
        let stat = fs::statat(&folder, name, AtFlags::SYMLINK_NOFOLLOW);
        if MOUNTED.iter().any(|it| path == Path::new(it)) {
            Ok(())
        } else if !self.written.contains(&path) {
            root::remove(&folder, name)
        } else if stat.is_ok_and(|it| FileType::from_raw_mode(it.st_mode).is_dir()) {
            self.clear(&path)
        } else {
            Ok(())
        }
    }
}

/// Makes something under a name, after removing what has that name.
fn replacing<T>(
    folder: &OwnedFd,
    name: &OsStr,
    make: impl Fn() -> rustix::io::Result<T>,
) -> io::Result<T> {
    match make() {
        Err(Errno::EXIST) => root::remove(folder, name).and_then(|()| Ok(make()?)),
        made => Ok(made?),
    }
}

type Xattrs = Vec<(Vec<u8>, Vec<u8>)>;

fn xattrs(entry: &mut Entry<impl Read>) -> io::Result<Xattrs> {
    let records = entry.pax_extensions()?.into_iter().flatten().flatten();
    Ok(records
        .filter_map(|it| {
            Some((it.key_bytes().strip_prefix(XATTR)?.to_vec(), it.value_bytes().to_vec()))
        })
        .collect())
}

fn set_attributes(file: &OwnedFd, mode: Mode, xattrs: Xattrs) -> io::Result<()> {
    fs::fchmod(file, mode)?;
    xattrs.into_iter().try_for_each(|(name, value)| {
        match fs::fsetxattr(file, name, &value, XattrFlags::empty()) {
            // An attribute that the file system does not support, such as one that macOS adds, is
            // skipped.
            Err(Errno::NOTSUP) => Ok(()),
            set => Ok(set?),
        }
    })
}

#[cfg(test)]
mod tests;
