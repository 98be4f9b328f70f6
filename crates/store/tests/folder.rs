//! Layers and manifests in a folder store, read through the host cache.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use forkyard_model::{ClusterId, LayerId, Object, Shape, SnapshotId};
use forkyard_snapshot_format::{CHUNK_BYTES, Chunk, Frame, LayerRef, Manifest, Mask, Pages};
use forkyard_store::{
    Batch, Cache, Error, Location, Name, NeededObjects, Store, StoredLayer, audit,
};
use futures::{TryStreamExt, stream};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use tempfile::TempDir;

const ROOMY: u64 = 1 << 30;

struct Host {
    dir: TempDir,
    store: Store,
    cache: Arc<Cache>,
}

impl Host {
    fn new(cache_bytes: u64) -> Result<Self> {
        let dir = TempDir::new()?;
        let store = Store::open(&Location::Folder(dir.path().join("store")), "region")?;
        let cache = Arc::new(Cache::open(&dir.path().join("cache"), cache_bytes)?);
        Ok(Self { dir, store, cache })
    }

    fn restart(&mut self, cache_bytes: u64) -> Result<()> {
        self.cache = Arc::new(Cache::open(&self.dir.path().join("cache"), cache_bytes)?);
        Ok(())
    }

    async fn upload(&self, part: u8, chunks: Vec<Pages>) -> Result<LayerRef> {
        let count = chunks.len();
        let frames = stream::iter([Ok(Frame::encode_all(chunks)?)]);
        let layer =
            StoredLayer::upload(id(part), count, frames, self.store.clone(), self.cache.clone());
        Ok(layer.await?.reference())
    }

    /// One batch for each request, in the order of their chunks.
    async fn read(
        &self,
        layer: LayerRef,
        chunks: impl IntoIterator<Item = u32>,
    ) -> Result<Vec<Batch>, Error> {
        let layer = StoredLayer::new(layer, self.store.clone(), self.cache.clone());
        let chunks: Vec<_> = chunks.into_iter().map(Chunk).collect();
        let mut batches: Vec<_> = layer.read(&chunks).await?.try_collect().await?;
        batches.retain(|batch| !batch.is_empty());
        batches.sort_by_key(|batch| batch[0].chunk());
        Ok(batches)
    }

    fn object(&self, part: u8) -> PathBuf {
        self.dir.path().join(format!("store/region/layers/{}", id(part)))
    }

    fn cache_bytes(&self) -> Result<u64> {
        let files = fs::read_dir(self.dir.path().join("cache"))?;
        files.map(|file| Ok(file?.metadata()?.blocks() * 512)).sum()
    }
}

fn id(part: u8) -> LayerId {
    LayerId { snapshot: SnapshotId([1; 16]), part }
}

/// Chunks that do not compress.
fn noise(chunks: impl IntoIterator<Item = u32>) -> Vec<Pages> {
    let gather = |chunk| {
        let Ok(pages) = Pages::gather(Chunk(chunk), Mask(!0), |page, buffer| {
            StdRng::seed_from_u64(page.into()).fill_bytes(buffer);
            Ok::<_, std::convert::Infallible>(())
        });
        pages
    };
    chunks.into_iter().map(gather).collect()
}

#[tokio::test]
async fn neighbouring_frames_are_one_request_of_at_most_a_mebibyte() -> Result<()> {
    let host = Host::new(ROOMY)?;
    let layer = host.upload(0, noise([90, 70].into_iter().chain(0..40))).await?;
    let batches = host.read(layer, [5, 0, 70, 4, 90]).await?;
    assert!(batches == [noise([4, 5]), noise([90, 70, 0])]);
    let batches = host.read(layer, 0..40).await?;
    assert!(batches == [noise(0..15), noise(15..30), noise(30..40)]);
    Ok(())
}

#[tokio::test]
async fn a_layer_of_several_parts_reads_back_and_can_be_imported() -> Result<()> {
    let host = Host::new(0)?;
    let other = Host::new(0)?;
    let layer = host.upload(7, noise(0..300)).await?;
    host.store.put_manifest(&manifest(layer)).await?;
    let new_id = SnapshotId([2; 16]);
    let imported = other.store.import(&host.store, layer.id.snapshot, new_id).await?;
    let mut renamed = layer;
    renamed.id = LayerId { snapshot: new_id, part: 0 };
    assert_eq!(imported, manifest(renamed));
    assert_eq!(other.store.manifest(new_id).await?, imported);
    assert!(other.read(renamed, 0..300).await?.concat() == noise(0..300));
    assert_eq!(other.cache_bytes()?, 0);
    Ok(())
}

