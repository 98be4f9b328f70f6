//! Decides what a run starts from when it asks for another size than its snapshot's.
//!
//! Saved memory fits one size only. So a template is restored from a variant, and any other
//! snapshot boots from its disk.

use forkyard_model::{Contents, Shape, Size, SnapshotName};

use super::source::ResolvedSource;
use crate::state::variants::SIZES_LEVEL;
use crate::{Catalog, MissingVariant, Rejection, Snapshot, Variant, VariantId};

const UPGRADE: &str = "another size needs format level 2, so ask an operator to run `forkyard \
                       cluster upgrade`, or leave the size out";

impl Catalog {
    /// Leaves `resolved` with only snapshots of that size to start from.
    pub(super) fn resize_source(
        &self,
        resolved: &mut ResolvedSource,
        name: &SnapshotName,
        size: Size,
    ) -> Result<(), Rejection> {
        // A node of the first release would skip these fields, and might apply the create otherwise.
        if self.level() < SIZES_LEVEL && (size.disk_mib.is_some() || size.may_boot) {
            return Err(Rejection::Invalid(UPGRADE.into()));
        }
        let has_size = |build: &Snapshot| size.check(build.shape).is_ok();
        if resolved.builds.is_empty() || resolved.builds.iter().any(has_size) {
            resolved.builds.retain(has_size);
            return Ok(());
        }
        let is_kept = resolved.parent.is_some();
        let Some(source) = self.variant_source(&resolved.team, name).filter(|_| !is_kept) else {
            let builds = resolved.builds.drain(..).map(|build| self.at_size(build, size));
            resolved.builds = builds.collect::<Result<_, _>>()?;
            return Ok(());
        };
        let id = VariantId { source: source.id, shape: self.new_shape(source.shape, size)? };
        let variant = self.variant(&resolved.team, id);
        let Some(snapshot) = variant.and_then(Variant::snapshot).and_then(|id| self.snapshot(id))
        else {
            let state = variant.map(|it| it.state.clone());
            let missing = MissingVariant { id, is_built: source.team.is_some(), state };
            return Err(Rejection::NoVariant(missing.into()));
        };
        resolved.builds = vec![snapshot.clone()];
        resolved.variant = Some(id);
        Ok(())
    }

    /// The snapshot as a run of that size starts from it.
    pub(crate) fn at_size(&self, snapshot: Snapshot, size: Size) -> Result<Snapshot, Rejection> {
        let Err(difference) = size.check(snapshot.shape) else { return Ok(snapshot) };
        let shape = self.new_shape(snapshot.shape, size)?;
        if snapshot.contents == Contents::Everything && !size.may_boot {
            return Err(Rejection::Invalid(format!(
                "{difference}. At another size it must boot from its disk, and lose its processes \
                 and memory; to accept that, give `reboot: true` to a create, `memory: false` to a \
                 connect, or --reboot on the command line"
            )));
        }
        Ok(Snapshot { shape, contents: Contents::DiskOnly, ..snapshot })
    }

    /// Lays `size` over `old`, if a disk of the old shape can boot in the result.
    fn new_shape(&self, old: Shape, size: Size) -> Result<Shape, Rejection> {
        if let Some(difference) = size.check(old).err().filter(|_| self.level() < SIZES_LEVEL) {
            return Err(Rejection::Invalid(format!("{difference}; {UPGRADE}")));
        }
        let shape = size.laid_over(old);
        if shape.disk_mib < old.disk_mib {
            return Err(Rejection::Invalid(format!(
                "a disk cannot shrink from {} to {} MiB; ask for as much or more",
                old.disk_mib, shape.disk_mib
            )));
        }
        Ok(shape)
    }
}
