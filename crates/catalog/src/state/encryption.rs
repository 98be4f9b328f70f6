//! The key that the region encrypts with.

use forkyard_model::Encryption;

use crate::Catalog;

impl Catalog {
    pub fn may_encrypt(&self) -> bool {
        self.level() >= 2
    }

    /// How the region encrypts, once a key has been chosen. A restored region counts as having
    /// plaintext, since it may have inherited objects of any age.
    pub fn encryption(&self) -> Option<Encryption> {
        let Encryption { key, has_plaintext } = self.encryption?;
        Some(Encryption { key, has_plaintext: has_plaintext || self.restore_origin().is_some() })
    }

    /// Whether anything is in the store, or on its way there.
    pub(crate) fn has_objects(&self) -> bool {
        self.snapshots().next().is_some()
            || self.blobs().next().is_some()
            || !self.holds.is_empty()
            || !self.claims.is_empty()
    }
}
