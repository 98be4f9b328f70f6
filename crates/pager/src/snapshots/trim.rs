//! Frees the parts of layers that nothing uses.
//!
//! One page in use keeps a whole layer open, so without this a busy parent would grow by all that
//! it had written each time it was forked.
//!
//! Trimming needs no lock over the whole pass. A new image or mapping only ever uses pages that an
//! image alive at that moment uses, so the images alive at the start cover all later uses of the
//! layers known at the start. The exception is a manifest from elsewhere, whose pages are fetched
//! again.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use forkyard_snapshot_format::Page;
use rangemap::RangeSet;

use super::LocalSnapshots;
use crate::error::Error;
use crate::image::Extents;

const AT_MOST_EVERY: Duration = Duration::from_secs(1);

impl LocalSnapshots {
    pub(super) async fn trim_periodically(self: Arc<Self>) {
        loop {
            self.needs_trim.notified().await;
            tokio::time::sleep(AT_MOST_EVERY).await;
            if let Err(error) = self.trim().await {
                tracing::error!(error = forkyard_rpc::chain(&error), "cannot trim layers");
            }
        }
    }

    /// Runs a pass of trimming. Callers that wait together share one.
    pub async fn trim(self: &Arc<Self>) -> Result<(), Error> {
        let snapshots = self.clone();
        let asked = Instant::now();
        let mut last_began = self.last_trim.lock().await;
        if last_began.is_none_or(|began| began <= asked) {
            *last_began = Some(Instant::now());
            tokio::task::spawn_blocking(move || snapshots.trim_now()).await?;
        }
        Ok(())
    }

    fn trim_now(&self) {
        self.named_layers.lock().retain(|_, layer| layer.strong_count() > 0);
        let (layers, images, fault_handlers) = {
            let mut tracked = self.tracked.lock();
            tracked.layers.retain(|_, layer| layer.strong_count() > 0);
            let layers: Vec<_> = tracked.layers.values().filter_map(Weak::upgrade).collect();
            (layers, alive(&mut tracked.images), alive(&mut tracked.fault_handlers))
        };

        let mut used = HashMap::<u64, RangeSet<Page>>::new();
        let mut count = |extents: &Extents| {
            for (range, layer) in extents.iter() {
                used.entry(layer.serial()).or_default().insert(range);
            }
        };
        images.iter().flat_map(|image| [&image.memory, &image.disk]).for_each(&mut count);
        fault_handlers.iter().for_each(|handler| count(&handler.backing()));

        for layer in layers {
            let used = used.remove(&layer.serial()).unwrap_or_default();
            layer.trim(&used);
        }
    }
}

pub(super) fn alive<T>(tracked: &mut Vec<Weak<T>>) -> Vec<Arc<T>> {
    tracked.retain(|user| user.strong_count() > 0);
    tracked.iter().filter_map(Weak::upgrade).collect()
}