#[tokio::test]
async fn zeros_are_not_stored() -> Result<()> {
    let host = Host::new(ROOMY)?;
    let zeros = |chunk| Pages::gather(Chunk(chunk), Mask(!0), |_, _| anyhow::Ok(()));
    let chunks = (0..100).map(zeros).collect::<Result<Vec<_>>>()?;
    let layer = host.upload(0, chunks.clone()).await?;
    assert_eq!(fs::read(host.object(0))?, b"\x01FYL\x01");
    assert!(host.read(layer, 0..100).await? == [chunks]);
    Ok(())
}

#[tokio::test]
async fn what_was_read_once_needs_no_store_even_after_a_restart() -> Result<()> {
    let mut host = Host::new(ROOMY)?;
    let layer = host.upload(0, noise(0..8)).await?;
    host.read(layer, 2..6).await?;
    fs::remove_file(host.object(0))?;
    assert!(host.read(layer, 2..6).await? == [noise(2..6)]);
    host.restart(ROOMY)?;
    assert_eq!(host.cache.layers(), [id(0)]);
    assert!(host.read(layer, 3..5).await? == [noise(3..5)]);
    // A hole in the cache's file is not a chunk of zeros.
    assert!(matches!(host.read(layer, [1]).await, Err(Error::Missing { .. })));
    Ok(())
}

#[tokio::test]
async fn the_cache_keeps_its_bound_and_evicts_the_least_recently_used() -> Result<()> {
    let bound = 14 * CHUNK_BYTES as u64;
    let mut host = Host::new(bound)?;
    let favourite = host.upload(0, noise(0..4)).await?;
    for part in 1..8 {
        let layer = host.upload(part, noise(0..4)).await?;
        host.read(favourite, 0..4).await?;
        host.read(layer, 0..4).await?;
        assert!(host.cache_bytes()? <= bound);
    }
    assert_eq!(host.cache.layers(), [id(7), id(0), id(6)]);

    host.restart(bound / 2)?;
    assert_eq!(host.cache.layers().len(), 1);
    let larger_than_the_cache = host.upload(8, noise(0..30)).await?;
    for chunk in 0..30 {
        assert!(host.read(larger_than_the_cache, [chunk]).await? == [noise([chunk])]);
        assert!(host.cache_bytes()? <= bound / 2);
    }
    Ok(())
}

#[tokio::test]
async fn a_damaged_cache_is_a_miss_and_mends_itself() -> Result<()> {
    let damages: [fn(&mut Vec<u8>); 4] =
        [|file| file[999] ^= 1, |file| file.truncate(999), |file| file.fill(0), Vec::clear];
    for damage in damages {
        let host = Host::new(ROOMY)?;
        let layer = host.upload(0, noise(0..4)).await?;
        host.read(layer, 0..4).await?;
        let path = host.dir.path().join(format!("cache/{}", id(0)));
        let mut file = fs::read(&path)?;
        damage(&mut file);
        fs::write(&path, file)?;
        assert!(host.read(layer, 0..4).await? == [noise(0..4)]);
        fs::remove_file(host.object(0))?;
        assert!(host.read(layer, 0..4).await? == [noise(0..4)]);
    }
    Ok(())
}

fn manifest(layer: LayerRef) -> Manifest {
    Manifest {
        snapshot: layer.id.snapshot,
        shape: Shape { vcpus: 1, memory_mib: 32, disk_mib: 1 },
        layers: [(layer.id, layer)].into(),
        memory: [(0..64, layer.id)].into_iter().collect(),
        disk: Default::default(),
        working_set: Vec::new(),
        devices: Vec::new(),
    }
}

