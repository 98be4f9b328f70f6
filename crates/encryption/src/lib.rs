//! Seals the values that control nodes store but must not read: variables, headers, secrets and
//! the text of commands. The keys for objects in the store are derived from the same keys.
//!
//! Gateways seal and workers open, with the keys in one file that no control node has. A value is
//! bound to its team and its place, so whoever can write the catalog cannot have a worker open it
//! for another team, send it to another domain, or hand a secret to a guest as a variable.

mod control;
mod headers;
mod keys;
mod placeholder;

use std::io;
use std::path::PathBuf;

pub use control::ControlKeys;
use forkyard_model::SealingKeyId;
pub use headers::{Headers, MissingSecret, PlainRules};
pub use keys::{Keys, MAX_KEYS, Purpose};
pub use placeholder::Placeholder;

/// No error quotes a key or a value.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "cannot read the sealing keys in {}; copy there the file that `forkyard certs add` made \
         for the region", file.display()
    )]
    Read { file: PathBuf, source: io::Error },
    #[error("line {0} of the sealing keys is not 64 hex digits, as `openssl rand -hex 32` makes")]
    Line(usize),
    #[error(
        "cannot read {}; run `forkyard certs keys` in the CA's folder, and copy the file that it \
         makes there", file.display()
    )]
    ReadControl { file: PathBuf, source: io::Error },
    #[error("line {0} of `control.keys` is not as `forkyard certs keys` wrote it; copy it again")]
    ControlLine(usize),
    #[error(
        "the region encrypts with key {0}, which is not in this node's `sealing.keys`; copy the \
         region's file there, and restart it"
    )]
    NotTheRegions(SealingKeyId),
    #[error("the file of sealing keys must have 1 to {max} keys, not {0}", max = keys::MAX_KEYS)]
    Count(usize),
    #[error(
        "{place} is sealed under key {key}, which this node lacks; add that key to its \
         `sealing.keys`, and restart it"
    )]
    UnknownKey { place: String, key: SealingKeyId },
    #[error("{0} is damaged, or was sealed for another use or by a newer Forkyard")]
    Damaged(String),
    #[error("{0} could not be sealed")]
    NotSealed(String),
    /// The caller gave a header rule that is not allowed.
    #[error("{0}")]
    Rule(String),
}
