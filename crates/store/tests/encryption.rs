//! Encrypted objects in a folder store.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Result;
use forkyard_model::KeyClass::{Control, Data};
use forkyard_model::{
    Blob, BlobId, ClusterId, Encryption, KeyClass, LayerId, ObjectKey, SealingKeyId, Shape,
    SnapshotId,
};
use forkyard_snapshot_format::{Chunk, FormatError, Frame, LayerRef, Manifest, Mask, Pages};
use forkyard_store::{Cache, Error, Keyring, Location, Name, Store, StoredLayer};
use futures::{TryStreamExt, stream};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use tempfile::TempDir;

const REGION: ClusterId = ClusterId([7; 16]);
const SNAPSHOT: SnapshotId = SnapshotId([1; 16]);
const LAYER: LayerId = LayerId { snapshot: SNAPSHOT, part: 0 };
const TEXT: &[u8] = b"A file in a volume.\n";
const BLOB: Blob = Blob { id: BlobId([2; 16]), bytes: TEXT.len() as u64 };
const NAMES: [Name; 4] =
    [Name::Layer(LAYER), Name::Manifest(SNAPSHOT), Name::Blob(BLOB.id), Name::Ancestors];
const BOTH: &[KeyClass] = &[Data, Control];

fn id(key: u8) -> SealingKeyId {
    SealingKeyId([key; 4])
}

fn using(key: u8) -> Option<Encryption> {
    Some(Encryption { key: id(key), has_plaintext: false })
}

/// A node's view of the store in `dir`.
fn node(dir: &Path, keys: &[u8], classes: &[KeyClass], region: Option<Encryption>) -> Store {
    let key = |key, class| ObjectKey { id: id(key), class, secret: [key + class as u8 * 100; 32] };
    let keys = keys.iter().flat_map(|&it| classes.iter().map(move |&class| key(it, class)));
    let store = Store::open(&Location::Folder(dir.into()), &REGION.to_string()).expect("a store");
    store.with_keyring(Keyring::new(keys.collect(), region).into())
}

fn path(dir: &TempDir, name: Name) -> PathBuf {
    dir.path().join(format!("{REGION}/{name}"))
}

/// Chunks that do not compress. Each has one page, or all sixteen if there are many chunks.
fn noise(chunks: u32) -> Vec<Pages> {
    let gather = |chunk| {
        let mask = Mask(if chunks > 100 { !0 } else { 1 });
        let Ok(pages) = Pages::gather(Chunk(chunk), mask, |page, buffer| {
            StdRng::seed_from_u64(page.into()).fill_bytes(buffer);
            Ok::<_, std::convert::Infallible>(())
        });
        pages
    };
    (0..chunks).map(gather).collect()
}

fn no_cache() -> Result<Arc<Cache>> {
    Ok(Cache::open(TempDir::new()?.path(), 0)?.into())
}

async fn upload(store: &Store, pages: Vec<Pages>) -> Result<LayerRef> {
    let count = pages.len();
    let frames = stream::iter([Ok(Frame::encode_all(pages)?)]);
    Ok(StoredLayer::upload(LAYER, count, frames, store.clone(), no_cache()?).await?.reference())
}

/// Writes each of `NAMES`.
async fn fill(store: &Store, pages: Vec<Pages>) -> Result<Manifest> {
    let count = pages.len() as u32;
    let layer = upload(store, pages).await?;
    let manifest = Manifest {
        snapshot: SNAPSHOT,
        shape: Shape { vcpus: 1, memory_mib: 32, disk_mib: 1 },
        layers: [(LAYER, layer)].into(),
        memory: [(0..count * 16, LAYER)].into_iter().collect(),
        disk: Default::default(),
        working_set: Vec::new(),
        devices: b"the devices".to_vec(),
    };
    store.put_manifest(&manifest).await?;
    store.put_blob(BLOB.id, TEXT).await?;
    store.put_ancestors(&[ClusterId([8; 16])]).await?;
    Ok(manifest)
}

async fn pages(layer: &StoredLayer) -> Result<Vec<Pages>, Error> {
    let chunks: Vec<_> = (0..layer.reference().frames()).map(Chunk).collect();
    let mut pages = layer.read(&chunks).await?.try_concat().await?;
    pages.sort_by_key(Pages::chunk);
    Ok(pages)
}

async fn file(store: &Store, blob: Blob) -> Result<Vec<u8>, Error> {
    store.read_blob(blob, 0..blob.bytes).map_ok(Vec::from).try_concat().await
}

/// Reads all that `fill` wrote, and returns the layer's pages.
async fn read_all(store: &Store) -> Result<Vec<Pages>> {
    assert_eq!(file(store, BLOB).await?, TEXT);
    assert_eq!(store.ancestors().await?, [ClusterId([8; 16])]);
    let manifest = store.manifest(SNAPSHOT).await?;
    assert_eq!(manifest.devices, b"the devices");
    Ok(pages(&StoredLayer::new(manifest.layers[&LAYER], store.clone(), no_cache()?)).await?)
}

