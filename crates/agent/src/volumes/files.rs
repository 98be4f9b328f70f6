//! A mount's open files.
//!
//! A file that is opened shows the version that it had then. The first write makes a draft of it on
//! the guest's disk, which all in this guest share, and a close or a sync publishes the draft whole.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use forkyard_agent_protocol::volume::{Action, Attributes, Kind, MAX_READ_BYTES, Stat};
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use rustix::rand::{GetRandomFlags, getrandom};

use super::connection::WorkerConnection;

/// How often an append goes on top of another writer's newer version before it gives up.
const MAX_REBASES: usize = 200;

pub struct OpenFiles {
    pub worker: Arc<WorkerConnection>,
    handles: HashMap<u64, Handle>,
    next_handle: u64,
    drafts: HashMap<u64, Draft>,
    listings: HashMap<u64, Vec<Stat>>,
    /// The bytes that were fetched last, with their node, version and offset.
    read_buffer: ((u64, u64, u64), Vec<u8>),
}

struct Handle {
    stat: Stat,
    /// Whether this guest has unlinked or replaced the file, so that what is written to it goes
    /// nowhere.
    is_gone: bool,
}

struct Draft {
    file: File,
    bytes: u64,
    /// The version that the draft must replace. A draft that began empty may replace any.
    after: Option<u64>,
    /// Where the appended bytes begin, as long as all that is unpublished was appended.
    tail_from: Option<u64>,
    /// The version that the draft will be, while it has something to publish.
    unpublished: Option<u64>,
    /// Whether the file has only been emptied. A shell empties a file and closes it before it
    /// writes.
    is_only_emptied: bool,
    modified_ms: Option<u64>,
}

pub fn random() -> io::Result<u64> {
    let mut bytes = [0; 8];
    getrandom(&mut bytes, GetRandomFlags::empty())?;
    Ok(u64::from_le_bytes(bytes).max(2))
}

impl OpenFiles {
    pub fn over(worker: Arc<WorkerConnection>) -> Self {
        Self {
            worker,
            handles: HashMap::new(),
            next_handle: 0,
            drafts: HashMap::new(),
            listings: HashMap::new(),
            read_buffer: Default::default(),
        }
    }

    /// Returns a node as this guest sees it, with the size and time of its draft.
    pub fn with_draft(&self, stat: Stat) -> Stat {
        let Some(draft) = self.drafts.get(&stat.inode) else { return stat };
        Stat {
            bytes: draft.bytes,
            modified_ms: draft.modified_ms.unwrap_or(stat.modified_ms),
            ..stat
        }
    }

