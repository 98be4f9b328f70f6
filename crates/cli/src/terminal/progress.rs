//! A line on standard error that shows work going on. Only a terminal gets it, and only once the
//! work has turned out to be long.

use std::time::Duration;

use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};
use tokio::task::JoinHandle;

const SHOW_AFTER: Duration = Duration::from_millis(300);
const TICK: Duration = Duration::from_millis(100);

/// A progress line, which is wiped when it is dropped.
pub struct Progress {
    bar: ProgressBar,
    showing: Option<JoinHandle<()>>,
}

impl Progress {
    pub async fn during<T>(what: &'static str, work: impl Future<Output = T>) -> T {
        let _progress = Self::new(what, "{spinner} {msg} ({elapsed})");
        work.await
    }

    pub fn of_bytes(what: &'static str) -> Self {
        Self::new(what, "{spinner} {msg}: {binary_bytes} ({binary_bytes_per_sec})")
    }

    pub fn of_items(what: &'static str, count: usize) -> Self {
        let progress = Self::new(what, "{spinner} {msg}: {pos} of {len} ({elapsed})");
        progress.bar.set_length(count as u64);
        progress
    }

    /// A hidden progress line only counts.
    pub fn hidden() -> Self {
        Self { bar: ProgressBar::hidden(), showing: None }
    }

    fn new(what: &'static str, template: &str) -> Self {
        let style = ProgressStyle::with_template(template).expect("the templates are constants");
        let bar = ProgressBar::hidden().with_style(style).with_message(what);
        let shown = bar.clone();
        let showing = tokio::spawn(async move {
            tokio::time::sleep(SHOW_AFTER).await;
            shown.set_draw_target(ProgressDrawTarget::stderr());
            shown.enable_steady_tick(TICK);
        });
        Self { bar, showing: Some(showing) }
    }

    pub fn counter(&self) -> impl Fn(usize) + Send + use<> {
        let bar = self.bar.clone();
        move |more| bar.inc(more as u64)
    }

    pub fn count(&self) -> u64 {
        self.bar.position()
    }

    /// Keeps the line out of the way of what `print` writes.
    pub fn around<T>(&self, print: impl FnOnce() -> T) -> T {
        self.bar.suspend(print)
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.showing.iter().for_each(JoinHandle::abort);
        self.bar.finish_and_clear();
    }
}
