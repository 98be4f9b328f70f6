//! Answers to questions about the catalog. Nothing here changes it.

pub(crate) mod counts;
pub(crate) mod family;
pub(crate) mod listing;
pub(crate) mod usage;
