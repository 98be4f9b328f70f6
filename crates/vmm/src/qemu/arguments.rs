//! QEMU's command line. Whatever changes the virtual hardware here strands existing snapshots, so
//! it must come with a new [`HARDWARE_REVISION`].

use std::os::fd::RawFd;

use forkyard_guest::{handshake, link};
use forkyard_model::{Accelerator, Shape};
use forkyard_sys::mapping::PLACEHOLDER;

use super::host::Host;

pub const HARDWARE_REVISION: u32 = 1;

/// The descriptors that QEMU inherits. It listens on the first two.
pub struct Descriptors {
    pub monitor: RawFd,
    pub agent: RawFd,
    pub disk: RawFd,
    pub tap: RawFd,
}

/// A machine with a console and nothing else. `options` go to the board.
pub fn machine(host: &Host, options: &str) -> Vec<String> {
    let (accelerator, cpu) = match host.accelerator {
        // A guest that could run guests of its own would have much more of KVM to attack.
        Accelerator::Kvm => ("kvm", "host,-vmx,-svm"),
        // Without `arat` an idle guest keeps ticking. Before version 10, the emulation of
        // `cmpxchg16b` corrupts the flags.
        Accelerator::Tcg if host.version.0 < 10 => ("tcg,tb-size=64", "qemu64,+arat,-cx16"),
        Accelerator::Tcg => ("tcg,tb-size=64", "qemu64,+arat"),
    };
    words(&format!(
        "-nodefaults -no-user-config -display none -no-reboot -bios qboot.rom
         -M microvm,acpi=on,rtc=on{options} -accel {accelerator} -cpu {cpu}
         -chardev stdio,id=console,signal=off -serial chardev:console"
    ))
}

pub fn sandbox(host: &Host, shape: Shape, fds: &Descriptors) -> Vec<String> {
    let Shape { vcpus, memory_mib, .. } = shape;
    let Descriptors { monitor, agent, disk, tap } = fds;
    let mac = link::GUEST_MAC.map(|byte| format!("{byte:02x}")).join(":");
    let port = handshake::PORT_NAME;
    let mut arguments = machine(host, ",memory-backend=ram");
    // QEMU believes that the memory is a shared file, so it leaves it out of what it saves. It is
    // never opened with O_DIRECT, whose pinned pages would escape write protection.
    // It outlives a guest that shuts down, since a capture may still have pages in it.
    arguments.extend(words(&format!(
        "-S -no-shutdown -smp {vcpus} -m {memory_mib}
         -object memory-backend-file,id=ram,size={memory_mib}M,mem-path={PLACEHOLDER},share=on
         -chardev socket,id=monitor,fd={monitor},server=on,wait=off
         -mon chardev=monitor,mode=control
         -global virtio-mmio.force-legacy=false
         -add-fd fd={disk},set=1
         -blockdev driver=file,node-name=disk,filename=/dev/fdset/1,locking=off,cache.no-flush=on
         -device virtio-blk-device,drive=disk,werror=report,rerror=report
         -netdev tap,id=net,fd={tap}
         -device virtio-net-device,netdev=net,mac={mac},guest_announce=off
         -chardev socket,id=agent,fd={agent},server=on,wait=off
         -device virtio-serial-device,max_ports=2
         -device virtserialport,chardev=agent,name={port}"
    )));
    arguments
}

pub fn kernel(host: &Host) -> String {
    // With `-no-reboot`, this makes a guest that panics shut down.
    let always = "console=ttyS0 quiet reboot=t panic=-1 pci=off i8042.noaux i8042.nokbd";
    match host.accelerator {
        Accelerator::Kvm => always.to_owned(),
        // Calibrating against emulated timers can hang. Emulation is no security boundary, and the
        // mitigations are slow under it.
        Accelerator::Tcg => format!(
            "{always} tsc_early_khz={} tsc=reliable no_timer_check mitigations=off",
            host.tsc_khz
        ),
    }
}

fn words(text: &str) -> Vec<String> {
    text.split_whitespace().map(str::to_owned).collect()
}
