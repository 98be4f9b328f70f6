//! The system calls that QEMU may make. Any other fails as it would on a kernel that lacks it.
//!
//! QEMU can make threads but no process, and Unix sockets but no other kind.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use libc::*;
use seccompiler::SeccompCmpOp::{Eq, MaskedEq};
use seccompiler::{
    BackendError, BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCondition, SeccompFilter,
    SeccompRule, TargetArch,
};

#[rustfmt::skip]
const ALLOWED: &[c_long] = &[
    // Starting and ending. The filter is in place before QEMU is.
    SYS_execve, SYS_arch_prctl, SYS_set_tid_address, SYS_set_robust_list, SYS_rseq, SYS_prlimit64,
    SYS_exit, SYS_exit_group, SYS_restart_syscall,
    // Memory.
    SYS_brk, SYS_mmap, SYS_munmap, SYS_mremap, SYS_mprotect, SYS_madvise, SYS_msync, SYS_membarrier,
    // Files.
    SYS_openat, SYS_close, SYS_dup, SYS_dup2, SYS_fcntl, SYS_ioctl, SYS_lseek, SYS_access,
    SYS_faccessat, SYS_faccessat2, SYS_fstat, SYS_newfstatat, SYS_statx, SYS_statfs, SYS_fstatfs,
    SYS_readlink, SYS_getcwd, SYS_getdents64, SYS_read, SYS_readv, SYS_pread64, SYS_preadv,
    SYS_preadv2, SYS_write, SYS_writev, SYS_pwrite64, SYS_pwritev, SYS_pwritev2, SYS_fallocate,
    SYS_fadvise64, SYS_fdatasync, SYS_pipe2, SYS_eventfd2,
    // Sockets.
    SYS_connect, SYS_listen, SYS_accept4, SYS_shutdown, SYS_getsockname, SYS_getpeername,
    SYS_getsockopt, SYS_setsockopt, SYS_sendmsg, SYS_recvmsg, SYS_sendto, SYS_recvfrom,
    // Waiting.
    SYS_futex, SYS_poll, SYS_ppoll, SYS_epoll_create1, SYS_epoll_ctl, SYS_epoll_wait, SYS_epoll_pwait,
    SYS_clock_nanosleep, SYS_nanosleep, SYS_sched_yield,
    // Signals, of which none can leave its PID namespace.
    SYS_rt_sigaction, SYS_rt_sigprocmask, SYS_rt_sigreturn, SYS_rt_sigpending, SYS_rt_sigtimedwait,
    SYS_sigaltstack, SYS_signalfd4, SYS_tgkill,
    // Questions.
    SYS_getpid, SYS_gettid, SYS_getuid, SYS_geteuid, SYS_getgid, SYS_getegid, SYS_getrandom,
    SYS_clock_gettime, SYS_clock_getres, SYS_gettimeofday, SYS_time, SYS_uname, SYS_sysinfo,
    SYS_sched_getaffinity,
];

const NAMESPACES: c_int =
    CLONE_NEWCGROUP | CLONE_NEWIPC | CLONE_NEWNET | CLONE_NEWNS | CLONE_NEWUSER | CLONE_NEWUTS;

pub static FILTER: LazyLock<BpfProgram> = LazyLock::new(|| compile().expect("the rules are valid"));

fn compile() -> Result<BpfProgram, BackendError> {
    let mut rules = BTreeMap::from_iter(ALLOWED.iter().map(|&call| (call, Vec::new())));
    for (call, comparison, first_argument) in [
        (SYS_socket, Eq, AF_UNIX),
        (SYS_clone, MaskedEq((CLONE_THREAD | NAMESPACES) as u64), CLONE_THREAD),
        (SYS_prctl, Eq, PR_SET_NAME),
        (SYS_prctl, Eq, PR_SET_TIMERSLACK),
    ] {
        let condition =
            SeccompCondition::new(0, SeccompCmpArgLen::Dword, comparison, first_argument as u64)?;
        rules.entry(call).or_default().push(SeccompRule::new(vec![condition])?);
    }
    let absent = SeccompAction::Errno(ENOSYS as u32);
    SeccompFilter::new(rules, absent, SeccompAction::Allow, TargetArch::x86_64)?.try_into()
}
