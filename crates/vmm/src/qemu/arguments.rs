//! QEMU's command line, for whichever virtual hardware a guest has.
//!
//! Snapshots keep the hardware that their guests booted with, so every revision is built here for
//! good. A change to the devices raises [`REVISION`], and applies from that revision on.

use std::os::fd::RawFd;

use forkyard_agent_protocol::{handshake, link};
use forkyard_model::{Accelerator, Cpu, Shape, Version, VirtualHardware};
use forkyard_sys::mapping::PLACEHOLDER;

use super::host::Host;

/// The devices as QEMU makes them by default.
pub const FIRST_REVISION: u32 = 1;
/// From revision 2, the network card has no UDP segmentation, which needs Linux 6.2 on every host
/// that it moves to.
pub const REVISION: u32 = 3;
/// From this revision, a balloon takes reports of free memory, and the disk's discards reach the pager.
const RECLAIMS_SINCE: u32 = 3;

/// A guest reports free blocks of 256 KiB and more. A smaller one is not worth a call to the pager.
const REPORTING_ORDER: u32 = 6;

/// `microvm` has no versions, as QEMU's other machines have. So the defaults that have changed for
/// its parts are put back here, from the tables of QEMU's `hw/core/machine.c` and `hw/i386/pc.c`.
const UDP_SEGMENTATION_SINCE: Version = Version(8, 2);
const NO_UDP_SEGMENTATION: &str = "-global virtio-net-device.host_uso=off
    -global virtio-net-device.guest_uso4=off -global virtio-net-device.guest_uso6=off";
const NEW_TOPOLOGY_SINCE: Version = Version(9, 1);
const OLD_TOPOLOGY: &str = ",x-amd-topoext-features-only=off,x-l1-cache-per-thread=off,\
                            guest-phys-bits=0,legacy-multi-node=on";

/// The descriptors that QEMU inherits. QEMU listens on `monitor` and `agent`.
pub struct Descriptors {
    pub monitor: RawFd,
    pub agent: RawFd,
    pub disk: RawFd,
    pub tap: RawFd,
}

/// A machine with no processor and no devices. `options` go to the board.
pub fn board(accelerator: Accelerator, options: &str) -> Vec<String> {
    let accelerator = match accelerator {
        Accelerator::Kvm => "kvm",
        Accelerator::Tcg => "tcg,tb-size=64",
    };
    words(&format!(
        "-nodefaults -no-user-config -display none -no-reboot -bios qboot.rom
         -M microvm,acpi=on,rtc=on{options} -accel {accelerator}"
    ))
}

/// The processor of a guest whose hardware is not recorded. What it means depends on the host.
pub fn unrecorded_cpu(accelerator: Accelerator, qemu: Version) -> &'static str {
    match accelerator {
        Accelerator::Kvm => "host,-vmx,-svm",
        // Without `arat` an idle guest keeps ticking. Before version 10, the emulation of
        // `cmpxchg16b` corrupts the flags.
        Accelerator::Tcg if qemu.0 < 10 => "qemu64,+arat,-cx16",
        Accelerator::Tcg => "qemu64,+arat",
    }
}

/// The model `base` has no features of its own, and `enforce` has QEMU fail rather than drop one.
fn recorded_cpu(cpu: &Cpu, accelerator: Accelerator) -> String {
    let Cpu { vendor, family, model, stepping, highest_leaf, highest_extended_leaf, .. } = cpu;
    let mut text = format!(
        "base,enforce=on,vendor={vendor},family={family},model={model},stepping={stepping},\
         min-level={highest_leaf},min-xlevel={highest_extended_leaf},model-id={}",
        // This option has no way to quote a comma.
        cpu.name.replace(',', " ")
    );
    if accelerator == Accelerator::Kvm {
        text += &format!(",host-phys-bits=on,host-phys-bits-limit={}", cpu.address_bits);
    }
    text.extend(cpu.features.iter().flat_map(|name| [",", name, "=on"]));
    text
}

/// A board with a processor and a console.
pub fn machine(host: &Host, hardware: Option<&VirtualHardware>, options: &str) -> Vec<String> {
    let mut arguments = board(host.accelerator, options);
    arguments.extend(words("-chardev stdio,id=console,signal=off -serial chardev:console"));
    arguments.extend(virtual_hardware(hardware, host.accelerator, host.version));
    arguments
}

fn virtual_hardware(
    hardware: Option<&VirtualHardware>,
    accelerator: Accelerator,
    qemu: Version,
) -> Vec<String> {
    let Some(VirtualHardware { machine, revision, cpu, .. }) = hardware else {
        return vec!["-cpu".into(), unrecorded_cpu(accelerator, qemu).into()];
    };
    let mut cpu = recorded_cpu(cpu, accelerator);
    if qemu >= NEW_TOPOLOGY_SINCE && *machine < NEW_TOPOLOGY_SINCE {
        cpu += OLD_TOPOLOGY;
    }
    let mut arguments = vec!["-cpu".into(), cpu];
    let segments_udp = *revision == FIRST_REVISION && *machine >= UDP_SEGMENTATION_SINCE;
    if qemu >= UDP_SEGMENTATION_SINCE && !segments_udp {
        arguments.extend(words(NO_UDP_SEGMENTATION));
    }
    arguments
}

