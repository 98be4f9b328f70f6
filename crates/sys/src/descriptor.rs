//! Handing open files to a child process.

use std::io;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::os::unix::process::CommandExt;
use std::process::Command;

use rustix::io::{FdFlags, fcntl_setfd};

/// Lets this child, and no other, inherit `file`. Returns the number that the child knows it by.
pub fn inherit(command: &mut Command, file: impl AsFd) -> io::Result<RawFd> {
    let file = file.as_fd().try_clone_to_owned()?;
    let number = file.as_raw_fd();
    // SAFETY: the closure makes one system call, and neither allocates nor locks.
    unsafe { command.pre_exec(move || Ok(fcntl_setfd(&file, FdFlags::empty())?)) };
    Ok(number)
}
