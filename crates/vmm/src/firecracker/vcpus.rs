//! Waits until Firecracker's vCPUs can be paused.
//!
//! Firecracker gives each vCPU 30 s to answer a pause. An answer that comes later is taken for that
//! of the next request, and so on for good, so the guest can then be neither saved nor resumed. A
//! vCPU cannot answer while it waits in the kernel for a page, which lasts as long as the store is
//! down.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

const THREAD_NAME: &str = "fc_vcpu";
const FIRST_DELAY: Duration = Duration::from_millis(1);
const MAX_DELAY: Duration = Duration::from_millis(100);

/// Returns once each vCPU has been seen not to wait for a page. `process` is the folder in /proc.
pub async fn none_waits_for_a_page(process: &Path) {
    let threads = fs::read_dir(process.join("task")).into_iter().flatten().flatten();
    let mut waiting: Vec<PathBuf> = threads.map(|thread| thread.path()).collect();
    let mut delay = FIRST_DELAY;
    loop {
        waiting.retain(|thread| is_a_waiting_vcpu(thread));
        if waiting.is_empty() {
            return;
        }
        tokio::time::sleep(delay).await;
        delay = MAX_DELAY.min(delay * 2);
    }
}

fn is_a_waiting_vcpu(thread: &Path) -> bool {
    let read = |name| fs::read_to_string(thread.join(name)).unwrap_or_default();
    let stat = read("stat");
    let Some((name, rest)) = stat.rsplit_once(") ") else { return false };
    // A wait for a page of a file is always uninterruptible. A wait in userfaultfd may not be.
    name.contains(THREAD_NAME)
        && (rest.starts_with('D') || read("wchan").starts_with("handle_userfault"))
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[tokio::test]
    async fn a_pause_waits_for_each_vcpu_that_waits_for_a_page() {
        let process = tempfile::tempdir().unwrap();
        let set = |id: u32, name: &str, state: char, place: &str| {
            let thread = process.path().join(format!("task/{id}"));
            fs::create_dir_all(&thread).unwrap();
            fs::write(thread.join("stat"), format!("{id} ({name}) {state} 1 0 0")).unwrap();
            fs::write(thread.join("wchan"), place).unwrap();
        };
        let is_clear = || none_waits_for_a_page(process.path()).now_or_never().is_some();
        set(1, "firecracker", 'D', "request_wait_answer");
        set(2, "fc_vcpu 0", 'S', "kvm_vcpu_block");
        set(3, "fc_vcpu 1", 'R', "0");
        assert!(is_clear());
        set(3, "fc_vcpu 1", 'S', "handle_userfault");
        assert!(!is_clear());

        set(3, "fc_vcpu 1", 'D', "folio_wait_bit_common");
        let mut waiting = Box::pin(none_waits_for_a_page(process.path()));
        assert!(waiting.as_mut().now_or_never().is_none());
        set(3, "fc_vcpu 1", 'R', "0");
        waiting.await;
    }
}
