//! Turns a raw disk image into a layer, for a guest that boots from no snapshot.

use std::fs::File;
use std::path::Path;
use std::sync::Arc;

use forkyard_snapshot_format::{Chunk, Page, offset_of};
use forkyard_sys::IoContext;

use crate::error::Error;
use crate::image::Extents;
use crate::layer::Layer;
use crate::sparse_file::written_pages;

/// Opens the raw image at `path` as one layer. Its holes are left out, and so read as zeros.
pub fn import(path: &Path, pages: Page) -> Result<Extents, Error> {
    let image = File::open(path).context("open the boot disk")?;
    if image.metadata().context("open the boot disk")?.len() != offset_of(pages) {
        return Err(Error::Misuse("the boot disk is not the size of the VM's disk"));
    }
    let ranges = written_pages(&image, pages).context("scan the boot disk")?;
    let layer = Arc::new(Layer::imported(image, ranges.iter().cloned().flat_map(Chunk::covering)));
    Ok(ranges.into_iter().map(|range| (range, layer.clone())).collect())
}
