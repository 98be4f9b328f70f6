//! Fuzzes the manifest's parser. The input's first byte says what the rest is: a manifest's body,
//! the numbers for one, a body that is compressed, or a whole object.

use forkyard_model::{LayerId, SnapshotId};
use forkyard_snapshot_format::{CHUNK_PAGES, Chunk, Envelope, Extents, Manifest, Page, pages_in};
use serde_bytes::ByteBuf;

pub fn manifest(input: &[u8]) {
    let Some((form, rest)) = input.split_first() else { return };
    let object = match form % 4 {
        0 => Envelope::MANIFEST.encode(rest).expect("a small body"),
        1 => Envelope::MANIFEST.encode(&body_of(rest)).expect("a small body"),
        2 => [b"\x01FYM", &blake3::hash(rest).as_bytes()[..], rest].concat(),
        _ => rest.to_vec(),
    };
    let Ok(manifest) = Manifest::decode(&object) else { return };
    check(&manifest, &manifest.memory, pages_in(manifest.shape.memory_mib));
    check(&manifest, &manifest.disk, pages_in(manifest.shape.disk_mib));
    for chunk in &manifest.working_set {
        assert!(chunk.pages().end <= pages_in(manifest.shape.memory_mib));
    }
    // A pager reads the index of each layer, whole, so its size must follow from the sandbox's.
    let most = pages_in(manifest.shape.memory_mib.max(manifest.shape.disk_mib));
    for (id, layer) in &manifest.layers {
        assert!(*id == layer.id && layer.frames() <= most.div_ceil(CHUNK_PAGES));
    }
    let again = manifest.encode().expect("what was read can be written");
    assert_eq!(Manifest::decode(&again).as_ref(), Ok(&manifest));
}

/// Most changes to MessagePack only break it. Here, any bytes are the sizes of memory and disk, and
/// then records of three numbers, the first of which also says what each is.
fn body_of(bytes: &[u8]) -> Vec<u8> {
    let numbers: Vec<_> = bytes.as_chunks().0.iter().map(|it| u32::from_le_bytes(*it)).collect();
    let &[memory_mib, disk_mib, ref records @ ..] = &numbers[..] else { return Vec::new() };
    let snapshot = SnapshotId([0; 16]);
    let mut layers = vec![];
    let mut memory = vec![];
    let mut disk = vec![];
    let mut working_set = vec![];
    for &[kind, a, b] in records.as_chunks().0 {
        let which = (kind >> 8) as u8;
        match kind % 4 {
            0 => layers.push((LayerId { snapshot, part: which }, a, b, ByteBuf::from([0; 16]))),
            1 => memory.push((a, b, which)),
            2 => disk.push((a, b, which)),
            _ => working_set.push(a),
        }
    }
    let body =
        (snapshot, (1, memory_mib, disk_mib), layers, memory, disk, working_set, ByteBuf::new());
    rmp_serde::to_vec(&body).expect("plain values")
}

fn check(manifest: &Manifest, extents: &Extents<LayerId>, pages: Page) {
    for (range, id) in extents.iter() {
        assert!(range.end <= pages && manifest.layers[id].frames() <= pages.div_ceil(CHUNK_PAGES));
        for page in [range.start, range.end - 1] {
            assert!(extents.chunks(page..page + 1)[id][&Chunk::of(page)].has(page));
        }
    }
}
