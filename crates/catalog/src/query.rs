//! Answers to questions about the catalog. Nothing here changes it.
//!
//! A control node reads under the lock that commits need. A query that could walk any number of rows
//! therefore works in batches of at most [`MAX_BATCH_ROWS`], and its caller releases the lock
//! between them. A query that must see one moment copies pointers, and does its work afterwards.

pub(crate) mod counts;
pub(crate) mod family;
pub(crate) mod listing;
pub(crate) mod located;
pub(crate) mod sealed_values;
pub(crate) mod usage;

use forkyard_model::limits::MAX_LIST_PAGE;

/// The most rows that one batch of a query examines. A whole page of a list with no filter fits in
/// one batch, together with the row that shows whether another page follows.
pub const MAX_BATCH_ROWS: usize = MAX_LIST_PAGE + 1;
