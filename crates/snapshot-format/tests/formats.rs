//! Layers and manifests, through their stored bytes, checked against a plain array of bytes.

use std::collections::BTreeMap;
use std::ops::Range;

use anyhow::{Context, Result};
use forkyard_model::{LayerId, Shape, SnapshotId};
use forkyard_snapshot_format::*;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

const SHAPE: Shape = Shape { vcpus: 1, memory_mib: 1, disk_mib: 1 };
const PAGES: Page = 256;
const BYTES: usize = PAGES as usize * PAGE_BYTES;

#[derive(Debug, Clone, Copy)]
enum Fill {
    Zeros,
    Byte(u8),
    Noise(u8),
    /// Pages of zeros among pages whose last byte alone is set.
    Sparse(u8),
}

impl Fill {
    fn write(self, page: Page, bytes: &mut [u8]) {
        bytes.fill(0);
        match self {
            Self::Zeros => {}
            Self::Byte(byte) => bytes.fill(byte),
            Self::Noise(seed) => {
                blake3::Hasher::new().update(&[seed, page as u8]).finalize_xof().fill(bytes);
            }
            Self::Sparse(bits) => bytes[PAGE_BYTES - 1] = bits >> (page % 8) & 1,
        }
    }
}

type Writes = Vec<(Range<Page>, Fill)>;

fn writes() -> impl Strategy<Value = Writes> {
    let range = (0..PAGES, 1..40u32).prop_map(|(start, count)| start..PAGES.min(start + count));
    let fill = prop_oneof![
        Just(Fill::Zeros),
        any::<u8>().prop_map(Fill::Byte),
        any::<u8>().prop_map(Fill::Noise),
        any::<u8>().prop_map(Fill::Sparse),
    ];
    vec((range, fill), 1..5)
}

/// A lineage of snapshots: what each address space should contain, and what has been stored of
/// them.
struct Lineage {
    /// The expected memory, and then the expected disk.
    plain: [Vec<u8>; 2],
    manifest: Manifest,
    objects: BTreeMap<LayerId, Vec<u8>>,
}

impl Lineage {
    fn new() -> Self {
        let manifest = Manifest {
            snapshot: SnapshotId([0; 16]),
            shape: SHAPE,
            layers: BTreeMap::new(),
            memory: Extents::default(),
            disk: Extents::default(),
            working_set: vec![Chunk(2), Chunk(0)],
            devices: b"devices".to_vec(),
        };
        Self { plain: [vec![0; BYTES], vec![0; BYTES]], manifest, objects: BTreeMap::new() }
    }

    fn capture(&mut self, writes: [Writes; 2]) -> Result<()> {
        let Manifest { snapshot, layers, memory, disk, .. } = &mut self.manifest;
        snapshot.0[15] += 1;
        let spaces = self.plain.iter_mut().zip([memory, disk]).zip(writes);
        for (((plain, extents), writes), part) in spaces.zip(0..) {
            let id = LayerId { snapshot: *snapshot, part };
            for (range, fill) in writes {
                for page in range.clone() {
                    fill.write(page, &mut plain[offset_of(page) as usize..][..PAGE_BYTES]);
                }
                extents.overlay([range], &id);
            }
            let read = |page, buffer: &mut [u8]| {
                buffer.copy_from_slice(&plain[offset_of(page) as usize..][..buffer.len()]);
                anyhow::Ok(())
            };
            // The frames go in backwards, because a reader must not count on their order.
            let chunks = extents.chunks(0..PAGES).remove(&id).unwrap_or_default().into_iter().rev();
            let chunks = chunks.map(|(chunk, mask)| Pages::gather(chunk, mask, read));
            let mut object = LAYER_HEADER.to_vec();
            let mut index = IndexWriter::default();
            for frame in Frame::encode_all(chunks.collect::<Result<Vec<_>>>()?)? {
                object.extend(index.push(frame));
            }
            let (reference, trailer) = index.finish(id);
            object.extend(trailer);
            assert_eq!(reference.usage().stored_bytes, object.len() as u64);
            layers.insert(id, reference);
            self.objects.insert(id, object);
        }
        Ok(())
    }
}

/// As much of the range as the object has, so that the decoders meet the short reads.
fn slice(object: &[u8], range: Range<u64>) -> &[u8] {
    &object[object.len().min(range.start as usize)..object.len().min(range.end as usize)]
}

fn restore(manifest: &[u8], objects: &BTreeMap<LayerId, Vec<u8>>) -> Result<[Vec<u8>; 2]> {
    let manifest = Manifest::decode(manifest)?;
    let mut spaces = [vec![0; BYTES], vec![0; BYTES]];
    for (extents, space) in [&manifest.memory, &manifest.disk].into_iter().zip(&mut spaces) {
        for (id, chunks) in extents.chunks(0..PAGES) {
            let reference = &manifest.layers[id];
            let object = objects.get(id).context("missing")?;
            let index = Index::decode(reference, slice(object, reference.index_range()))?;
            for (chunk, wanted) in chunks {
                let Some(location) = index.location(chunk) else { continue };
                for (page, run) in location.decode(slice(object, location.range()))?.runs(wanted) {
                    space[offset_of(page) as usize..][..run.len()].copy_from_slice(run);
                }
            }
        }
    }
    Ok(spaces)
}