#[tokio::test]
async fn a_missing_cut_or_damaged_object_names_itself() -> Result<()> {
    let host = Host::new(ROOMY)?;
    let layer = host.upload(0, noise(0..4)).await?;
    host.store.put_manifest(&manifest(layer)).await?;
    let read = async || {
        host.store.manifest(layer.id.snapshot).await?;
        host.read(layer, 0..4).await
    };
    let snapshot = layer.id.snapshot;
    for key in [format!("region/manifests/{snapshot}"), format!("region/layers/{}", layer.id)] {
        let path = host.dir.path().join("store").join(&key);
        let whole = fs::read(&path)?;
        let mut flipped = whole.clone();
        flipped[whole.len() / 2] ^= 1;
        for object in [&[], &whole[..50], &whole[..whole.len() - 1], &flipped] {
            fs::write(&path, object)?;
            let error = read().await.unwrap_err();
            assert_eq!(error.to_string(), format!("object {key} in the store is damaged"));
            assert!(!error.is_transient());
        }
        fs::remove_file(&path)?;
        let error = read().await.unwrap_err();
        assert_eq!(error.to_string(), format!("object {key} is missing from the store"));
        fs::write(&path, whole)?;
    }
    assert!(read().await? == [noise(0..4)]);
    Ok(())
}

#[tokio::test]
async fn an_upload_whose_source_fails_leaves_no_object() -> Result<()> {
    let host = Host::new(ROOMY)?;
    let frames = [Ok(Frame::encode_all(noise(0..300))?), Err(Error::Source("lost".into()))];
    let upload =
        StoredLayer::upload(id(0), 1000, stream::iter(frames), host.store, host.cache).await;
    assert!(matches!(upload, Err(Error::Source(_))));
    assert_eq!(fs::read_dir(host.dir.path().join("store/region/layers"))?.count(), 0);
    Ok(())
}

#[tokio::test]
async fn evicted_layers_give_their_space_back_and_are_fetched_again() -> Result<()> {
    let host = Host::new(ROOMY)?;
    let mut layers = Vec::new();
    for part in 0..3 {
        layers.push(host.upload(part, noise(0..4)).await?);
        host.read(layers[usize::from(part)], 0..4).await?;
    }
    let all = host.cache_bytes()?;
    host.cache.evict(&[id(1), id(9)]);
    assert_eq!(host.cache.layers(), [id(2), id(0)]);
    assert!(host.cache_bytes()? < all);
    host.cache.shrink();
    assert_eq!((host.cache.layers(), host.cache_bytes()?), (vec![], 0));
    assert!(host.read(layers[1], 0..4).await? == [noise(0..4)]);
    Ok(())
}

#[tokio::test]
async fn only_names_that_the_store_would_write_are_understood() -> Result<()> {
    let host = Host::new(ROOMY)?;
    let layer = host.upload(0, noise(0..1)).await?;
    host.store.put_manifest(&manifest(layer)).await?;
    let root = host.dir.path().join("store");
    let hex = "AB".repeat(16);
    let strangers = [
        format!("region/layers/{}-01", id(0).snapshot),
        format!("region/manifests/{hex}"),
        format!("region/newer/{}", id(0)),
    ];
    for key in strangers.iter().chain([&format!("region-2/layers/{}", id(0))]) {
        fs::create_dir_all(root.join(key).with_file_name(""))?;
        fs::write(root.join(key), "x")?;
    }
    let mut listed: Vec<_> = host.store.list().try_collect().await?;
    listed.sort_by(|a, b| a.key.cmp(&b.key));
    let known: Vec<_> = listed.iter().filter_map(|found| found.name).collect();
    assert_eq!(known, [Name::Layer(id(0)), Name::Manifest(id(0).snapshot)]);
    assert_eq!(listed[0].bytes, layer.usage().stored_bytes);

    host.store.delete(&known).await?;
    host.store.delete(&known).await?;
    let mut left: Vec<_> = host.store.list().map_ok(|found| found.key).try_collect().await?;
    left.sort();
    assert_eq!(left, strangers);
    Ok(())
}

#[tokio::test]
async fn the_files_of_killed_uploads_are_cleared_once_they_are_stale() -> Result<()> {
    let host = Host::new(ROOMY)?;
    host.upload(0, noise(0..1)).await?;
    let layers = host.object(0).with_file_name("");
    let cutoff = SystemTime::now() - Duration::from_secs(60);
    let [stale, fresh] = [1, 2].map(|part| format!("{}#1", id(part)));
    for name in [&stale, "notes#1", &id(0).to_string()] {
        fs::File::create(layers.join(name))?.set_modified(cutoff - Duration::from_secs(1))?;
    }
    fs::write(layers.join(fresh), "x")?;
    assert_eq!(host.store.clear_uploads(cutoff).await?, 1);
    assert!(!layers.join(stale).exists());
    assert_eq!(fs::read_dir(layers)?.count(), 3);
    Ok(())
}

