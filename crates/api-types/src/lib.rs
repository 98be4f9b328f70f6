//! The bodies of the HTTP API's requests and answers, for the gateway and the command line.
//!
//! The comments on these types are the descriptions in `docs/openapi.json`, so they are written for
//! users. A schema's name is part of the API: a type with another name gives it in
//! `#[schema(as = ...)]`. PandaStack's bodies are not here, since only its dialect uses them.
//!
//! A gateway and its clients may be of different releases, so these rules hold:
//!
//! - A request refuses a field that it does not know, and `null` is the same as leaving a field out.
//!   The name of a type inside a request appears in the refusal of a malformed one.
//! - An answer skips a field that it does not know. An answer that contains a request's type reads
//!   it through `compatibility::lenient`, and an enum through [`Extensible`].
//! - A field that is added to an answer is an `Option` or has `#[serde(default)]`, since older
//!   gateways do not send it.

mod backups;
mod build_plans;
mod builds;
mod compatibility;
mod error;
mod forks;
mod guest;
mod hidden;
mod keys;
mod lifecycle;
mod memory;
mod network;
mod region;
mod sandboxes;
mod secrets;
mod snapshots;
mod store;
mod stories;
mod teams;
mod templates;
mod time;
mod tree;
mod volumes;
mod workers;

pub use backups::*;
pub use build_plans::*;
pub use builds::*;
pub use compatibility::Extensible;
pub use error::*;
pub use forks::*;
pub use guest::*;
pub use hidden::Hidden;
pub use keys::*;
pub use lifecycle::*;
pub use memory::*;
pub use network::*;
pub use region::*;
pub use sandboxes::*;
pub use secrets::*;
pub use snapshots::*;
pub use store::*;
pub use stories::*;
pub use teams::*;
pub use templates::*;
pub use time::Time;
pub use tree::*;
pub use volumes::*;
pub use workers::*;