pub fn sandbox(
    host: &Host,
    hardware: Option<&VirtualHardware>,
    shape: Shape,
    fds: &Descriptors,
) -> Vec<String> {
    let Shape { vcpus, memory_mib, .. } = shape;
    let Descriptors { monitor, agent, disk, tap } = fds;
    let mac = link::GUEST_MAC.map(|byte| format!("{byte:02x}")).join(":");
    let port = handshake::PORT_NAME;
    let (discard, balloon) = reclaiming_devices(hardware);
    let mut arguments = machine(host, hardware, ",memory-backend=ram");
    // QEMU believes that the memory is a shared file, and so leaves it out of what it saves. The
    // disk is never opened with O_DIRECT, whose pinned pages would escape write protection. QEMU
    // outlives a guest that shuts down, since a capture may still have pages in it.
    arguments.extend(words(&format!(
        "-S -no-shutdown -smp {vcpus} -m {memory_mib}
         -object memory-backend-file,id=ram,size={memory_mib}M,mem-path={PLACEHOLDER},share=on
         -chardev socket,id=monitor,fd={monitor},server=on,wait=off
         -mon chardev=monitor,mode=control
         -global virtio-mmio.force-legacy=false
         -add-fd fd={disk},set=1
         -blockdev driver=file,node-name=disk,filename=/dev/fdset/1,locking=off,cache.no-flush=on{discard}
         -device virtio-blk-device,drive=disk,werror=report,rerror=report
         -netdev tap,id=net,fd={tap}
         -device virtio-net-device,netdev=net,mac={mac},guest_announce=off
         -chardev socket,id=agent,fd={agent},server=on,wait=off
         -device virtio-serial-device,max_ports=2
         -device virtserialport,chardev=agent,name={port}
         {balloon}"
    )));
    arguments
}

/// The disk's option for discards, and the balloon. Nothing ever inflates the balloon, so it only
/// takes reports. For each one, QEMU calls `madvise`, which the preload library passes to the pager.
fn reclaiming_devices(hardware: Option<&VirtualHardware>) -> (&'static str, &'static str) {
    match hardware.is_some_and(|it| it.revision >= RECLAIMS_SINCE) {
        true => (",discard=unmap", "-device virtio-balloon-device,free-page-reporting=on"),
        false => ("", ""),
    }
}

pub fn kernel(host: &Host) -> String {
    // With `-no-reboot`, this makes a guest that panics shut down.
    let always = format!(
        "console=ttyS0 quiet reboot=t panic=-1 pci=off i8042.noaux i8042.nokbd {}={REPORTING_ORDER}",
        handshake::REPORTING_ORDER
    );
    match host.accelerator {
        Accelerator::Kvm => always,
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_guest_whose_hardware_is_not_recorded_gets_what_it_always_did() {
        let line = |accelerator, qemu| virtual_hardware(None, accelerator, qemu).join(" ");
        assert_eq!(line(Accelerator::Kvm, Version(10, 0)), "-cpu host,-vmx,-svm");
        assert_eq!(line(Accelerator::Tcg, Version(7, 2)), "-cpu qemu64,+arat,-cx16");
        assert_eq!(line(Accelerator::Tcg, Version(10, 0)), "-cpu qemu64,+arat");
    }

    #[test]
    fn only_a_guest_that_booted_with_a_balloon_is_given_one() {
        let devices = |revision| {
            let machine = Version(7, 2);
            let cpu = Cpu::default();
            reclaiming_devices(Some(&VirtualHardware {
                machine,
                revision,
                cpu,
                same_model_only: false,
            }))
        };
        assert_eq!([reclaiming_devices(None), devices(1), devices(2)], [("", ""); 3]);
        let (discard, balloon) = devices(REVISION);
        assert!(discard.contains("unmap") && balloon.contains("free-page-reporting=on"));
    }

    #[test]
    fn a_later_qemu_builds_the_machine_that_the_guest_booted_on() {
        let cpu = Cpu { features: ["sse", "avx"].iter().collect(), ..Cpu::default() };
        let changes = |machine, revision, qemu| {
            let hardware =
                VirtualHardware { machine, revision, cpu: cpu.clone(), same_model_only: false };
            let line = virtual_hardware(Some(&hardware), Accelerator::Kvm, qemu).join(" ");
            assert!(line.starts_with("-cpu base,enforce=on") && line.contains(",avx=on,sse=on"));
            (line.contains("legacy-multi-node=on"), line.contains("host_uso=off"))
        };
        let old = Version(7, 2);
        let new = Version(10, 0);
        assert_eq!(changes(old, REVISION, old), (false, false));
        assert_eq!(changes(old, FIRST_REVISION, new), (true, true));
        assert_eq!(changes(new, FIRST_REVISION, new), (false, false));
        assert_eq!(changes(new, REVISION, new), (false, true));
    }
}
