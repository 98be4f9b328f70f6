//! Network namespaces and what joins them.
//!
//! - A [`Slot`] is one run's network: a TAP device for its VMM, and an [`Outlet`] to its worker.
//! - A [`Lan`] joins the nodes of a development region, and [`relay`] carries TCP in and out of it.
//!
//! Namespaces have no names and are held by descriptors alone, so the kernel removes them, with
//! their devices, when their holders die.

mod dialer;
mod divert;
mod error;
mod lan;
mod namespace;
mod netlink;
mod outlet;
mod relay;
mod slot;
mod uplink;
mod veth;

pub use dialer::Dialer;
pub use error::Error;
pub use lan::{Host, Lan};
pub use namespace::Namespace;
pub use netlink::Netlink;
pub use outlet::Outlet;
pub use relay::relay;
pub use slot::{Slot, Slots};
pub use uplink::Uplink;
