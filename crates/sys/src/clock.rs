//! The host's wall clock.

use std::io;

/// Whether a time service keeps the clock, by the kernel's account.
pub fn is_synchronised() -> io::Result<bool> {
    // SAFETY: the struct is plain integers, and with no mode set the call only fills it in.
    match unsafe { libc::adjtimex(&mut std::mem::zeroed()) } {
        -1 => Err(io::Error::last_os_error()),
        state => Ok(state != libc::TIME_ERROR),
    }
}
