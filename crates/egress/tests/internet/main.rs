//! A worker, a guest and the internet, each played by a namespace of the test's own. None has a
//! route to anywhere else.

mod addresses;
mod headers;
mod limits;
mod names;
mod servers;
#[path = "../../../net/tests/stage/mod.rs"]
mod stage;
mod world;
