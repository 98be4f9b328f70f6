//! Boots the guest, from the initramfs to a machine that can run commands. All of it happens once,
//! before the template's first snapshot.

mod devices;
mod init;
mod mounts;
mod network;
mod resources;

pub use devices::open_handshake_port;
pub use init::{exec_init, is_under_init};
pub use mounts::{CGROUP_ROOT, mount_root, put_run_on_disk};
pub use network::bring_up_network;
pub use resources::{AGENT_CGROUP, COMMANDS_CGROUP, limit_resources, move_to};
