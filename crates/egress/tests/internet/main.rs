//! A worker, a guest and the internet, each played by a namespace of the test's own. None has a
//! route to anywhere else.

mod addresses;
#[path = "../../../net/tests/support/guest.rs"]
mod guest;
mod headers;
mod limits;
mod names;
mod servers;
mod world;
