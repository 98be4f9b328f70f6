//! The defaults that the region adds to a sandbox's policy.

use forkyard_model::{AutosaveOrigin, Policy};

use crate::Catalog;

impl Catalog {
    /// The policy that a sandbox gets when it asks for `policy`. Format level 1 has no default
    /// saves, and stores nothing about them.
    pub(crate) fn with_defaults(&self, policy: Policy) -> Policy {
        match self.level() {
            1 => Policy { autosave_origin: AutosaveOrigin::Plain, ..policy },
            _ => policy.with_default_autosave(),
        }
    }
}
