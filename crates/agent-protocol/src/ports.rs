//! `GET /ports`: the TCP ports that listen in a guest, but for the agent's, as a JSON array.

use serde::{Deserialize, Serialize};

pub const PATH: &str = "/ports";

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Port {
    pub port: u16,
}
