//! userfaultfd, used from outside the process whose faults it reports.
//!
//! These calls are our own because the `userfaultfd` crate lacks write-protected copy and the
//! shared-memory features. It also needs libclang to build, which `cargo install` should not.
//!
//! No call here wakes a faulting thread except [`Userfault::unprotect`] and [`Userfault::wake`].

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use linux_raw_sys::general::{
    UFFD_API, UFFD_EVENT_PAGEFAULT, UFFD_FEATURE_MINOR_SHMEM, UFFD_FEATURE_MISSING_SHMEM,
    UFFD_FEATURE_PAGEFAULT_FLAG_WP, UFFD_FEATURE_WP_HUGETLBFS_SHMEM, UFFD_PAGEFAULT_FLAG_WP,
    UFFD_PAGEFAULT_FLAG_WRITE, UFFDIO_COPY_MODE_DONTWAKE, UFFDIO_COPY_MODE_WP,
    UFFDIO_REGISTER_MODE_MINOR, UFFDIO_REGISTER_MODE_MISSING, UFFDIO_REGISTER_MODE_WP, uffd_msg,
    uffdio_api, uffdio_continue, uffdio_copy, uffdio_range, uffdio_register, uffdio_writeprotect,
};
use linux_raw_sys::ioctl::{
    UFFDIO_API, UFFDIO_CONTINUE, UFFDIO_COPY, UFFDIO_REGISTER, UFFDIO_WAKE, UFFDIO_WRITEPROTECT,
};
use rustix::io::Errno;
use rustix::ioctl::opcode;

use crate::PAGE_BYTES;

const USERFAULTFD_IOC_NEW: u32 = opcode::none(0xAA, 0);

const WRITEPROTECT_MODE_WP: u64 = 1;
const CONTINUE_MODE_DONTWAKE: u64 = 1;

const MESSAGE_BYTES: usize = size_of::<uffd_msg>();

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
        let mut unprotect = uffdio_writeprotect { range: span(addresses), mode: 0 };
        Ok(self.request(UFFDIO_WRITEPROTECT, &mut unprotect)?)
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
            Err(Errno::EXIST) => Ok(()),
            result => Ok(result?),
        }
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

    /// Reads some of the faults that are waiting, if there are any. Poll the descriptor to wait.
    pub fn faults(&self) -> io::Result<Vec<Fault>> {
        let mut buffer = [0; 16 * MESSAGE_BYTES];
        let length = match rustix::io::read(&self.0, &mut buffer) {
            Err(Errno::AGAIN | Errno::INTR) => 0,
            result => result?,
        };
        let messages = buffer[..length].as_chunks::<MESSAGE_BYTES>().0;
        Ok(messages.iter().filter_map(parse).collect())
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

fn parse(message: &[u8; MESSAGE_BYTES]) -> Option<Fault> {
    let &[_, flags, address, _] = message.as_chunks::<8>().0 else { return None };
    let has = |flag: u32| u64::from_ne_bytes(flags) & u64::from(flag) != 0;
    let access = match (has(UFFD_PAGEFAULT_FLAG_WP), has(UFFD_PAGEFAULT_FLAG_WRITE)) {
        (true, _) => Access::Protected,
        (false, true) => Access::Write,
        (false, false) => Access::Read,
    };
    let fault = Fault { address: u64::from_ne_bytes(address), access };
    (u32::from(message[0]) == UFFD_EVENT_PAGEFAULT).then_some(fault)
}
