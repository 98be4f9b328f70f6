//! The devices and the kernel's arguments with which Firecracker boots a guest.
//!
//! A snapshot contains its own devices, so only a boot needs this. A change to the devices raises
//! [`REVISION`], and applies from that revision on.

use forkyard_agent_protocol::{discard, handshake, link};
use forkyard_model::Shape;
use forkyard_sys::mapping::{DISCARDS_FILE, DISK_FILE};
use serde_json::{Value, json};

use super::api::{FILES, INITRD, KERNEL};

/// The revision of a guest whose snapshots record no hardware.
pub const FIRST_REVISION: u32 = 1;
/// Revision 2 gives back the memory and the disk space that a guest frees.
pub const REVISION: u32 = 2;

pub struct Machine {
    pub shape: Shape,
    pub revision: u32,
    /// The name of the TAP.
    pub tap: String,
}

impl Machine {
    /// The paths of Firecracker's API that describe the machine, in order, each with its value.
    pub fn parts(&self) -> Vec<(&'static str, Value)> {
        // A guest that panics resets its keyboard controller, which ends Firecracker.
        let mut arguments = format!(
            "console=ttyS0 quiet reboot=k panic=-1 pci=off i8042.noaux i8042.nokbd {}=1",
            handshake::OVER_TCP
        );
        let mac = link::GUEST_MAC.map(|byte| format!("{byte:02x}")).join(":");
        let Shape { vcpus, memory_mib, .. } = self.shape;
        let mut parts = vec![
            (
                "/machine-config",
                json!({"vcpu_count": vcpus, "mem_size_mib": memory_mib, "track_dirty_pages": true}),
            ),
            ("/drives/disk", drive(DISK_FILE)),
            (
                "/network-interfaces/net",
                json!({"iface_id": "net", "host_dev_name": self.tap, "guest_mac": mac}),
            ),
        ];
        if self.revision > FIRST_REVISION {
            // The balloon is never inflated. It only carries the guest's reports of free pages.
            let balloon =
                json!({"amount_mib": 0, "deflate_on_oom": false, "free_page_reporting": true});
            parts.push(("/balloon", balloon));
            parts.push(("/drives/discards", drive(DISCARDS_FILE)));
            arguments += &format!(" {}=/dev/vdb", discard::DRIVE);
        }
        let source =
            json!({"kernel_image_path": KERNEL, "initrd_path": INITRD, "boot_args": arguments});
        parts.push(("/boot-source", source));
        parts
    }
}

/// A drive that is one of the pager's files, and has its name.
fn drive(file: &str) -> Value {
    let path = format!("{FILES}/{file}");
    json!({"drive_id": file, "path_on_host": path, "is_root_device": false, "is_read_only": false})
}

#[test]
fn the_first_revision_keeps_its_devices() {
    let shape = Shape { vcpus: 1, memory_mib: 128, disk_mib: 128 };
    let [first, newest] = [FIRST_REVISION, REVISION].map(|revision| {
        let parts = Machine { shape, revision, tap: "tap".into() }.parts();
        json!(parts).to_string()
    });
    for addition in ["/balloon", "/drives/discards", discard::DRIVE] {
        assert!(newest.contains(addition) && !first.contains(addition), "{addition}");
    }
}
