//! What a VMM's process gives up on its way to being started.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::Command;

use linux_raw_sys::general::F_SETSIG;
use rustix::io::Errno;
use rustix::pipe::{PipeFlags, pipe_with};
use rustix::process::{Gid, Resource, Rlimit, Signal, Uid, setrlimit};
use rustix::thread::{self, CapabilitySet, LinkNameSpaceType, UnshareFlags, unshare_unsafe};
use seccompiler::BpfProgramRef;

use crate::namespace::{enter, private_mounts};

const MAX_OPEN_FILES: u64 = 1024;

/// Moves the calling thread into the namespace `network`, and into a private copy of `mounts`. Its
/// next child is the first process of a PID namespace. The thread is good for nothing else.
pub fn isolate_thread(mounts: BorrowedFd, network: BorrowedFd) -> io::Result<()> {
    let own = UnshareFlags::FS | UnshareFlags::NEWIPC | UnshareFlags::NEWUTS | UnshareFlags::NEWPID;
    // SAFETY: only `FILES` is unsound to unshare, since it splits the descriptor table.
    unsafe { unshare_unsafe(own) }?;
    enter(network)?;
    thread::move_into_link_name_space(mounts, Some(LinkNameSpaceType::Mount))?;
    private_mounts()
}

/// Makes the child start in the cgroups whose open lists of processes are `members`, unable to gain
/// a privilege or to dump its guest's memory.
pub fn limit_on_spawn(command: &mut Command, members: Vec<File>) {
    let limit = move || {
        members.iter().try_for_each(|list| rustix::io::write(list, b"0").map(drop))?;
        setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) })?;
        Ok(thread::set_no_new_privs(true)?)
    };
    // SAFETY: the closure makes system calls only: it takes no lock and allocates nothing.
    unsafe { command.pre_exec(limit) };
}

/// Makes the child start as `user`, with no capability, under `filter`. Call it after every other
/// function that adds a step to the start.
pub fn demote_on_spawn(command: &mut Command, user: u32, filter: BpfProgramRef<'static>) {
    let demote = move || {
        let files = Some(MAX_OPEN_FILES);
        setrlimit(Resource::Nofile, Rlimit { current: files, maximum: files })?;
        for capability in (0..u64::BITS).map(|bit| CapabilitySet::from_bits_retain(1 << bit)) {
            match thread::remove_capability_from_bounding_set(capability) {
                // This capability is past the last one that the kernel has.
                Err(Errno::INVAL) => break,
                removed => removed?,
            }
        }
        // A forked child has one thread, so the thread's ids are the process's.
        thread::set_thread_groups(&[])?;
        thread::set_thread_gid(Gid::from_raw(user))?;
        thread::set_thread_uid(Uid::from_raw(user))?;
        seccompiler::apply_filter(filter).map_err(|_| io::Error::last_os_error())
    };
    // SAFETY: the closure makes system calls only: it takes no lock and allocates nothing.
    unsafe { command.pre_exec(demote) };
}

/// Has the kernel send `signal` to a process when these descriptors close, even if that is because
/// this one is killed. The first process of a PID namespace would ignore a SIGKILL that was sent
/// this way.
pub fn signal_on_close(pid: i32, signal: Signal) -> io::Result<[OwnedFd; 2]> {
    let ends: [OwnedFd; 2] = pipe_with(PipeFlags::CLOEXEC)?.into();
    // Both ends are set up, since whichever closes first raises the signal on the other.
    for end in &ends {
        let steps = [
            (libc::F_SETOWN, pid),
            (F_SETSIG as _, signal.as_raw()),
            (libc::F_SETFL, libc::O_ASYNC),
        ];
        for (command, value) in steps {
            // SAFETY: the descriptor is open, and each of these commands takes a number.
            if unsafe { libc::fcntl(end.as_raw_fd(), command, value) } < 0 {
                return Err(io::Error::last_os_error());
            }
        }
    }
    Ok(ends)
}
