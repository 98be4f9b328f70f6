//! How the pager has a VMM map its guest's memory. Only the process itself can call `mmap`.
//!
//! The pager sends requests over a `SEQPACKET` socket, and a thread in the VMM answers each. A
//! request is a version byte, a kind byte and pairs of little-endian `u32`s, the first page of a
//! range and the page after it. In the first request, an address follows as a `u64`. A reply is an
//! `errno`, or zero, as a `u32`.
//!
//! Over a second socket, the VMM *reports* each range that its guest has freed, as one such pair.
//! It then waits for a byte, by which time the pager has had the range made zeros.
//!
//! A VMM that takes no such thread maps its own memory. It sends a userfaultfd and no more, or is
//! given a file.

mod vmm;

use std::fs::File;
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;
use std::time::Duration;

use rustix::io::{Errno, retry_on_intr};
use rustix::net::sockopt::{Timeout, set_socket_timeout, socket_peercred};
use rustix::net::{
    AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType, socketpair,
};
pub use vmm::VmmMemory;

use crate::PAGE_BYTES;
use crate::userfault::Userfault;

/// Tells the VMM's preload library where the pager listens.
pub const SOCKET_VARIABLE: &str = "FORKYARD_MEMORY_SOCKET";

/// The name of the empty file that the VMM is given as its guest's memory.
pub const PLACEHOLDER: &str = "guest-memory";

/// The files in the folder that the pager serves for each VM: its disk as a raw image and, for a
/// VMM that maps its own memory, the contents of that memory.
pub const DISK_FILE: &str = "disk";
pub const MEMORY_FILE: &str = "memory";
/// The file behind the drive to which a guest writes its disk's free ranges.
pub const DISCARDS_FILE: &str = "discards";
/// An empty JSON object. The first process to open it gets SIGHUP when the VM or the pager ends.
pub const LIFELINE_FILE: &str = "lifeline";

/// A sparse file in the root of a VMM that maps its own memory. It has the pages that have changed
/// since the pager last took the file away.
pub const CHANGES_FILE: &str = "changes";

const VERSION: u8 = 1;
/// Replaces the placeholder with zeros, and returns a userfaultfd from the attached device.
const ATTACH: u8 = 1;
/// Maps ranges of the attached file, privately, at the same offsets of the guest's memory.
const MAP: u8 = 2;
/// Has freed ranges reported over the attached socket. The first release lacks this and the rest.
const REPORT: u8 = 3;
/// Replaces ranges with a new mapping of zeros.
const MAP_ZEROS: u8 = 4;
/// Drops the pages in ranges, and keeps their mappings.
const DROP: u8 = 5;
/// Does as `ATTACH` and `DROP` do, for an emulator's translated code, which it leaves as it is.
const ATTACH_CODE: u8 = 6;
const DROP_CODE: u8 = 7;

/// An emulator is given less than this for its translated code.
const MAX_CODE_BYTES: u64 = 256 << 20;

pub const REPORT_BYTES: usize = 8;

const RANGES_A_REQUEST: usize = 2048;
const REQUEST_BYTES: usize = 2 + RANGES_A_REQUEST * 8;

/// A VMM that is stopped or hostile must not block the pager for longer.
const VMM_TIMEOUT: Duration = Duration::from_secs(30);

/// A description of a guest's memory has about 150 bytes for each region, and there are a few.
const MAX_LAYOUT_BYTES: usize = 4096;

fn socket(kind: SocketType) -> io::Result<OwnedFd> {
    Ok(rustix::net::socket_with(AddressFamily::UNIX, kind, SocketFlags::CLOEXEC, None)?)
}

pub struct Listener(OwnedFd);

impl Listener {
    /// Binds a socket for [`Listener::accept`].
    pub fn bind(path: &Path) -> io::Result<Self> {
        Self::of_kind(SocketType::SEQPACKET, path)
    }

    /// Binds a socket for [`Listener::accept_userfault`].
    pub fn bind_stream(path: &Path) -> io::Result<Self> {
        Self::of_kind(SocketType::STREAM, path)
    }