#[tokio::test]
async fn a_store_that_is_open_already_finds_what_its_region_then_inherits() -> Result<()> {
    let mut host = Host::new(0)?;
    let [oldest, older] = [1, 2].map(|n| ClusterId([n; 16]));
    let own = host.store.clone();
    host.store = own.of(oldest);
    let layer = host.upload(0, noise(0..4)).await?;
    own.of(older).put_manifest(&manifest(layer)).await?;
    host.store = own;
    assert!(matches!(host.read(layer, 0..4).await, Err(Error::Missing { .. })));

    host.store.put_ancestors(&[older, oldest]).await?;
    assert_eq!(host.store.manifest(layer.id.snapshot).await?, manifest(layer));
    assert!(host.read(layer, 0..4).await? == [noise(0..4)]);
    assert!(matches!(host.store.manifest(SnapshotId([9; 16])).await, Err(Error::Missing { .. })));

    let list = host.dir.path().join("store/region/ancestors");
    fs::write(&list, include_bytes!("fixtures/v1.ancestors"))?;
    assert_eq!(host.store.ancestors().await?, [older, oldest]);
    // The store remembers where it found the objects.
    fs::remove_file(list)?;
    assert!(host.read(layer, 0..4).await? == [noise(0..4)]);
    Ok(())
}

#[tokio::test]
async fn an_audit_names_each_damaged_snapshot_and_each_orphan() -> Result<()> {
    let mut host = Host::new(0)?;
    let cluster = ClusterId([7; 16]);
    host.store = host.store.of(cluster);
    let root = host.dir.path().join(format!("store/{cluster}"));
    let [whole, flipped, shared, headless, unlisted, deleted, held, pinned, orphan] =
        std::array::from_fn(|n| SnapshotId([n as u8 + 10; 16]));
    let mut durable = Vec::new();
    for (part, snapshot) in (0..).zip([whole, flipped, headless, unlisted, deleted]) {
        let layer = host.upload(part, noise(0..40)).await?;
        let mut manifest = Manifest { snapshot, ..manifest(layer) };
        manifest.shape.memory_mib = 3;
        host.store.put_manifest(&manifest).await?;
        durable.push((snapshot, snapshot, vec![layer.usage()]));
    }
    durable.push((shared, flipped, durable[1].2.clone()));
    durable[3].2[0].stored_bytes += 1;
    let path = root.join(Name::Layer(id(1)).to_string());
    let mut bytes = fs::read(&path)?;
    bytes[39 * CHUNK_BYTES + 9999] ^= 1;
    fs::write(path, bytes)?;
    host.store.delete(&[headless, deleted].map(Name::Manifest)).await?;
    for snapshot in [held, pinned, orphan] {
        fs::write(root.join(Name::Manifest(snapshot).to_string()), "x")?;
    }
    fs::write(root.join("notes"), "x")?;

    let calls = std::cell::Cell::new(0);
    let needs = || async {
        let mut durable = durable.clone();
        if calls.replace(calls.get() + 1) == 2 {
            durable.retain(|(id, ..)| *id != deleted);
        }
        let pinned = vec![Object::Manifest(pinned)];
        let held = vec![held];
        Ok::<_, Error>(NeededObjects {
            cluster,
            ancestors: vec![],
            blobs: vec![],
            durable,
            pinned,
            held,
        })
    };
    let found =
        audit(&Location::Folder(host.dir.path().join("store")), Arc::default(), needs).await?;
    assert_eq!((found.snapshots, found.layers), (6, 1));
    let expected = [
        (flipped, "checksum"),
        (shared, "checksum"),
        (headless, "missing"),
        (unlisted, "disagree"),
    ];
    assert_eq!(found.damaged.len(), expected.len(), "{found:?}");
    for ((id, cause), (snapshot, word)) in found.damaged.iter().zip(expected) {
        assert!(*id == snapshot && cause.contains(word), "{id}: {cause}");
    }
    let orphans: Vec<_> = found.orphans.iter().map(|orphan| orphan.name).collect();
    assert_eq!(orphans, [Some(Name::Manifest(orphan)), None]);
    Ok(())
}
