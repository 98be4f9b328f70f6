//! Chooses the key that the region writes with.

use forkyard_model::{Encryption, SealingKeyId};

use super::Entry;
use crate::{Rejection, Row};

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
        // Without this check, a delayed choice could take the place of the one after it.
        if catalog.encryption.map(|it| it.key) == replaces && replaces != Some(key) {
            let has_plaintext =
                catalog.encryption.map_or_else(|| catalog.has_objects(), |it| it.has_plaintext);
            self.put(Row::Encryption(Encryption { key, has_plaintext }));
        }
        Ok(())
    }
}
