//! The catalog's rows, the tables that contain them, and the indexes that are derived from them.

pub(crate) mod backups;
pub(crate) mod compatibility;
pub(crate) mod indexes;
pub(crate) mod rows;
pub(crate) mod tables;
pub(crate) mod teams;
pub(crate) mod templates;
pub(crate) mod volumes;
