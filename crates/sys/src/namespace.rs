//! Namespaces for threads and for child processes, and tying a child's life to its parent's.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::process::CommandExt;
use std::process::Command;

use rustix::io::Errno;
use rustix::mount::{MountPropagationFlags, mount_change};
use rustix::process::{Signal, getpid, getppid, set_parent_process_death_signal};
use rustix::thread::{LinkNameSpaceType, UnshareFlags, move_into_link_name_space, unshare_unsafe};

/// Moves the calling thread, and no other, into a new and empty network namespace.
pub fn enter_new() -> io::Result<()> {
    // SAFETY: only `FILES` is unsound to unshare, since it splits the descriptor table.
    Ok(unsafe { unshare_unsafe(UnshareFlags::NEWNET) }?)
}

/// Moves the calling thread, and no other, into the network namespace `net`.
pub fn enter(net: BorrowedFd) -> io::Result<()> {
    Ok(move_into_link_name_space(net, Some(LinkNameSpaceType::Network))?)
}

/// Makes the child start inside the network namespace `net`.
///
/// `command` keeps the namespace alive until it is dropped.
pub fn enter_on_spawn(command: &mut Command, net: BorrowedFd) -> io::Result<()> {
    let net = net.try_clone_to_owned()?;
    // SAFETY: the closure makes one system call, and neither allocates nor locks.
    unsafe { command.pre_exec(move || enter(net.as_fd())) };
    Ok(())
}

/// Gives the calling thread, and those it starts later, a mount namespace of its own. It sees the
/// host's later mounts, the host never sees its mounts, and they vanish with its last descendant.
pub fn private_mounts() -> io::Result<()> {
    // SAFETY: only `FILES` is unsound to unshare, since it splits the descriptor table.
    unsafe { unshare_unsafe(UnshareFlags::NEWNS) }?;
    Ok(mount_change(c"/", MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC)?)
}

/// Makes the child start with [`private_mounts`].
pub fn private_mounts_on_spawn(command: &mut Command) {
    // SAFETY: the function makes two system calls, and neither allocates nor locks.
    unsafe { command.pre_exec(private_mounts) };
}

/// Has the kernel send the child SIGKILL when its parent ends.
///
/// To the kernel the parent is the *thread* that spawns, so spawn from one that outlives the
/// child: not from tokio's blocking pool, whose idle threads end. The child's own children are not
/// covered, and a change of user or group after this hook cancels it.
pub fn die_with_parent(command: &mut Command) {
    let parent = getpid();
    let tie = move || {
        set_parent_process_death_signal(Some(Signal::KILL))?;
        // A parent that died before the call above sends no signal.
        if getppid() == Some(parent) { Ok(()) } else { Err(Errno::SRCH.into()) }
    };
    // SAFETY: the closure makes two system calls, and neither allocates nor locks.
    unsafe { command.pre_exec(tie) };
}
