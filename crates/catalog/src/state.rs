//! The catalog's rows, the tables that contain them, and the indexes that are derived from them.

pub(crate) mod backups;
pub(crate) mod blob_claims;
pub(crate) mod compatibility;
pub(crate) mod encryption;
pub(crate) mod ended;
pub(crate) mod events;
pub(crate) mod groups;
pub(crate) mod indexes;
pub(crate) mod lookup;
pub(crate) mod region_templates;
pub(crate) mod rows;
pub(crate) mod sandboxes;
pub(crate) mod snapshots;
pub(crate) mod tables;
pub(crate) mod team_totals;
pub(crate) mod teams;
pub(crate) mod template_lookup;
pub(crate) mod templates;
pub(crate) mod variants;
pub(crate) mod volumes;
pub(crate) mod workers;
