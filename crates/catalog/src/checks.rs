//! The checks that planning a command and applying it have in common.

pub(crate) mod default_policy;
pub(crate) mod needed_objects;
pub(crate) mod preconditions;
pub(crate) mod quotas;
pub(crate) mod sizes;
pub(crate) mod source;
