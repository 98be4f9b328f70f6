//! A store that errs, throttles, stalls or answers short is asked again, and is not called damaged.

use std::sync::Arc;

use anyhow::Result;
use forkyard_model::{LayerId, Shape, SnapshotId};
use forkyard_snapshot_format::{Chunk, Frame, Manifest, Mask, Pages};
use forkyard_store::{Cache, Error, Name, Store, StoredLayer};
use futures::future::try_join_all;
use futures::{TryStreamExt, stream};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use tempfile::TempDir;

use crate::proxy::Fault::{self, *};
use crate::proxy::Proxy;
use crate::{SECRET, client, location, with_garage};

const ID: LayerId = LayerId { snapshot: SnapshotId([1; 16]), part: 0 };
const ERRORS: [Fault; 4] = [Status(503), Status(429), Status(500), Hangup];

/// A region of its own, behind a proxy of its own.
struct Region {
    proxy: Proxy,
    store: Store,
    /// This cache keeps nothing, so every read is a request.
    cache: Arc<Cache>,
    _dir: TempDir,
}

impl Region {
    async fn new(garage: &str, name: &str) -> Result<Self> {
        let proxy = Proxy::start(garage).await?;
        let dir = TempDir::new()?;
        let store = Store::open(&location(&proxy.endpoint)?, name)?;
        Ok(Self { proxy, store, cache: Arc::new(Cache::open(dir.path(), 0)?), _dir: dir })
    }

    async fn upload(&self, chunks: u32) -> Result<Manifest> {
        let frames = stream::iter([Ok(Frame::encode_all(noise(chunks))?)]);
        let layer = StoredLayer::upload(
            ID,
            chunks as usize,
            frames,
            self.store.clone(),
            self.cache.clone(),
        )
        .await?;
        let manifest = Manifest {
            snapshot: ID.snapshot,
            shape: Shape { vcpus: 1, memory_mib: 32, disk_mib: 1 },
            layers: [(ID, layer.reference())].into(),
            memory: [(0..chunks * 16, ID)].into_iter().collect(),
            disk: Default::default(),
            working_set: Vec::new(),
            devices: Vec::new(),
        };
        self.store.put_manifest(&manifest).await?;
        Ok(manifest)
    }

    fn layer(&self, manifest: &Manifest) -> StoredLayer {
        StoredLayer::new(manifest.layers[&ID], self.store.clone(), self.cache.clone())
    }
}

async fn read(layer: &StoredLayer, chunks: u32) -> Result<Vec<Pages>, Error> {
    let chunks: Vec<_> = (0..chunks).map(Chunk).collect();
    let mut pages = layer.read(&chunks).await?.try_concat().await?;
    pages.sort_by_key(Pages::chunk);
    Ok(pages)
}

fn noise(chunks: u32) -> Vec<Pages> {
    let gather = |chunk| {
        let Ok(pages) = Pages::gather(Chunk(chunk), Mask(!0), |page, buffer| {
            StdRng::seed_from_u64(page.into()).fill_bytes(buffer);
            Ok::<_, std::convert::Infallible>(())
        });
        pages
    };
    (0..chunks).map(gather).collect()
}

#[test]
fn every_request_outlasts_a_passing_fault() -> Result<()> {
    with_garage(SECRET, async |garage| {
        location(garage)?.prepare().await?;
        // Twice the same wrong length is still no damage.
        let injected = [&[Cut][..], &[Short, Short], &[FlipBit], &[Stall], &[StallInBody], &ERRORS];
        let reads =
            [false, true].into_iter().flat_map(|whole| injected.map(|faults| (whole, faults)));
        let reads = reads.enumerate().map(async |(n, (whole, faults))| {
            let region = Region::new(garage, &format!("read-{n}")).await?;
            let manifest = region.upload(8).await?;
            let layer = region.layer(&manifest);
            // With the index in hand, the next read is too large to be hedged.
            read(&layer, 0).await?;
            region.proxy.inject("GET", faults);
            if whole {
                assert_eq!(region.store.manifest(ID.snapshot).await?, manifest);
            } else {
                assert!(read(&layer, 8).await? == noise(8));
            }
            anyhow::Ok(region.proxy.unused_faults())
        });
        let writes =
            [(8, &ERRORS[..]), (1, &[Stall]), (260, &ERRORS)].map(async |(chunks, faults)| {
                let region = Region::new(garage, &format!("write-{chunks}")).await?;
                region.proxy.inject("PUT", faults);
                region.proxy.inject("POST", &[Status(503)]);
                let manifest = region.upload(chunks).await?;
                assert!(read(&region.layer(&manifest), chunks).await? == noise(chunks));

                region.proxy.inject("GET", &ERRORS);
                let objects = [Name::Layer(ID), Name::Manifest(ID.snapshot)];
                let list =
                    || region.store.list().map_ok(|found| found.name).try_collect::<Vec<_>>();
                assert_eq!(list().await?, objects.map(Some));
                region.proxy.inject("POST", &ERRORS[2..]);
                region.store.delete(&objects).await?;
                assert_eq!(list().await?, []);
                anyhow::Ok(region.proxy.unused_faults())
            });
        let (reads, writes) = tokio::try_join!(try_join_all(reads), try_join_all(writes))?;
        assert_eq!((reads, writes), (vec![0; 12], vec![0; 3]), "faults that never fired");
        Ok(())
    })
}

#[test]
fn a_lasting_fault_is_an_outage_and_only_a_bad_object_is_damage() -> Result<()> {
    with_garage(SECRET, async |garage| {
        location(garage)?.prepare().await?;
        let outages = [Short, Cut, Status(503)].map(async |fault| {
            let region = Region::new(garage, &format!("{fault:?}")).await?;
            let layer = region.layer(&region.upload(8).await?);
            region.proxy.inject("GET", &[fault; 200]);
            let (pages, manifest) =
                tokio::join!(read(&layer, 8), region.store.manifest(ID.snapshot));
            for error in [pages.map(drop).unwrap_err(), manifest.unwrap_err()] {
                assert!(error.is_transient(), "{fault:?}: {error:?}");
            }
            anyhow::Ok(())
        });
        try_join_all(outages).await?;

        let region = Region::new(garage, "bad").await?;
        let s3 = client(garage);
        let manifest = region.upload(8).await?;
        for object in [Name::Layer(ID), Name::Manifest(ID.snapshot)] {
            let key = format!("prefix/bad/{object}");
            let whole = s3.get_object().bucket("bucket").key(&key).send().await?;
            let whole = whole.body.collect().await?.to_vec();
            let mut flipped = whole.clone();
            flipped[whole.len() / 2] ^= 1;
            for bad in [whole[..50].to_vec(), whole[..whole.len() - 1].to_vec(), flipped] {
                s3.put_object().bucket("bucket").key(&key).body(bad.into()).send().await?;
                let error = match object {
                    Name::Layer(_) => read(&region.layer(&manifest), 8).await.map(drop),
                    _ => region.store.manifest(ID.snapshot).await.map(drop),
                };
                assert!(matches!(error, Err(Error::Damaged { .. })), "{object}: {error:?}");
            }
        }
        Ok(())
    })
}