    fn of_kind(kind: SocketType, path: &Path) -> io::Result<Self> {
        let socket = socket(kind)?;
        rustix::net::bind(&socket, &SocketAddrUnix::new(path)?)?;
        rustix::net::listen(&socket, 1)?;
        set_socket_timeout(&socket, Timeout::Recv, Some(VMM_TIMEOUT))?;
        Ok(Self(socket))
    }

    pub fn accept(&self) -> io::Result<Mapper> {
        let socket = retry_on_intr(|| rustix::net::accept_with(&self.0, SocketFlags::CLOEXEC))?;
        set_socket_timeout(&socket, Timeout::Recv, Some(VMM_TIMEOUT))?;
        set_socket_timeout(&socket, Timeout::Send, Some(VMM_TIMEOUT))?;
        Ok(Mapper(socket))
    }

    /// Accepts a VMM that has mapped its own memory. Returns its description of that memory, and
    /// its userfaultfd.
    pub fn accept_userfault(&self) -> io::Result<(Vec<u8>, Userfault)> {
        let mut layout = vec![0; MAX_LAYOUT_BYTES];
        let (length, userfault) = receive(&self.accept()?.0, &mut layout)?;
        layout.truncate(length);
        Ok((layout, userfault.ok_or(Errno::PROTO)?.into()))
    }
}

/// The pager's end of the socket, through which it has the VMM map memory.
pub struct Mapper(OwnedFd);

impl Mapper {
    pub fn pid(&self) -> io::Result<i32> {
        Ok(socket_peercred(&self.0)?.pid.as_raw_pid())
    }

    /// Returns where the guest's `pages` start in the VMM, and the VMM's userfaultfd.
    pub fn attach(&mut self, pages: u32) -> io::Result<(u64, Userfault)> {
        let placeholders = self.mappings(|line| line.ends_with(PLACEHOLDER))?;
        let is_guests = |it: &Range<u64>| it.end - it.start == u64::from(pages) * PAGE_BYTES;
        let address = placeholders.into_iter().find(is_guests).ok_or(Errno::NOENT)?.start;
        Ok((address, self.attach_at(ATTACH, address, pages)?))
    }

    /// Returns where an emulator keeps its translated code, how many pages that is, and a userfaultfd
    /// for them. No other memory is both writable and executable.
    pub fn attach_code(&mut self) -> io::Result<Option<(u64, u32, Userfault)>> {
        let parts = self.mappings(|line| line.trim_end().ends_with(" rwxp 00000000 00:00 0"))?;
        // Each vCPU has parts of its own, with a guard page after each.
        let is_one_buffer = parts.windows(2).all(|it| it[1].start <= it[0].end + PAGE_BYTES);
        let buffer = parts.first().zip(parts.last()).map(|(first, last)| first.start..last.end);
        let Some(buffer) = buffer.filter(|it| is_one_buffer && it.end - it.start <= MAX_CODE_BYTES)
        else {
            return Ok(None);
        };
        let pages = ((buffer.end - buffer.start) / PAGE_BYTES) as u32;
        Ok(Some((buffer.start, pages, self.attach_at(ATTACH_CODE, buffer.start, pages)?)))
    }

    fn attach_at(&mut self, kind: u8, address: u64, pages: u32) -> io::Result<Userfault> {
        let body = [encode(std::slice::from_ref(&(0..pages))), address.to_le_bytes().into()];
        let userfault = self.ask(kind, &body.concat(), Some(Userfault::device()?.as_fd()))?;
        Ok(userfault.ok_or(Errno::PROTO)?.into())
    }

    /// The addresses of some of the VMM's mappings, in order. The pager looks for them, because a
    /// jail has no `/proc` in which the VMM could.
    fn mappings(&self, is_wanted: impl Fn(&&str) -> bool) -> io::Result<Vec<Range<u64>>> {
        let maps = std::fs::read(format!("/proc/{}/maps", self.pid()?))?;
        let addresses = |line: &str| {
            let (start, end) = line.split(' ').next()?.split_once('-')?;
            Some(u64::from_str_radix(start, 16).ok()?..u64::from_str_radix(end, 16).ok()?)
        };
        Ok(String::from_utf8_lossy(&maps).lines().filter(is_wanted).filter_map(addresses).collect())
    }

