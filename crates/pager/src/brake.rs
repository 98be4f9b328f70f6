//! Stops a VMM's whole process, and watches how it is doing.
//!
//! Most of a guest's writes take memory with no trip to the pager, so a signal is the only quick way
//! to keep it from taking more. The guest's clock goes on meanwhile.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use forkyard_sys::jail::signal_on_close;
use forkyard_sys::memory::{Gauge, Resident};
use forkyard_sys::threads;
use parking_lot::Mutex;
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};

/// A thread stops only once its read or write is done, and that may be waiting for the store.
const LONGEST_HALT: Duration = Duration::from_millis(500);
const CHECK_HALT_EVERY: Duration = Duration::from_micros(200);

/// Until it is attached to a process, a brake does nothing.
#[derive(Default)]
pub struct Brake {
    process: OnceLock<Process>,
    state: Mutex<State>,
}

struct Process {
    pid: i32,
    pidfd: OwnedFd,
    memory: Gauge,
    stat: File,
    /// A VMM that stayed stopped could not end with its pager.
    _continue_on_close: [OwnedFd; 2],
}

#[derive(Default)]
struct State {
    /// Whether the guest must wait for memory.
    applied: bool,
    halted: bool,
    /// How many callers need the VMM's thread that maps memory. They come before all else.
    lifts: usize,
    is_stopped: bool,
    /// How many times the process has been let go on.
    releases: u64,
}

impl Brake {
    pub fn attach(&self, pid: i32) -> io::Result<()> {
        let pidfd = pidfd_open(Pid::from_raw(pid).ok_or(Errno::SRCH)?, PidfdFlags::empty())?;
        let stat = File::open(format!("/proc/{pid}/stat"))?;
        let _continue_on_close = signal_on_close(pid, Signal::CONT)?;
        let memory = Gauge::of(pid)?;
        _ = self.process.set(Process { pid, pidfd, memory, stat, _continue_on_close });
        Ok(())
    }

    pub fn pid(&self) -> Option<i32> {
        self.process.get().map(|process| process.pid)
    }

    pub fn apply(&self, applied: bool) {
        self.change(|state| state.applied = applied);
    }

    /// Lets the VMM run while `work` does.
    pub fn lifted<T>(&self, work: impl FnOnce() -> T) -> T {
        self.change(|state| state.lifts += 1);
        let result = work();
        self.change(|state| state.lifts -= 1);
        result
    }

    /// Stops the VMM, and waits until each of its threads has left its system call. So no read is
    /// under way that could change the guest's memory behind its write protection.
    pub fn halt(&self) -> Option<Halt<'_>> {
        self.change(|state| state.halted = true);
        let mut halt = Halt { brake: self, releases: 0 };
        let deadline = Instant::now() + LONGEST_HALT;
        while Instant::now() < deadline {
            halt.releases = self.state.lock().releases;
            if self.is_stopped() && halt.is_unbroken() {
                return Some(halt);
            }
            std::thread::sleep(CHECK_HALT_EVERY);
        }
        None
    }

    fn change(&self, change: impl FnOnce(&mut State)) {
        let mut state = self.state.lock();
        change(&mut state);
        let stop = state.lifts == 0 && (state.applied || state.halted);
        // A stop is sent again each time, in case the VMM has had itself continued.
        if std::mem::replace(&mut state.is_stopped, stop) || stop {
            state.releases += u64::from(!stop);
            let signal = if stop { Signal::STOP } else { Signal::CONT };
            // The call fails only if the VMM has ended.
            self.process.get().inspect(|process| _ = pidfd_send_signal(&process.pidfd, signal));
        }
    }

    pub fn resident(&self) -> Resident {
        self.process.get().map(|process| process.memory.read()).unwrap_or_default()
    }

    pub fn processor_time(&self) -> Duration {
        let mut line = [0; 512];
        let length = self.process.get().and_then(|it| it.stat.read_at(&mut line, 0).ok());
        let line = String::from_utf8_lossy(&line[..length.unwrap_or(0)]);
        let user_and_system = threads::stat_fields(&line).skip(11).take(2);
        let ticks: u64 = user_and_system.filter_map(|ticks| ticks.parse::<u64>().ok()).sum();
        Duration::from_millis(ticks * 1000 / rustix::param::clock_ticks_per_second())
    }

    /// Whether a thread is running, or is waiting for a processor.
    pub fn is_runnable(&self) -> bool {
        self.pid().is_some_and(threads::any_is_runnable)
    }

    fn is_stopped(&self) -> bool {
        self.pid().into_iter().flat_map(threads::states).all(|state| state == Some('T'))
    }
}

/// Keeps a VMM stopped, except while its brake is [lifted](Brake::lifted).
pub struct Halt<'a> {
    brake: &'a Brake,
    releases: u64,
}

impl Halt<'_> {
    /// Whether the VMM has not run since it was seen to have stopped.
    pub fn is_unbroken(&self) -> bool {
        let state = self.brake.state.lock();
        state.is_stopped && state.releases == self.releases
    }
}

impl Drop for Halt<'_> {
    fn drop(&mut self) {
        self.brake.change(|state| state.halted = false);
    }
}

#[test]
fn a_lift_comes_before_a_halt_and_breaks_it() {
    let mut child = std::process::Command::new("sleep").arg("60").spawn().unwrap();
    let brake = Brake::default();
    brake.attach(child.id() as i32).unwrap();
    let is_stopped = || brake.is_stopped();
    let halt = std::iter::repeat_with(|| brake.halt()).flatten().next().unwrap();
    assert!(is_stopped() && halt.is_unbroken());
    assert!(!brake.lifted(is_stopped));
    assert!(!halt.is_unbroken());
    drop(halt);
    assert!(!is_stopped());
    child.kill().unwrap();
    child.wait().unwrap();
}

#[test]
fn a_vmm_does_not_stay_stopped_without_its_pager() {
    let mut child = std::process::Command::new("sleep").arg("60").spawn().unwrap();
    let [brake, witness] = [(); 2].map(|()| Brake::default());
    [&brake, &witness].iter().for_each(|it| it.attach(child.id() as i32).unwrap());
    brake.apply(true);
    while !witness.is_stopped() {
        std::thread::sleep(CHECK_HALT_EVERY);
    }
    drop(brake);
    let is_stopped = witness.is_stopped();
    child.kill().unwrap();
    child.wait().unwrap();
    assert!(!is_stopped);
}
