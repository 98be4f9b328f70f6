//! Reads bytes through the extents of an image.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use forkyard_snapshot_format::{Chunk, Mask, PAGE_BYTES, Page, Pages};
use parking_lot::Mutex;

use super::Extents;
use crate::error::Error;
use crate::layer::Layer;

/// A read that has the pages which are on this host, and has yet to fetch the rest. It has two
/// steps so that a caller can keep a lock through the first, and need not wait at all if every page
/// is local.
pub struct PendingRead {
    first: Page,
    bytes: Vec<u8>,
    remote: BTreeMap<Arc<Layer>, BTreeMap<Chunk, Mask>>,
}

impl PendingRead {
    pub fn start(extents: &Extents, range: Range<Page>) -> Result<Self, Error> {
        let first = range.start;
        let mut bytes = vec![0; range.len() * PAGE_BYTES];
        let mut remote = BTreeMap::<_, BTreeMap<_, _>>::new();
        for (layer, chunks) in extents.chunks(range) {
            for (chunk, wanted) in chunks {
                match layer.with_chunk(chunk, wanted, |mut locked| locked.read(wanted))? {
                    Some(pages) => place(&mut bytes, first, &pages, wanted),
                    None => drop(remote.entry(layer.clone()).or_default().insert(chunk, wanted)),
                }
            }
        }
        Ok(Self { first, bytes, remote })
    }

    /// Returns the bytes, if this host had them all.
    pub fn done(&self) -> Option<&[u8]> {
        self.remote.is_empty().then_some(&self.bytes)
    }

    pub async fn finish(self) -> Result<Vec<u8>, Error> {
        let bytes = Mutex::new(self.bytes);
        let reads = self.remote.iter().map(async |(layer, wanted)| {
            let chunks: Vec<_> = wanted.keys().copied().collect();
            let accept = |pages: &Pages| {
                let wanted = wanted.get(&pages.chunk()).copied().unwrap_or_default();
                place(&mut bytes.lock(), self.first, pages, wanted);
                Ok(())
            };
            layer.stream(&chunks, accept).await
        });
        futures::future::try_join_all(reads.collect::<Vec<_>>()).await?;
        Ok(bytes.into_inner())
    }
}

fn place(bytes: &mut [u8], first: Page, pages: &Pages, wanted: Mask) {
    for (page, run) in pages.runs(wanted) {
        bytes[(page - first) as usize * PAGE_BYTES..][..run.len()].copy_from_slice(run);
    }
}
