//! What another process's threads are doing.

use std::fs;

/// The letter for each thread's state, such as `R` or `T`. It is `None` if it cannot be read.
pub fn states(pid: i32) -> impl Iterator<Item = Option<char>> {
    let listing = fs::read_dir(format!("/proc/{pid}/task"));
    listing.map_or_else(|error| vec![Err(error)], Vec::from_iter).into_iter().map(|thread| {
        let stat = fs::read(thread.ok()?.path().join("stat")).ok()?;
        stat_fields(&String::from_utf8_lossy(&stat)).next()?.chars().next()
    })
}

/// Whether a thread is running, or is waiting for a processor.
pub fn any_is_runnable(pid: i32) -> bool {
    states(pid).any(|state| state == Some('R'))
}

/// The fields of a `stat` file after the name, which the process chooses and which may be anything.
pub fn stat_fields(line: &str) -> impl Iterator<Item = &str> {
    line.rsplit_once(") ").unwrap_or_default().1.split_whitespace()
}

#[test]
fn a_process_is_runnable_until_it_sleeps() {
    assert!(any_is_runnable(std::process::id() as i32));
    let mut sleeper = std::process::Command::new("sleep").arg("600").spawn().unwrap();
    while any_is_runnable(sleeper.id() as i32) {
        std::thread::yield_now();
    }
    assert!(sleeper.try_wait().unwrap().is_none());
    sleeper.kill().unwrap();
    sleeper.wait().unwrap();
}
