//! userfaultfd, used from outside the process whose faults it reports.
//!
//! These calls are our own because the `userfaultfd` crate lacks write-protected copy and the
//! shared-memory features. It also needs libclang to build, which `cargo install` should not.
//!
//! No call here wakes a faulting thread except [`Userfault::unprotect`] and [`Userfault::wake`].
//!
//! A process may have asked for its removals of pages to be reported. While one is under way, the
//! kernel refuses to change its pages. The calls that answer faults then change nothing and succeed,
//! so that the thread faults again once it is woken.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use linux_raw_sys::general::{
    UFFD_API, UFFD_EVENT_PAGEFAULT, UFFD_EVENT_REMOVE, UFFD_FEATURE_MINOR_SHMEM,
    UFFD_FEATURE_MISSING_SHMEM, UFFD_FEATURE_PAGEFAULT_FLAG_WP, UFFD_FEATURE_WP_HUGETLBFS_SHMEM,
    UFFD_PAGEFAULT_FLAG_WP, UFFD_PAGEFAULT_FLAG_WRITE, UFFDIO_COPY_MODE_DONTWAKE,
    UFFDIO_COPY_MODE_WP, UFFDIO_REGISTER_MODE_MINOR, UFFDIO_REGISTER_MODE_MISSING,
    UFFDIO_REGISTER_MODE_WP, uffd_msg, uffdio_api, uffdio_continue, uffdio_copy, uffdio_range,
    uffdio_register, uffdio_writeprotect, uffdio_zeropage,
};
use linux_raw_sys::ioctl::{
    UFFDIO_API, UFFDIO_CONTINUE, UFFDIO_COPY, UFFDIO_REGISTER, UFFDIO_WAKE, UFFDIO_WRITEPROTECT,
    UFFDIO_ZEROPAGE,
};
use rustix::io::Errno;
use rustix::ioctl::opcode;

use crate::PAGE_BYTES;

const USERFAULTFD_IOC_NEW: u32 = opcode::none(0xAA, 0);

const WRITEPROTECT_MODE_WP: u64 = 1;
const CONTINUE_MODE_DONTWAKE: u64 = 1;
const ZEROPAGE_MODE_DONTWAKE: u64 = 1;

const MESSAGE_BYTES: usize = size_of::<uffd_msg>();
const MESSAGES_A_READ: usize = 16;
/// This many reads take more faults than KVM lets the largest guest have waiting.
const MAX_READS: usize = 256;

/// Which accesses to a range are reported. Writes to protected pages always are.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Report {
    OnlyProtected,
    /// The first access to each page of anonymous memory.
    Anonymous,
    /// The first access to each page of a mapped tmpfs file, whether the file has it or not.
    File,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Access {
    Read,
    Write,
    /// A write to a page that is present but write-protected.
    Protected,
}

#[derive(Debug, Clone, Copy)]
pub struct Fault {
    pub address: u64,
    pub access: Access,
}

#[derive(Debug, Default)]
pub struct Events {
    pub faults: Vec<Fault>,
    /// The addresses whose pages the process is about to drop.
    pub removals: Vec<Range<u64>>,
}

#[derive(Debug)]
pub struct Userfault(OwnedFd);

impl From<OwnedFd> for Userfault {
    fn from(descriptor: OwnedFd) -> Self {
        Self(descriptor)
    }
}

impl AsFd for Userfault {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Userfault {
    /// Opens the device through which a process with no privilege can open a userfaultfd. It exists
    /// from Linux 6.1.
    pub fn device() -> io::Result<File> {
        File::open("/dev/userfaultfd")
    }

    /// Opens a userfaultfd for the calling process.
    pub fn open(device: impl AsFd) -> io::Result<Self> {
        let device = device.as_fd().as_raw_fd();
        let flags = libc::O_CLOEXEC | libc::O_NONBLOCK;
        // SAFETY: the request takes only flags, and changes nothing until a range is registered.
        let raw = unsafe { libc::ioctl(device, USERFAULTFD_IOC_NEW.into(), flags as u64) };
        if raw < 0 {
            return Err(io::Error::last_os_error());
        }
        // SAFETY: the kernel has just returned this descriptor, so nothing else owns it.
        let this = Self(unsafe { OwnedFd::from_raw_fd(raw) });
        let features = UFFD_FEATURE_PAGEFAULT_FLAG_WP
            | UFFD_FEATURE_MISSING_SHMEM
            | UFFD_FEATURE_MINOR_SHMEM
            | UFFD_FEATURE_WP_HUGETLBFS_SHMEM;
        let mut api = uffdio_api { api: UFFD_API.into(), features: features.into(), ioctls: 0 };
        this.request(UFFDIO_API, &mut api)?;
        Ok(this)
    }

    pub fn register(&self, addresses: Range<u64>, report: Report) -> io::Result<()> {
        let mode = UFFDIO_REGISTER_MODE_WP
            | match report {
                Report::OnlyProtected => 0,
                Report::Anonymous => UFFDIO_REGISTER_MODE_MISSING,
                Report::File => UFFDIO_REGISTER_MODE_MISSING | UFFDIO_REGISTER_MODE_MINOR,
            };
        let mut register = uffdio_register { range: span(addresses), mode: mode.into(), ioctls: 0 };
        Ok(self.request(UFFDIO_REGISTER, &mut register)?)
    }

