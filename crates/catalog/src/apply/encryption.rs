//! Chooses the key that the region writes with.

use forkyard_model::{Encryption, SealingKeyId};

use super::Entry;
use crate::{Catalog, Rejection, Row};

impl Entry<'_> {
    pub(super) fn choose_key(
        &mut self,
        key: SealingKeyId,
        replaces: Option<SealingKeyId>,
    ) -> Result<(), Rejection> {
        let catalog = &*self.catalog;
        if !catalog.may_encrypt() {
            return Err(Rejection::Invalid("a region encrypts from format level 2".into()));
        }
        // Or a choice that was held up could take the place of the one after it.
        if catalog.encryption.map(|it| it.key) == replaces && replaces != Some(key) {
            let has_plaintext =
                catalog.encryption.map_or_else(|| catalog.has_objects(), |it| it.has_plaintext);
            self.put(Row::Encryption(Encryption { key, has_plaintext }));
        }
        Ok(())
    }
}

impl Catalog {
    pub fn may_encrypt(&self) -> bool {
        self.level() >= 2
    }

    /// `None` until a key is chosen. A restored region may have inherited objects of any age.
    pub fn encryption(&self) -> Option<Encryption> {
        let Encryption { key, has_plaintext } = self.encryption?;
        Some(Encryption { key, has_plaintext: has_plaintext || self.restore_origin().is_some() })
    }

    /// Whether anything is in the store, or on its way there.
    fn has_objects(&self) -> bool {
        self.snapshots().next().is_some()
            || self.blobs().next().is_some()
            || !self.holds.is_empty()
            || !self.claims.is_empty()
    }
}
