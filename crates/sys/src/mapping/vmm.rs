//! The VMM's end of the sockets to its pager.

use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;
use std::sync::{Mutex, OnceLock, PoisonError};

use rustix::io::Errno;
use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap, mmap_anonymous};
use rustix::net::{SocketAddrUnix, SocketType};

use super::{
    ATTACH, ATTACH_CODE, DROP, DROP_CODE, MAP, MAP_ZEROS, REPORT, REQUEST_BYTES, VERSION, decode,
    encode, receive, send, socket,
};
use crate::PAGE_BYTES;
use crate::userfault::Userfault;

const ACCESS: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);
const REPLACE_PRIVATELY: MapFlags =
    MapFlags::PRIVATE.union(MapFlags::FIXED).union(MapFlags::NORESERVE);

/// A guest's memory, inside its VMM. It must last as long as the process: once the last copy of a
/// userfaultfd closes, unserved pages silently read as zeros.
#[derive(Default)]
pub struct VmmMemory {
    attached: OnceLock<Attached>,
    code: OnceLock<Attached>,
    reports: Mutex<Option<OwnedFd>>,
}

struct Attached {
    address: u64,
    pages: u32,
    userfault: Userfault,
}

impl VmmMemory {
    pub const fn new() -> Self {
        Self { attached: OnceLock::new(), code: OnceLock::new(), reports: Mutex::new(None) }
    }

    /// Answers the pager's requests until the pager goes away.
    ///
    /// It takes over this process's mapping of the file named [`super::PLACEHOLDER`], whose contents
    /// are from then on the pager's to decide. The process must not outlive the call.
    pub fn serve(&self, pager: &Path) -> io::Result<()> {
        let socket = socket(SocketType::SEQPACKET)?;
        rustix::net::connect(&socket, &SocketAddrUnix::new(pager)?)?;
        let mut request = vec![0; REQUEST_BYTES];
        loop {
            let (length @ 1.., file) = receive(&socket, &mut request)? else { return Ok(()) };
            let (reply, userfault) = match self.answer(&request[..length], file) {
                Ok(userfault) => (0, userfault),
                Err(error) => (error.raw_os_error().unwrap_or(libc::EIO), None),
            };
            send(&socket, &reply.to_le_bytes(), userfault)?;
        }
    }

    fn answer(&self, request: &[u8], file: Option<OwnedFd>) -> io::Result<Option<BorrowedFd<'_>>> {
        let [VERSION, kind, body @ ..] = request else { return Err(Errno::PROTO.into()) };
        let mut ranges = decode(body);
        match (*kind, self.attached.get(), file) {
            (ATTACH, None, Some(device)) => {
                let memory = Attached::new(body, device)?;
                memory.map_zeros(0..memory.pages)?;
                return Ok(Some(self.attached.get_or_init(|| memory).userfault.as_fd()));
            }
            (ATTACH_CODE, Some(_), Some(device)) => {
                let code = Attached::new(body, device)?;
                return Ok(Some(self.code.get_or_init(|| code).userfault.as_fd()));
            }
            (DROP_CODE, Some(_), None) => {
                let code = self.code.get().ok_or(Errno::PROTO)?;
                ranges.try_for_each(|it| code.drop_pages(it))?;
            }
            (MAP, Some(memory), Some(file)) => ranges.try_for_each(|it| memory.map(&file, it))?,
            (MAP_ZEROS, Some(memory), None) => ranges.try_for_each(|it| memory.map_zeros(it))?,
            (DROP, Some(memory), None) => ranges.try_for_each(|it| memory.drop_pages(it))?,
            (REPORT, Some(_), socket @ Some(_)) => {
                *self.reports.lock().unwrap_or_else(PoisonError::into_inner) = socket;
            }
            _ => return Err(Errno::PROTO.into()),
        }
        Ok(None)
    }

    /// Has the pager free these addresses, and waits until it has. Returns `None` if they are not
    /// the guest's memory. The VMM must never drop such pages by itself, since a capture may have
    /// yet to copy them. A pager of the first release takes no reports, and the pages then stay.
    pub fn free(&self, addresses: Range<u64>) -> Option<io::Result<()>> {
        let &Attached { address, pages, .. } = self.attached.get()?;
        let page = |at: u64| (at.saturating_sub(address) / PAGE_BYTES).min(pages.into()) as u32;
        let freed = Some(page(addresses.start)..page(addresses.end)).filter(|it| !it.is_empty())?;
        let reports = self.reports.lock().unwrap_or_else(PoisonError::into_inner);
        Some(reports.iter().try_for_each(|socket| {
            send(socket, &encode(std::slice::from_ref(&freed)), None)?;
            receive(socket, &mut [0]).map(drop)
        }))
    }
}

impl Attached {
    fn new(request: &[u8], device: OwnedFd) -> io::Result<Self> {
        let pages = decode(request).next().ok_or(Errno::PROTO)?.end;
        let address = u64::from_le_bytes(*request.last_chunk().ok_or(Errno::PROTO)?);
        Ok(Self { address, pages, userfault: Userfault::open(device)? })
    }

    /// The address and length of `range`. It contains no Rust value.
    fn locate(&self, range: &Range<u32>) -> io::Result<(*mut libc::c_void, usize)> {
        if range.is_empty() || range.end > self.pages {
            return Err(Errno::RANGE.into());
        }
        let address = self.address + u64::from(range.start) * PAGE_BYTES;
        Ok((address as *mut _, range.len() * PAGE_BYTES as usize))
    }

    fn map_zeros(&self, range: Range<u32>) -> io::Result<()> {
        let (address, length) = self.locate(&range)?;
        // SAFETY: the range lies within the guest's memory, and stays readable and writable.
        unsafe { mmap_anonymous(address, length, ACCESS, REPLACE_PRIVATELY) }?;
        // SAFETY: this advice changes no contents. With huge pages, one write would dirty 2 MiB;
        // the call fails only on a kernel that has none.
        _ = unsafe { madvise(address, length, Advice::LinuxNoHugepage) };
        Ok(())
    }

    fn map(&self, file: &OwnedFd, range: Range<u32>) -> io::Result<()> {
        let (address, length) = self.locate(&range)?;
        let offset = u64::from(range.start) * PAGE_BYTES;
        // SAFETY: as in `map_zeros`.
        unsafe { mmap(address, length, ACCESS, REPLACE_PRIVATELY, file, offset) }?;
        Ok(())
    }

    fn drop_pages(&self, range: Range<u32>) -> io::Result<()> {
        let (address, length) = self.locate(&range)?;
        // SAFETY: the range stays mapped, and the pager supplies its pages when they are touched.
        Ok(unsafe { madvise(address, length, Advice::LinuxDontNeed) }?)
    }
}