    /// Write-protects a range. Before Linux 6.4 the range must lie within one mapping.
    pub fn protect(&self, addresses: Range<u64>) -> io::Result<()> {
        let mut protect =
            uffdio_writeprotect { range: span(addresses), mode: WRITEPROTECT_MODE_WP };
        Ok(self.request(UFFDIO_WRITEPROTECT, &mut protect)?)
    }

    pub fn unprotect(&self, addresses: Range<u64>) -> io::Result<()> {
        let mut unprotect = uffdio_writeprotect { range: span(addresses.clone()), mode: 0 };
        match self.request(UFFDIO_WRITEPROTECT, &mut unprotect) {
            Err(Errno::AGAIN) => self.wake(addresses),
            result => Ok(result?),
        }
    }

    /// Gives the process a private copy of `page`, unless it has a page there already.
    pub fn copy(
        &self,
        address: u64,
        page: &[u8; PAGE_BYTES as usize],
        protected: bool,
    ) -> io::Result<()> {
        let mode = UFFDIO_COPY_MODE_DONTWAKE | if protected { UFFDIO_COPY_MODE_WP } else { 0 };
        let src = page.as_ptr() as u64;
        let mut copy =
            uffdio_copy { dst: address, src, len: PAGE_BYTES, mode: mode.into(), copy: 0 };
        match self.request(UFFDIO_COPY, &mut copy) {
            Err(Errno::EXIST | Errno::AGAIN) => Ok(()),
            result => Ok(result?),
        }
    }

    /// Maps the kernel's one page of zeros wherever the process has no page yet. A write to it is
    /// not reported.
    pub fn zero(&self, mut addresses: Range<u64>) -> io::Result<()> {
        while !addresses.is_empty() {
            let range = span(addresses.clone());
            let mut zero = uffdio_zeropage { range, mode: ZEROPAGE_MODE_DONTWAKE, zeropage: 0 };
            addresses.start += match self.request(UFFDIO_ZEROPAGE, &mut zero) {
                Err(Errno::EXIST) => PAGE_BYTES,
                Err(Errno::AGAIN) if zero.zeropage > 0 => zero.zeropage as u64,
                Ok(()) | Err(Errno::AGAIN) => break,
                Err(error) => return Err(error.into()),
            };
        }
        Ok(())
    }

    /// Maps the file's own pages wherever the process has none yet. The range must lie within one
    /// mapping, and the file must have every page of it.
    pub fn share(&self, mut addresses: Range<u64>) -> io::Result<()> {
        while !addresses.is_empty() {
            let range = span(addresses.clone());
            let mut share = uffdio_continue { range, mode: CONTINUE_MODE_DONTWAKE, mapped: 0 };
            addresses.start += match self.request(UFFDIO_CONTINUE, &mut share) {
                Ok(()) => break,
                Err(Errno::EXIST) => PAGE_BYTES,
                Err(Errno::AGAIN) => u64::try_from(share.mapped).unwrap_or(0),
                Err(error) => return Err(error.into()),
            };
        }
        Ok(())
    }

    pub fn wake(&self, addresses: Range<u64>) -> io::Result<()> {
        Ok(self.request(UFFDIO_WAKE, &mut span(addresses))?)
    }

    /// Reads all the events that are waiting, if there are any. Poll the descriptor to wait.
    ///
    /// The kernel puts faults before removals. A reader that took only some would therefore never
    /// get past the faults that a removal makes come again.
    pub fn events(&self) -> io::Result<Events> {
        let mut events = Events::default();
        let mut buffer = [0; MESSAGES_A_READ * MESSAGE_BYTES];
        for _ in 0..MAX_READS {
            let length = match rustix::io::read(&self.0, &mut buffer) {
                Err(Errno::AGAIN | Errno::INTR) => 0,
                result => result?,
            };
            buffer[..length].as_chunks().0.iter().for_each(|message| events.add(message));
            if length < buffer.len() {
                break;
            }
        }
        Ok(events)
    }

    fn request<T>(&self, code: u32, argument: &mut T) -> Result<(), Errno> {
        // SAFETY: each caller pairs the code with the structure that the kernel expects for it.
        // The only memory of ours that a request reads besides is the page that `copy` borrows.
        let result = unsafe { libc::ioctl(self.0.as_raw_fd(), code.into(), &raw mut *argument) };
        if result < 0 {
            return Err(Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::IO));
        }
        Ok(())
    }
}

fn span(addresses: Range<u64>) -> uffdio_range {
    uffdio_range { start: addresses.start, len: addresses.end - addresses.start }
}

impl Events {
    fn add(&mut self, message: &[u8; MESSAGE_BYTES]) {
        let field = |index: usize| u64::from_ne_bytes(message.as_chunks().0[index]);
        match u32::from(message[0]) {
            UFFD_EVENT_PAGEFAULT => {
                let has = |flag: u32| field(1) & u64::from(flag) != 0;
                let access = match (has(UFFD_PAGEFAULT_FLAG_WP), has(UFFD_PAGEFAULT_FLAG_WRITE)) {
                    (true, _) => Access::Protected,
                    (false, true) => Access::Write,
                    (false, false) => Access::Read,
                };
                self.faults.push(Fault { address: field(2), access });
            }
            UFFD_EVENT_REMOVE => self.removals.push(field(1)..field(2)),
            _ => {}
        }
    }
}
