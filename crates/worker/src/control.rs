//! The worker's dealings with the control nodes: its membership and lease, the gates that the lease
//! opens, and the region's settings that it follows.

pub mod gate;
pub mod membership;
pub mod node_addresses;
pub mod object_keys;
