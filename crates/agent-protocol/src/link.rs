//! The point-to-point link between a guest and its network slot.
//!
//! Every guest has the same addresses, so a restored guest's network works with no
//! reconfiguration, and both sides pin each other's MAC so that nothing waits for ARP.

use std::net::Ipv4Addr;

pub const HOST_IP: Ipv4Addr = Ipv4Addr::new(10, 255, 255, 1);
pub const GUEST_IP: Ipv4Addr = Ipv4Addr::new(10, 255, 255, 2);
pub const PREFIX_LEN: u8 = 30;

pub const HOST_MAC: [u8; 6] = [0x02, 0x46, 0x59, 0x00, 0x00, 0x01];
pub const GUEST_MAC: [u8; 6] = [0x02, 0x46, 0x59, 0x00, 0x00, 0x02];

/// Where the agent serves commands and files. The E2B SDKs fix the number.
pub const AGENT_PORT: u16 = 49983;

/// Where the agent takes the handshake under a VMM that has no virtio-serial device.
pub const HANDSHAKE_PORT: u16 = 49982;

/// Where the code interpreter's template serves. E2B's SDK for it fixes the number.
pub const INTERPRETER_PORT: u16 = 49999;

/// Where the browser's template serves Chromium's DevTools protocol: through nginx, and directly.
pub const BROWSER_PORTS: [u16; 2] = [9222, 9223];

/// Where the worker serves volumes, at [`HOST_IP`].
pub const VOLUME_PORT: u16 = 49981;
