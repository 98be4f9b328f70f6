//! A manifest object: a header, a checksum, and a compressed MessagePack body.

use std::collections::BTreeMap;

use forkyard_model::{LayerId, Shape, SnapshotId};
use serde::{Deserialize, Serialize};

use crate::{CHUNK_PAGES, Chunk, Envelope, Extents, FormatError, LayerRef, Page, pages_in};

/// The limit on the size of a manifest's object, and on that of its body once expanded.
pub const MAX_MANIFEST_BYTES: u64 = Envelope::MANIFEST.max_bytes;

/// Everything needed to start a run from a snapshot, short of the pages themselves.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Manifest {
    pub snapshot: SnapshotId,
    pub shape: Shape,
    /// Every layer that `memory` and `disk` name.
    pub layers: BTreeMap<LayerId, LayerRef>,
    pub memory: Extents<LayerId>,
    pub disk: Extents<LayerId>,
    /// The chunks of memory that a run is expected to touch first.
    pub working_set: Vec<Chunk>,
    /// The state of the devices, in the VMM's own format.
    pub devices: Vec<u8>,
}

/// The first page, the count of pages, and the layer's position in `layers`.
type Extent = (Page, u32, usize);

#[derive(Serialize, Deserialize)]
struct Body {
    snapshot: SnapshotId,
    shape: Shape,
    layers: Vec<LayerRef>,
    memory: Vec<Extent>,
    disk: Vec<Extent>,
    working_set: Vec<Chunk>,
    #[serde(with = "serde_bytes")]
    devices: Vec<u8>,
}

impl Manifest {
    /// The same snapshot under another id, with its layers numbered from 0 in their order. `None`
    /// if it has more layers than one snapshot has parts.
    pub fn renamed(&self, snapshot: SnapshotId) -> Option<Self> {
        let name = |(part, &old)| Some((old, LayerId { snapshot, part: u8::try_from(part).ok()? }));
        let names: BTreeMap<_, _> =
            self.layers.keys().enumerate().map(name).collect::<Option<_>>()?;
        let rename = |extents: &Extents<LayerId>| -> Option<_> {
            extents.iter().map(|(range, old)| Some((range, *names.get(old)?))).collect()
        };
        let layers = self.layers.values().zip(names.values()).map(|(&(mut layer), &id)| {
            layer.id = id;
            (id, layer)
        });
        let memory = rename(&self.memory)?;
        let disk = rename(&self.disk)?;
        Some(Self { snapshot, layers: layers.collect(), memory, disk, ..self.clone() })
    }

    pub fn encode(&self) -> Result<Vec<u8>, FormatError> {
        let layers: Vec<_> = self.layers.values().copied().collect();
        let flatten = |extents: &Extents<LayerId>| {
            let flat = extents.iter().map(|(range, id)| {
                let position = layers.binary_search_by_key(id, |layer| layer.id).ok()?;
                Some((range.start, range.end - range.start, position))
            });
            flat.collect::<Option<_>>().ok_or(FormatError::malformed("a layer is not listed"))
        };
        let body = Body {
            snapshot: self.snapshot,
            shape: self.shape,
            memory: flatten(&self.memory)?,
            disk: flatten(&self.disk)?,
            layers,
            working_set: self.working_set.clone(),
            devices: self.devices.clone(),
        };
        Envelope::MANIFEST.encode(&rmp_serde::to_vec_named(&body).map_err(FormatError::malformed)?)
    }

    pub fn decode(object: &[u8]) -> Result<Self, FormatError> {
        let body = Envelope::MANIFEST.decode(object)?;
        let body: Body = rmp_serde::from_slice(&body).map_err(FormatError::malformed)?;

        let memory_pages = pages_in(body.shape.memory_mib);
        let disk_pages = pages_in(body.shape.disk_mib);
        let max_pages = memory_pages.max(disk_pages);
        if max_pages == Page::MAX {
            return Err(FormatError::malformed("its memory or disk is 16 TiB or more"));
        }
        let layers: BTreeMap<_, _> = body.layers.iter().map(|layer| (layer.id, *layer)).collect();
        if layers.len() < body.layers.len() || !layers.values().all(|it| it.fits(max_pages)) {
            return Err(FormatError::malformed("a layer is too large or comes twice"));
        }
        let memory = expand(&body.memory, &body.layers, memory_pages)?;
        let disk = expand(&body.disk, &body.layers, disk_pages)?;
        if body.working_set.iter().any(|chunk| chunk.0 >= memory_pages / CHUNK_PAGES) {
            return Err(FormatError::malformed("its working set lies outside its memory"));
        }
        Ok(Self {
            snapshot: body.snapshot,
            shape: body.shape,
            layers,
            memory,
            disk,
            working_set: body.working_set,
            devices: body.devices,
        })
    }
}

fn expand(
    extents: &[Extent],
    layers: &[LayerRef],
    pages: Page,
) -> Result<Extents<LayerId>, FormatError> {
    let mut last_end = 0;
    let checked = extents.iter().map(|&(start, count, position)| {
        let end = start.checked_add(count).filter(|end| count > 0 && *end <= pages)?;
        let layer = layers.get(position).filter(|layer| layer.fits(pages))?;
        (std::mem::replace(&mut last_end, end) <= start).then_some((start..end, layer.id))
    });
    checked.collect::<Option<_>>().ok_or(FormatError::malformed("an extent is out of place"))
}
