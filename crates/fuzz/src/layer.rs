//! The input describes a layer object, which is then read as a pager would from the store, and
//! frame by frame as from a lender.
//!
//! The input is the index's version, a byte by which its offset is off, and then frames. Each is a
//! chunk (4 bytes), a mask (2), flags (1), a length (1) and that many bytes.

use forkyard_model::{LayerId, SnapshotId};
use forkyard_snapshot_format::{
    Chunk, Frame, Index, LAYER_HEADER, LayerRef, Mask, PAGE_BYTES, Pages,
};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_bytes::ByteBuf;

/// With this flag, the bytes are padded to the mask's pages and compressed. Otherwise they are the
/// frame.
const COMPRESS: u8 = 1;
/// With this flag, the index gives the chunk's number as the frame's length.
const WRONG_LENGTH: u8 = 2;

pub fn layer(input: &[u8]) {
    let &[version, skew, ref frames @ ..] = input else { return };
    let mut frames = frames;
    let mut object = LAYER_HEADER.to_vec();
    let mut index = vec![version];
    let mut offset = (LAYER_HEADER.len() + usize::from(skew)) as u64;
    while let &[c0, c1, c2, c3, m0, m1, flags, length, ref rest @ ..] = frames {
        let chunk = u32::from_le_bytes([c0, c1, c2, c3]);
        let mask = u16::from_le_bytes([m0, m1]);
        let mut bytes;
        (bytes, frames) = rest.split_at(rest.len().min(length.into()));
        let packed;
        if flags & COMPRESS != 0 {
            let mut pages = bytes.to_vec();
            pages.resize(Mask(mask).count() * PAGE_BYTES, length);
            packed = zstd::bulk::compress(&pages, 1).expect("any bytes compress");
            bytes = &packed;
        }
        let stated = if flags & WRONG_LENGTH == 0 { bytes.len() as u32 } else { chunk };
        index.extend(
            [&[c0, c1, c2, c3, m0, m1][..], &stated.to_le_bytes(), &checksum(bytes)].concat(),
        );
        object.extend(bytes);
        offset += u64::from(stated);
        let lent: Frame = from_fields((chunk, mask, checksum(bytes), ByteBuf::from(bytes)));
        lent.decode().iter().for_each(check);
    }
    index.extend(frames);

    let id = LayerId { snapshot: SnapshotId([0; 16]), part: 0 };
    let layer: LayerRef = from_fields((id, offset, index.len() / 26, checksum(&index)));
    let Ok(index) = Index::decode(&layer, &index) else { return };
    for location in index.locations() {
        let range = location.range();
        assert!(range.end <= layer.index_range().start);
        if let Some(Ok(pages)) =
            object.get(range.start as usize..range.end as usize).map(|it| location.decode(it))
        {
            assert_eq!(index.location(pages.chunk()).map(|location| location.range()), Some(range));
            check(&pages);
        }
    }
}

fn check(pages: &Pages) {
    let mut bytes = 0;
    for (first, run) in pages.runs(Mask(u16::MAX)) {
        assert!(Chunk::of(first) == pages.chunk() && pages.mask().has(first));
        bytes += run.len();
    }
    assert_eq!(bytes, pages.mask().count() * PAGE_BYTES);
}

fn checksum(bytes: &[u8]) -> ByteBuf {
    blake3::hash(bytes).as_bytes()[..16].to_vec().into()
}

/// Makes a value whose fields are private, as a peer can.
fn from_fields<T: DeserializeOwned>(fields: impl Serialize) -> T {
    let encoded = rmp_serde::to_vec(&fields).expect("plain values");
    rmp_serde::from_slice(&encoded).expect("the type's fields, in order")
}
