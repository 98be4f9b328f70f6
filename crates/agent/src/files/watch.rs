//! Changes in a folder, from inotify.
//!
//! A task serves each watch until its receiver is dropped. A reader that lets both this queue and
//! the kernel's fill gets an error, never a silent gap.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::io::{self, ErrorKind};
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use rustix::io::Errno;
use serde::Serialize;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::mpsc;

use super::{Entry, FileError};
use crate::users::Accounts;

const QUEUED_CHANGES: usize = 16_384;
const CREATE: &str = "EVENT_TYPE_CREATE";
const KINDS: [(ReadFlags, &str); 5] = [
    (ReadFlags::CREATE.union(ReadFlags::MOVED_TO), CREATE),
    (ReadFlags::MODIFY, "EVENT_TYPE_WRITE"),
    (ReadFlags::DELETE, "EVENT_TYPE_REMOVE"),
    (ReadFlags::MOVED_FROM, "EVENT_TYPE_RENAME"),
    (ReadFlags::ATTRIB, "EVENT_TYPE_CHMOD"),
];
const WATCHED: WatchFlags = WatchFlags::CREATE
    .union(WatchFlags::MOVE)
    .union(WatchFlags::MODIFY)
    .union(WatchFlags::DELETE)
    .union(WatchFlags::ATTRIB)
    .union(WatchFlags::ONLYDIR);

/// The changes that a watch finds. An error is the last item.
pub type Changes = mpsc::Receiver<Result<Change, FileError>>;

#[derive(Serialize)]
pub struct Change {
    /// The path, relative to the watched folder.
    name: String,
    r#type: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    entry: Option<Box<Entry>>,
}

struct Watch {
    inotify: AsyncFd<OwnedFd>,
    root: PathBuf,
    recursive: bool,
    folders: HashMap<i32, PathBuf>,
    describe_with: Option<Accounts>,
}

/// With `describe_with`, each change carries the entry that is then at its path.
pub fn start(
    root: PathBuf,
    recursive: bool,
    describe_with: Option<Accounts>,
) -> Result<Changes, FileError> {
    let failed = FileError::of::<io::Error>("watch", &root);
    let inotify = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)
        .map_err(io::Error::from)
        .and_then(|fd| forkyard_sys::guest::register(fd, Interest::READABLE))
        .map_err(&failed)?;
    let mut watch =
        Watch { inotify, root: root.clone(), recursive, folders: HashMap::new(), describe_with };
    watch.add(&root).map_err(&failed)?;
    if recursive {
        watch.add_tree(&root, |_| {}).map_err(&failed)?;
    }

    let (sender, changes) = mpsc::channel(QUEUED_CHANGES);
    tokio::spawn(async move {
        let error = tokio::select! {
            () = sender.closed() => return,
            Err(error) = watch.relay(&sender) => error,
        };
        let _ = sender.send(Err(FileError::of("watch", &watch.root)(error))).await;
    });
    Ok(changes)
}

impl Watch {
    fn add(&mut self, folder: &Path) -> io::Result<()> {
        let id =
            inotify::add_watch(&self.inotify, folder, WATCHED).map_err(|error| match error {
                Errno::NOSPC => {
                    io::Error::other("too many folders; raise fs.inotify.max_user_watches")
                }
                error => error.into(),
            })?;
        self.folders.insert(id, folder.into());
        Ok(())
    }

    /// Watches `top` and every folder below it, and reports all that is below it. A folder is
    /// watched before it is read, so nothing falls between the two.
    fn add_tree(&mut self, top: &Path, mut found: impl FnMut(PathBuf)) -> io::Result<()> {
        let mut folders = vec![top.to_owned()];
        while let Some(folder) = folders.pop() {
            match self.add(&folder) {
                Err(e) if matches!(e.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
                    continue;
                }
                added => added?,
            }
            for entry in std::fs::read_dir(folder).into_iter().flatten().flatten() {
                if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                    folders.push(entry.path());
                }
                found(entry.path());
            }
        }
        Ok(())
    }

    async fn relay(&mut self, sender: &mpsc::Sender<Result<Change, FileError>>) -> io::Result<()> {
        loop {
            for (id, flags, name) in self.inotify.async_io(Interest::READABLE, read_batch).await? {
                for (kind, path) in self.interpret(id, flags, &name)? {
                    let _ = sender.send(Ok(self.change(kind, &path))).await;
                }
            }
        }
    }

    fn interpret(
        &mut self,
        id: i32,
        flags: ReadFlags,
        name: &Path,
    ) -> io::Result<Vec<(&'static str, PathBuf)>> {
        if flags.contains(ReadFlags::QUEUE_OVERFLOW) {
            return Err(io::Error::other("changes came faster than they were read; watch again"));
        }
        if flags.contains(ReadFlags::IGNORED)
            && self.folders.remove(&id).as_ref() == Some(&self.root)
        {
            return Err(io::Error::new(ErrorKind::NotFound, "it has been removed"));
        }
        let kind = KINDS.iter().find(|(mask, _)| flags.intersects(*mask));
        let folder = self.folders.get(&id).filter(|_| !name.as_os_str().is_empty());
        let (Some(&(_, kind)), Some(folder)) = (kind, folder) else { return Ok(Vec::new()) };

        let path = folder.join(name);
        let mut changes = vec![(kind, path.clone())];
        if self.recursive && flags.contains(ReadFlags::ISDIR) {
            if kind == CREATE {
                // What was put in the folder before it was watched has no event of its own.
                self.add_tree(&path, |inner| changes.push((CREATE, inner)))?;
            } else if flags.contains(ReadFlags::MOVED_FROM) {
                for (id, _) in self.folders.extract_if(|_, folder| folder.starts_with(&path)) {
                    let _ = inotify::remove_watch(&self.inotify, id);
                }
            }
        }
        Ok(changes)
    }

    fn change(&self, kind: &'static str, path: &Path) -> Change {
        let entry = self.describe_with.as_ref().and_then(|accounts| Entry::at(path, accounts).ok());
        let name = path.strip_prefix(&self.root).unwrap_or(path).to_string_lossy().into_owned();
        Change { name, r#type: kind, entry: entry.map(Box::new) }
    }
}

fn read_batch(inotify: &OwnedFd) -> io::Result<Vec<(i32, ReadFlags, PathBuf)>> {
    let mut buffer = [MaybeUninit::uninit(); 16 << 10];
    let mut reader = inotify::Reader::new(inotify, &mut buffer);
    let mut batch = Vec::new();
    while batch.is_empty() || !reader.is_buffer_empty() {
        let event = reader.next()?;
        let name = OsStr::from_bytes(event.file_name().unwrap_or_default().to_bytes());
        batch.push((event.wd(), event.events(), name.into()));
    }
    Ok(batch)
}