    /// Maps `ranges` of `file` into the VMM. Whatever the VMM had in those ranges is gone, its
    /// userfaultfd registration included.
    pub fn map(&mut self, file: &File, ranges: &[Range<u32>]) -> io::Result<()> {
        self.ask_about(MAP, ranges, Some(file.as_fd()))
    }

    /// Does as [`Self::map`] does, with zeros in place of a file.
    pub fn map_zeros(&mut self, ranges: &[Range<u32>]) -> io::Result<()> {
        self.ask_about(MAP_ZEROS, ranges, None)
    }

    /// Takes the pages in `ranges` out of the VMM's page tables. Private ones are gone for good.
    pub fn drop_pages(&mut self, ranges: &[Range<u32>]) -> io::Result<()> {
        self.ask_about(DROP, ranges, None)
    }

    /// Does as [`Self::drop_pages`] does, for pages of the translated code.
    pub fn drop_code(&mut self, ranges: &[Range<u32>]) -> io::Result<()> {
        self.ask_about(DROP_CODE, ranges, None)
    }

    /// Returns the socket, which does not block, on which the VMM will report freed pages. There is
    /// none if the VMM has the first release's library.
    pub fn ask_for_reports(&mut self) -> io::Result<Option<OwnedFd>> {
        let (ours, theirs) =
            socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
        rustix::io::ioctl_fionbio(&ours, true)?;
        match self.ask(REPORT, &[], Some(theirs.as_fd())) {
            Err(error) if Errno::from_io_error(&error) == Some(Errno::PROTO) => Ok(None),
            asked => asked.map(|_| Some(ours)),
        }
    }

    fn ask_about(
        &mut self,
        kind: u8,
        ranges: &[Range<u32>],
        file: Option<BorrowedFd>,
    ) -> io::Result<()> {
        ranges
            .chunks(RANGES_A_REQUEST)
            .try_for_each(|ranges| self.ask(kind, &encode(ranges), file).map(drop))
    }

    fn ask(
        &mut self,
        kind: u8,
        body: &[u8],
        file: Option<BorrowedFd>,
    ) -> io::Result<Option<OwnedFd>> {
        send(&self.0, &[&[VERSION, kind], body].concat(), file)?;
        let mut reply = [0; 4];
        let (length, descriptor) = receive(&self.0, &mut reply)?;
        match (length, i32::from_le_bytes(reply)) {
            (4, 0) => Ok(descriptor),
            (4, errno) => Err(io::Error::from_raw_os_error(errno)),
            _ => Err(io::Error::other("the VMM has gone")),
        }
    }
}

fn encode(ranges: &[Range<u32>]) -> Vec<u8> {
    ranges.iter().flat_map(|range| [range.start, range.end]).flat_map(u32::to_le_bytes).collect()
}

fn decode(bytes: &[u8]) -> impl Iterator<Item = Range<u32>> {
    let pairs = bytes.as_chunks::<4>().0.as_chunks::<2>().0.iter();
    pairs.map(|[start, end]| u32::from_le_bytes(*start)..u32::from_le_bytes(*end))
}

/// The pages that a report names. A hostile VMM may name any.
pub fn reported_pages(report: [u8; REPORT_BYTES]) -> Range<u32> {
    decode(&report).next().unwrap_or_default()
}

/// Sends one message, and perhaps a descriptor with it.
pub fn send(socket: &OwnedFd, message: &[u8], descriptor: Option<BorrowedFd>) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut rights = SendAncillaryBuffer::new(&mut space);
    if descriptor.is_some() {
        rights.push(SendAncillaryMessage::ScmRights(descriptor.as_slice()));
    }
    let message = [IoSlice::new(message)];
    retry_on_intr(|| rustix::net::sendmsg(socket, &message, &mut rights, SendFlags::NOSIGNAL))?;
    Ok(())
}

fn receive(socket: &OwnedFd, buffer: &mut [u8]) -> io::Result<(usize, Option<OwnedFd>)> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut rights = RecvAncillaryBuffer::new(&mut space);
    let mut buffer = [IoSliceMut::new(buffer)];
    let flags = RecvFlags::CMSG_CLOEXEC;
    let received = retry_on_intr(|| rustix::net::recvmsg(socket, &mut buffer, &mut rights, flags))?;
    let descriptor = rights.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
        _ => None,
    });
    Ok((received.bytes, descriptor))
}