fn config() -> ProptestConfig {
    let mut config = ProptestConfig { failure_persistence: None, ..ProptestConfig::default() };
    if config.rng_seed == RngSeed::Random {
        config.rng_seed = RngSeed::Fixed(1);
    }
    config
}

proptest! {
    #![proptest_config(config())]

    #[test]
    fn every_generation_reads_back_as_it_was_written(history in vec([writes(), writes()], 1..10)) {
        let mut lineage = Lineage::new();
        for writes in history {
            lineage.capture(writes).unwrap();
            let stored = lineage.manifest.encode().unwrap();
            prop_assert_eq!(&Manifest::decode(&stored).unwrap(), &lineage.manifest);
            prop_assert!(restore(&stored, &lineage.objects).unwrap() == lineage.plain);
        }
    }

    #[test]
    fn a_flipped_bit_or_a_cut_in_a_layer_is_an_error(
        writes in [writes(), writes()], at: prop::sample::Index, bit in 0..8u8, cut: bool,
    ) {
        let mut lineage = Lineage::new();
        lineage.capture(writes).unwrap();
        let object = lineage.objects.values_mut().next().unwrap();
        // No reader uses the header: the index carries the version too.
        let at = LAYER_HEADER.len() + at.index(object.len() - LAYER_HEADER.len());
        if cut { object.truncate(at) } else { object[at] ^= 1 << bit }
        let error = restore(&lineage.manifest.encode().unwrap(), &lineage.objects).err();
        prop_assert_eq!(error.and_then(|e| e.downcast().ok()), Some(FormatError::Checksum));
    }

    /// A faulty writer checksums its own mistakes, so these get past the checksum.
    #[test]
    fn a_wrong_body_is_refused_or_stays_in_bounds(
        edits in vec(any::<(prop::sample::Index, u8)>(), 1..3),
    ) {
        let mut body = zstd::decode_all(&MANIFEST_V1[36..]).unwrap();
        for (at, byte) in edits {
            *at.get_mut(&mut body) = byte;
        }
        let body = zstd::bulk::compress(&body, 1).unwrap();
        let object = [&MANIFEST_V1[..4], blake3::hash(&body).as_bytes(), &body].concat();
        if let Ok(Manifest { shape, layers, memory, disk, .. }) = Manifest::decode(&object) {
            for (extents, mib) in [(memory, shape.memory_mib), (disk, shape.disk_mib)] {
                for (range, id) in extents.iter() {
                    prop_assert!(range.end <= pages_in(mib) && layers.contains_key(id));
                }
            }
        }
    }
}

const MANIFEST_V1: &[u8] = include_bytes!("fixtures/v1.manifest");
const LAYERS_V1: [&[u8]; 2] =
    [include_bytes!("fixtures/v1-memory.layer"), include_bytes!("fixtures/v1-disk.layer")];

fn fixture_layers() -> BTreeMap<LayerId, Vec<u8>> {
    let mut snapshot = SnapshotId([0; 16]);
    snapshot.0[15] = 1;
    (0..).map(|part| LayerId { snapshot, part }).zip(LAYERS_V1.map(<[u8]>::to_vec)).collect()
}

#[test]
fn version_1_still_opens() {
    let mut lineage = Lineage::new();
    let memory =
        vec![(3..20, Fill::Byte(7)), (32..48, Fill::Zeros), (250..256, Fill::Sparse(0x54))];
    lineage.capture([memory, vec![(17..18, Fill::Byte(9))]]).unwrap();
    assert!(restore(MANIFEST_V1, &fixture_layers()).unwrap() == lineage.plain);
    // Another release of Zstandard may give frames of other lengths, so `layers` may differ.
    let opened = Manifest::decode(MANIFEST_V1).unwrap();
    assert_eq!(opened, Manifest { layers: opened.layers.clone(), ..lineage.manifest });
}

#[test]
fn no_flipped_bit_and_no_cut_of_a_manifest_opens() {
    for at in 0..MANIFEST_V1.len() {
        assert!(Manifest::decode(&MANIFEST_V1[..at]).is_err(), "cut at {at}");
        for bit in 0..8 {
            let mut object = MANIFEST_V1.to_vec();
            object[at] ^= 1 << bit;
            assert!(Manifest::decode(&object).is_err(), "bit {bit} of byte {at}");
        }
    }
}

#[test]
fn a_later_version_asks_for_an_upgrade() {
    let object = [&[2], &MANIFEST_V1[1..]].concat();
    assert_eq!(Manifest::decode(&object), Err(FormatError::Version(2)));
}
