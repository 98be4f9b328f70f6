//! This library is loaded into QEMU with `LD_PRELOAD`, because QEMU hands out no userfaultfd and
//! cannot map its guest's memory from many files. It adds one thread, which does both as the pager
//! says. It also takes over `madvise`, so that the pager learns of the pages that a guest frees.

#![allow(unsafe_code)]

use std::mem::MaybeUninit;
use std::path::PathBuf;

use forkyard_sys::mapping::{self, VmmMemory};
use libc::{c_int, c_void};

static MEMORY: VmmMemory = VmmMemory::new();

#[used]
#[unsafe(link_section = ".init_array")]
static START: extern "C" fn() = start;

extern "C" fn start() {
    let Some(pager) = std::env::var_os(mapping::SOCKET_VARIABLE).map(PathBuf::from) else { return };
    let thread = std::thread::Builder::new().name("forkyard-mapper".into());
    let spawned = with_signals_blocked(|| {
        thread.spawn(move || match MEMORY.serve(&pager) {
            Ok(()) => die("the pager has gone"),
            Err(error) => die(&format!("lost the pager: {error}")),
        })
    });
    if let Err(error) = spawned {
        die(&format!("cannot start the mapping thread: {error}"));
    }
}

/// Stands in for the C library's function. QEMU calls it for each range that its guest reports free.
///
/// # Safety
/// The caller must keep the contract of the C library's `madvise`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn madvise(address: *mut c_void, length: usize, advice: c_int) -> c_int {
    let frees = matches!(advice, libc::MADV_DONTNEED | libc::MADV_FREE | libc::MADV_REMOVE);
    let addresses = address as u64..(address as u64).saturating_add(length as u64);
    match frees.then(|| MEMORY.free(addresses)).flatten() {
        Some(Ok(())) => 0,
        Some(Err(error)) => die(&format!("lost the pager: {error}")),
        // SAFETY: this is the call that the caller asked for.
        None => unsafe { libc::syscall(libc::SYS_madvise, address, length, advice) as c_int },
    }
}

/// Runs `work` with all signals blocked. QEMU routes signals by blocking them in all its threads,
/// so the new thread must inherit that mask.
fn with_signals_blocked<T>(work: impl FnOnce() -> T) -> T {
    let mut all = MaybeUninit::uninit();
    let mut before = MaybeUninit::uninit();
    // SAFETY: each set is written by the call before the one that reads it.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), before.as_mut_ptr());
    }
    let result = work();
    // SAFETY: `before` was written above.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), std::ptr::null_mut()) };
    result
}

/// Ends QEMU. With no pager, the guest's next fault would hang for good, and ending makes the loss
/// visible.
fn die(reason: &str) -> ! {
    use std::io::Write;
    _ = writeln!(std::io::stderr(), "{reason}");
    // SAFETY: it ends the process at once, with no exit handler that could touch guest memory.
    unsafe { libc::_exit(1) }
}