    pub fn stat(&self, inode: u64) -> io::Result<Stat> {
        let open =
            || self.handles.values().find(|it| it.stat.inode == inode).map(|it| it.stat.clone());
        match self.worker.ask_for_node(inode, Action::Stat) {
            // With `ESTALE`, the kernel looks the name up again.
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                Ok(open().ok_or(Errno::STALE)?)
            }
            found => found,
        }
        .map(|stat| self.with_draft(stat))
    }

    pub fn open(&mut self, stat: Stat, empties: bool) -> io::Result<u64> {
        if empties {
            self.resize(&stat, 0)?;
        }
        self.next_handle += 1;
        self.handles.insert(self.next_handle, Handle { stat, is_gone: false });
        Ok(self.next_handle)
    }

    pub fn read(&mut self, handle: u64, offset: u64, length: u32) -> io::Result<Vec<u8>> {
        let Stat { inode, version, bytes, .. } = self.opened(handle)?;
        if let Some(draft) = self.drafts.get(&inode) {
            let mut data = vec![0; draft.bytes.saturating_sub(offset).min(length.into()) as usize];
            return draft.file.read_exact_at(&mut data, offset).map(|()| data);
        }
        let mut data = Vec::new();
        let end = bytes.min(offset.saturating_add(length.into()));
        while offset + (data.len() as u64) < end {
            let at = offset + data.len() as u64;
            let read_buffer = self.read_buffer(inode, version, at)?;
            data.extend_from_slice(&read_buffer[..read_buffer.len().min((end - at) as usize)]);
        }
        Ok(data)
    }

    /// Some bytes from `offset`, which lies within that version.
    fn read_buffer(&mut self, inode: u64, version: u64, offset: u64) -> io::Result<&[u8]> {
        let start = offset - offset % u64::from(MAX_READ_BYTES);
        if self.read_buffer.0 != (inode, version, start) {
            let read = Action::Read { version, offset: start, length: MAX_READ_BYTES };
            self.read_buffer = ((inode, version, start), self.worker.ask(inode, read, None)?.1);
        }
        Ok(self
            .read_buffer
            .1
            .get((offset - start) as usize..)
            .filter(|rest| !rest.is_empty())
            .ok_or(Errno::IO)?)
    }

    /// Writes at `offset`, or appends if there is none.
    pub fn write(&mut self, handle: u64, offset: Option<u64>, data: &[u8]) -> io::Result<()> {
        let draft = self.draft(&self.opened(handle)?, false)?;
        let at = offset.unwrap_or(draft.bytes);
        draft.file.write_all_at(data, at)?;
        draft.changed(offset.is_none())?;
        draft.bytes = draft.bytes.max(at + data.len() as u64);
        Ok(())
    }

    fn resize(&mut self, stat: &Stat, bytes: u64) -> io::Result<()> {
        let draft = self.draft(stat, bytes == 0)?;
        draft.file.set_len(bytes)?;
        draft.changed(false)?;
        draft.bytes = bytes;
        draft.is_only_emptied = bytes == 0;
        draft.after.take_if(|_| bytes == 0);
        Ok(())
    }

    pub fn set(
        &mut self,
        inode: u64,
        handle: Option<u64>,
        bytes: Option<u64>,
        mut attributes: Attributes,
    ) -> io::Result<Stat> {
        match (bytes, handle) {
            (None, _) => {}
            (Some(bytes), Some(handle)) => self.resize(&self.opened(handle)?, bytes)?,
            (Some(bytes), None) => {
                let handle = self.open(self.worker.ask_for_node(inode, Action::Stat)?, false)?;
                let resized = self.resize(&self.opened(handle)?, bytes);
                resized.and(self.release(handle))?;
            }
        }
        if let Some(draft) = self.drafts.get_mut(&inode).filter(|draft| draft.unpublished.is_some())
        {
            draft.modified_ms = attributes.modified_ms.take().or(draft.modified_ms);
        }
        let is_gone = self.handles.values().any(|it| it.stat.inode == inode && it.is_gone);
        match attributes == Attributes::default() || is_gone {
            true => self.stat(inode),
            false => self
                .worker
                .ask_for_node(inode, Action::Set(attributes))
                .map(|stat| self.with_draft(stat)),
        }
    }

    /// Publishes the draft at each `close`, unless the file has only been emptied.
    pub fn flush(&mut self, handle: u64) -> io::Result<()> {
        match self.drafts.get(&self.opened(handle)?.inode) {
            Some(draft) if !draft.is_only_emptied => self.publish(handle),
            _ => Ok(()),
        }
    }

    pub fn publish(&mut self, handle: u64) -> io::Result<()> {
        let Handle { stat: Stat { inode, .. }, is_gone } =
            *self.handles.get(&handle).ok_or(Errno::BADF)?;
        for _ in 0..MAX_REBASES {
            let Some(draft) = self.drafts.get_mut(&inode).filter(|_| !is_gone) else {
                return Ok(());
            };
            let Draft { unpublished: Some(version), after, bytes, modified_ms, tail_from, .. } =
                *draft
            else {
                return Ok(());
            };
            let write = Action::Write { after, version, bytes, modified_ms };
            match (self.worker.ask(inode, write, Some(&draft.file)), tail_from) {
                (Ok(_), _) => {
                    draft.after = after.map(|_| version);
                    draft.unpublished = None;
                    draft.tail_from = draft.after.map(|_| bytes);
                    for Handle { stat, .. } in
                        self.handles.values_mut().filter(|it| it.stat.inode == inode)
                    {
                        stat.version = version;
                        stat.bytes = bytes;
                    }
                    return Ok(());
                }
                (Err(error), Some(from)) if Errno::from_io_error(&error) == Some(Errno::STALE) => {
                    self.rebase(inode, from)?
                }
                (Err(error), _) => return Err(error),
            }
        }
        Err(Errno::STALE.into())
    }

    /// Moves what has been appended to the end of the newest version.
    fn rebase(&mut self, inode: u64, from: u64) -> io::Result<()> {
        let newest = self.worker.ask_for_node(inode, Action::Stat).map_err(|_| Errno::STALE)?;
        let mut new = self.fetch(&newest, false)?;
        let Some(old) = self.drafts.get_mut(&inode) else { return Ok(()) };
        io::Seek::seek(&mut old.file, io::SeekFrom::Start(from))?;
        new.bytes += io::copy(&mut old.file, &mut new.file)?;
        *old = Draft { unpublished: old.unpublished, ..new };
        Ok(())
    }

    /// Ends a handle, when its last descriptor has gone. No program hears of a failure.
    pub fn release(&mut self, handle: u64) -> io::Result<()> {
        let inode = self.opened(handle)?.inode;
        let is_last = self.handles.values().filter(|it| it.stat.inode == inode).count() == 1;
        let published = if is_last { self.publish(handle) } else { Ok(()) };
        self.handles.remove(&handle);
        if is_last {
            self.drafts.remove(&inode);
        }
        published
    }

    pub fn unlinked(&mut self, inode: u64) {
        self.handles
            .values_mut()
            .filter(|it| it.stat.inode == inode)
            .for_each(|it| it.is_gone = true);
    }

    /// Lists a folder. A listing from the start reads the folder anew.
    pub fn listing(
        &mut self,
        inode: u64,
        handle: u64,
        from_the_start: bool,
    ) -> io::Result<&[Stat]> {
        if from_the_start || !self.listings.contains_key(&handle) {
            let mut all = Vec::<Stat>::new();
            loop {
                let after = all.last().map(|last| last.name.clone()).unwrap_or_default();
                match self.worker.ask(inode, Action::List { after }, None)?.0 {
                    page if page.is_empty() => break,
                    page => all.extend(page),
                }
            }
            self.listings.insert(handle, all);
        }
        Ok(&self.listings[&handle])
    }

    pub fn forget_listing(&mut self, handle: u64) {
        self.listings.remove(&handle);
    }

    fn opened(&self, handle: u64) -> io::Result<Stat> {
        Ok(self.handles.get(&handle).ok_or(Errno::BADF)?.stat.clone())
    }

    fn draft(&mut self, stat: &Stat, empty: bool) -> io::Result<&mut Draft> {
        if stat.kind != Kind::File {
            return Err(Errno::ISDIR.into());
        } else if !self.drafts.contains_key(&stat.inode) {
            let draft = self.fetch(stat, empty)?;
            self.drafts.insert(stat.inode, draft);
        }
        Ok(self.drafts.get_mut(&stat.inode).ok_or(Errno::IO)?)
    }

    fn fetch(&mut self, stat: &Stat, empty: bool) -> io::Result<Draft> {
        let flags = OFlags::TMPFILE | OFlags::RDWR | OFlags::CLOEXEC;
        let mut file = File::from(rustix::fs::open("/", flags, Mode::empty())?);
        let mut bytes = 0;
        while bytes < stat.bytes && !empty {
            let read_buffer = self.read_buffer(stat.inode, stat.version, bytes)?;
            io::Write::write_all(&mut file, read_buffer)?;
            bytes += read_buffer.len() as u64;
        }
        let after = Some(stat.version);
        let tail_from = Some(bytes);
        Ok(Draft {
            file,
            bytes,
            after,
            tail_from,
            unpublished: None,
            is_only_emptied: false,
            modified_ms: None,
        })
    }
}

impl Draft {
    fn changed(&mut self, by_appending: bool) -> io::Result<()> {
        // The version gets a new number each time, or a fork's two sides would take each other's
        // writes for repeats.
        self.unpublished = Some(random()?);
        self.is_only_emptied = false;
        self.modified_ms = None;
        self.tail_from.take_if(|_| !by_appending);
        Ok(())
    }
}
