//! Network namespaces and what joins them.
//!
//! - A [`Slot`] is one run's network: a TAP device for its VMM, and an [`Outlet`] to its worker.
//! - A [`Lan`] joins the nodes of a development region, and [`relay`] carries TCP in and out of it.
//!
//! Namespaces have no names, and only descriptors refer to them. So the kernel removes them, with
//! their devices, when the processes that have those descriptors die.

mod error;
mod lan;
mod namespace;
mod netlink;
mod slot;

pub use error::Error;
pub use lan::{Host, Lan, Uplink, relay};
pub use namespace::Namespace;
pub use netlink::Netlink;
pub use slot::{Dialer, Outlet, Slot, Slots};
