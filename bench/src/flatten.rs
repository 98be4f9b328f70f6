//! Writes a stored snapshot as plain files, so that a bare VMM can load the very same guest.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::pin::pin;
use std::sync::Arc;

use anyhow::Result;
use forkyard_encryption::Keys;
use forkyard_model::SnapshotId;
use forkyard_snapshot_format::{offset_of, pages_in};
use forkyard_store::{Cache, Keyring, Location, Store, StoredLayer};
use futures::TryStreamExt;

/// `store` must be in the folder of a `forkyard dev`, because the keys are read from beside it.
pub async fn run(store: PathBuf, cluster: &str, snapshot: SnapshotId, into: &Path) -> Result<()> {
    let keys = Keys::load(&store.with_file_name("certs").join(Keys::FILE))?;
    let keyring = Arc::new(Keyring::new(keys.for_objects(), None));
    let store = Store::open(&Location::Folder(store), cluster)?.with_keyring(keyring);
    let no_cache = Arc::new(Cache::open(into, 0)?);
    let manifest = store.manifest(snapshot).await?;
    for (name, extents, mib) in [
        ("memory", &manifest.memory, manifest.shape.memory_mib),
        ("disk", &manifest.disk, manifest.shape.disk_mib),
    ] {
        let file = File::create(into.join(name))?;
        file.set_len(offset_of(pages_in(mib)))?;
        for (id, wanted) in extents.chunks(0..pages_in(mib)) {
            let layer = StoredLayer::new(manifest.layers[id], store.clone(), no_cache.clone());
            let chunks: Vec<_> = wanted.keys().copied().collect();
            let mut batches = pin!(layer.read(&chunks).await?);
            while let Some(batch) = batches.try_next().await? {
                for (page, bytes) in batch.iter().flat_map(|it| it.runs(wanted[&it.chunk()])) {
                    file.write_all_at(bytes, offset_of(page))?;
                }
            }
        }
        // Without a sync, the file's write-back would slow a later sample.
        file.sync_all()?;
    }
    Ok(fs::write(into.join("devices"), manifest.devices)?)
}