fn cause<T>(outcome: Result<T, Error>) -> Option<FormatError> {
    match outcome {
        Err(Error::Damaged { source, .. }) => Some(source),
        _ => None,
    }
}

fn has(haystack: &[u8], needle: &[u8]) -> bool {
    haystack.windows(needle.len()).any(|it| it == needle)
}

#[tokio::test]
async fn nothing_is_plain_in_the_store_or_the_cache_and_each_write_differs() -> Result<()> {
    let dir = TempDir::new()?;
    let mut page = [0; 64];
    StdRng::seed_from_u64(0).fill_bytes(&mut page);
    for (region, is_plain) in [(None, true), (using(1), false)] {
        let store = node(dir.path(), &[1], BOTH, region);
        let cached = TempDir::new()?;
        let manifest = fill(&store, noise(3)).await?;
        let first = NAMES.map(|name| fs::read(path(&dir, name)).expect("an object"));
        assert_eq!(fill(&store, noise(3)).await?, manifest);
        for (name, first) in NAMES.into_iter().zip(&first) {
            assert_eq!(fs::read(path(&dir, name))? == *first, is_plain, "{name}");
            assert_eq!(has(first, b"\x28\xb5\x2f\xfd") || has(first, TEXT), is_plain, "{name}");
        }

        let cache = Arc::new(Cache::open(cached.path(), 1 << 20)?);
        let layer = || StoredLayer::new(manifest.layers[&LAYER], store.clone(), cache.clone());
        assert!(pages(&layer()).await? == noise(3));
        fs::remove_file(path(&dir, NAMES[0]))?;
        assert!(pages(&layer()).await? == noise(3));
        assert_eq!(has(&fs::read(cached.path().join(LAYER.to_string()))?, &page), is_plain);
    }
    Ok(())
}

#[tokio::test]
async fn an_object_opens_only_whole_in_its_place_and_with_its_key() -> Result<()> {
    let dir = TempDir::new()?;
    let store = node(dir.path(), &[1], BOTH, using(1));
    let layer = fill(&store, noise(2)).await?.layers[&LAYER];
    let snapshot = SnapshotId([3; 16]);
    let blob = Blob { id: BlobId([3; 16]), ..BLOB };
    let mut moved = layer;
    moved.id.part = 1;
    let copies = [Name::Layer(moved.id), Name::Manifest(snapshot), Name::Blob(blob.id)];
    for (name, copy) in NAMES.into_iter().zip(copies) {
        fs::copy(path(&dir, name), path(&dir, copy))?;
    }
    let moved = StoredLayer::new(moved, store.clone(), no_cache()?);
    assert_eq!(cause(pages(&moved).await), Some(FormatError::Checksum));
    assert_eq!(cause(store.manifest(snapshot).await), Some(FormatError::Checksum));
    assert_eq!(cause(file(&store, blob).await), Some(FormatError::Checksum));

    for name in NAMES {
        let whole = fs::read(path(&dir, name))?;
        for at in [4, 8, 20, whole.len() - 20, whole.len() - 1] {
            let mut flipped = whole.clone();
            flipped[at] ^= 1;
            fs::write(path(&dir, name), flipped)?;
            assert!(read_all(&store).await.is_err(), "{name} at {at}");
        }
        fs::write(path(&dir, name), whole)?;
    }

    let control = node(dir.path(), &[1], &[Control], using(1));
    assert_eq!(cause(control.manifest(SNAPSHOT).await), Some(FormatError::Key(id(1))));
    assert_eq!(cause(file(&control, BLOB).await), Some(FormatError::Key(id(1))));
    control.put_story_cursor(7).await?;
    assert_eq!((control.story_cursor().await?, store.story_cursor().await?), (7, 7));
    assert!(
        fs::read(dir.path().join(format!("stories/{REGION}/bookmark")))?.starts_with(b"\x02FYC")
    );
    Ok(())
}

#[tokio::test]
async fn a_node_without_the_regions_key_writes_nothing() -> Result<()> {
    let dir = TempDir::new()?;
    let store = node(dir.path(), &[2], BOTH, using(1));
    let refusals = [
        upload(&store, noise(1)).await.unwrap_err().downcast()?,
        store.put_blob(BLOB.id, TEXT).await.unwrap_err(),
        store.put_ancestors(&[]).await.unwrap_err(),
        store.put_story_cursor(1).await.unwrap_err(),
    ];
    assert!(refusals.iter().all(|it| matches!(it, Error::LacksKey(key) if *key == id(1))));
    assert_eq!(fs::read_dir(dir.path())?.count(), 0);
    Ok(())
}

#[tokio::test]
async fn plaintext_opens_only_in_a_region_that_once_wrote_it() -> Result<()> {
    let dir = TempDir::new()?;
    fill(&node(dir.path(), &[], BOTH, None), noise(2)).await?;
    let always = node(dir.path(), &[1], BOTH, using(1));
    assert_eq!(cause(always.manifest(SNAPSHOT).await), Some(FormatError::NotEncrypted));
    assert_eq!(cause(file(&always, BLOB).await), Some(FormatError::NotEncrypted));

    let upgraded = Some(Encryption { key: id(1), has_plaintext: true });
    let upgraded = node(dir.path(), &[1], BOTH, upgraded);
    assert!(read_all(&upgraded).await? == noise(2));
    assert_eq!(upgraded.rekey(&[REGION]).await?, 3);
    assert_eq!(upgraded.key_counts(&[REGION]).await?, [(None, 1), (Some(id(1)), 3)].into());
    assert!(read_all(&always).await? == noise(2));
    Ok(())
}

#[tokio::test]
async fn a_layer_that_began_unencrypted_is_repeated_so() -> Result<()> {
    let dir = TempDir::new()?;
    let store = node(dir.path(), &[1], BOTH, None);
    let failing = stream::iter([Err(Error::Source("no".into()))]);
    assert!(StoredLayer::upload(LAYER, 1, failing, store.clone(), no_cache()?).await.is_err());
    store.keyring().follow(using(1));
    assert!(!upload(&store, noise(1)).await?.is_encrypted());
    Ok(())
}

#[tokio::test]
async fn a_template_is_encrypted_as_it_is_imported() -> Result<()> {
    let source = TempDir::new()?;
    let dir = TempDir::new()?;
    let source = node(source.path(), &[], BOTH, None);
    let store = node(dir.path(), &[1], BOTH, using(1));
    fill(&source, noise(3)).await?;
    let copy = store.import(&source, SNAPSHOT, SNAPSHOT).await?;
    assert_eq!(store.key_counts(&[REGION]).await?, [(Some(id(1)), 2)].into());
    assert!(pages(&StoredLayer::new(copy.layers[&LAYER], store, no_cache()?)).await? == noise(3));
    Ok(())
}

#[tokio::test]
async fn an_old_key_can_go_once_no_object_is_under_it() -> Result<()> {
    let dir = TempDir::new()?;
    let both = [1, 2];
    let new = [2];
    let [both, new] = [&both[..], &new].map(|keys| node(dir.path(), keys, BOTH, using(2)));
    // The layer is more than one read of a rewrite.
    let layer = fill(&node(dir.path(), &[1], BOTH, using(1)), noise(270)).await?.layers[&LAYER];
    let long = vec![9; (512 << 10) + 1];
    let long_blob =
        node(dir.path(), &[1], BOTH, using(1)).put_blob(BlobId([4; 16]), &long[..]).await?;
    let running = StoredLayer::new(layer, both.clone(), no_cache()?);
    running.read(&[Chunk(0)]).await?.try_concat().await?;
    assert_eq!(both.key_counts(&[REGION]).await?, [(Some(id(1)), 5)].into());
    assert_eq!(cause(new.manifest(SNAPSHOT).await), Some(FormatError::Key(id(1))));
    assert_eq!(cause(new.rekey(&[REGION]).await), Some(FormatError::Key(id(1))));

    assert_eq!((both.rekey(&[REGION]).await?, both.rekey(&[REGION]).await?), (5, 0));
    assert_eq!(new.key_counts(&[REGION]).await?, [(Some(id(2)), 5)].into());
    assert!(read_all(&new).await? == noise(270) && pages(&running).await? == noise(270));
    assert!(file(&new, long_blob).await? == long);
    Ok(())
}

#[tokio::test]
async fn version_2_opens_from_its_fixtures() -> Result<()> {
    let dir = TempDir::new()?;
    let store = node(dir.path(), &[1], BOTH, using(1));
    let nines = Pages::gather(Chunk(0), Mask(2), |_, page| {
        page.fill(9);
        anyhow::Ok(())
    })?;
    fill(&store, vec![nines.clone()]).await?;
    node(dir.path(), &[1], &[Control], using(1)).put_ancestors(&[ClusterId([8; 16])]).await?;
    for (name, fixture) in NAMES.into_iter().zip(["layer", "manifest", "blob", "ancestors"]) {
        let fixture = format!("{}/tests/fixtures/v2.{fixture}", env!("CARGO_MANIFEST_DIR"));
        let fixture = fs::read(fixture)?;
        let written = fs::read(path(&dir, name))?;
        assert_eq!(fixture[..8], written[..8], "{name}");
        fs::write(path(&dir, name), fixture)?;
    }
    assert!(read_all(&store).await? == [nines]);
    Ok(())
}
