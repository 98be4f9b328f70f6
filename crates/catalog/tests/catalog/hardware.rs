//! Saved memory through updates of hosts' kernels and VMMs, and across unlike hosts.

use std::sync::Arc;

use forkyard_catalog::{Command, Offer, Rejection, Sandbox};
use forkyard_model::{
    Accelerator, BackupId, Capabilities, ClusterId, Contents, Cpu, Incarnation, Placement,
    Software, Version, VirtualHardware,
};

use crate::region::{BASE, Region, called, name, offer};

const OLD: Version = Version(7, 2);
const NEW: Version = Version(10, 0);

/// A worker as the first release offers it. `flags` stands for the digest of /proc/cpuinfo.
fn at_level_1(worker: &str, qemu: Version, flags: &str) -> Offer {
    let mut offer = offer(worker, 8, 8192, Accelerator::Kvm);
    offer.compat.vmm_version = format!("{qemu}-r1");
    offer.compat.cpu_class = format!("host-{flags}");
    offer
}

fn hardware(machine: Version, revision: u32, features: &str) -> Arc<VirtualHardware> {
    let cpu = Cpu { features: features.split(' ').collect(), ..Cpu::default() };
    VirtualHardware { machine, revision, cpu, same_model_only: false }.into()
}

fn host(worker: &str, qemu: Version, flags: &str, features: &str) -> Offer {
    let boots = hardware(qemu, 2, features);
    let capabilities = Capabilities {
        software: Software { vmm: qemu, kernel: None },
        oldest_vmm: OLD,
        cpu: boots.cpu.clone(),
        boots,
        unrecorded: hardware(qemu, 1, features),
    };
    Offer { capabilities: Some(capabilities.into()), ..at_level_1(worker, qemu, flags) }
}

fn join(region: &mut Region, offer: Offer) {
    let worker = offer.name.to_string();
    region.register(offer);
    let snapshot =
        if region.catalog.snapshot(BASE).is_none() { BASE } else { region.snapshot_id() };
    region.build(&worker, snapshot);
}

fn region_of(offer: Offer) -> (Region, Sandbox) {
    let mut region = Region::default();
    join(&mut region, offer);
    let sandbox = region.create(Placement::Auto).unwrap();
    (region, sandbox)
}

fn reboot(region: &mut Region, offer: Offer) {
    let incarnation = Incarnation(region.snapshot_id().0);
    region.register(Offer { incarnation, ..offer });
}

/// The hardware that a sandbox's worker is told to build for it.
fn ordered(region: &Region, sandbox: &Sandbox) -> Option<Arc<VirtualHardware>> {
    let worker = &region.catalog.worker(&region.current(sandbox).worker).unwrap().offer;
    let runs = region.catalog.assignment(&worker.name, worker.incarnation).unwrap().runs;
    runs.into_iter().find(|run| run.sandbox == sandbox.id).unwrap().hardware
}

#[track_caller]
fn refusal(region: &mut Region, sandbox: &Sandbox) -> String {
    match region.resume(sandbox, Contents::Everything) {
        Err(Rejection::NoCapacity(why) | Rejection::NoSuitableWorker(why)) => why,
        other => panic!("{other:?}"),
    }
}

#[test]
fn a_kernel_update_strands_nothing_and_a_guest_keeps_its_processor() {
    let (mut region, sandbox) = region_of(host("a", OLD, "before", "avx sse"));
    region.pause(&sandbox);
    reboot(&mut region, host("a", OLD, "after", "avx ibpb sse"));
    region.resume(&sandbox, Contents::Everything).unwrap();
    assert_eq!(ordered(&region, &sandbox), Some(hardware(OLD, 2, "avx sse")));

    // The new capture asks no more of a host than the first snapshot did.
    let child = region.child_of(&sandbox);
    assert_eq!(ordered(&region, &child), Some(hardware(OLD, 2, "avx sse")));
}

#[test]
fn a_host_that_lacks_a_feature_is_passed_over_and_named() {
    let (mut region, sandbox) = region_of(host("a", OLD, "big", "avx sse"));
    region.register(host("b", OLD, "small", "sse"));
    region.pause(&sandbox);
    region.silence("a", true);
    let why = refusal(&mut region, &sandbox);
    assert!(why.contains("worker b lacks the processor feature avx"), "{why}");

    region.resume(&sandbox, Contents::DiskOnly).unwrap();
    assert_eq!(ordered(&region, &sandbox), Some(hardware(OLD, 2, "sse")));
}

#[test]
fn a_later_qemu_restores_a_guest_on_its_old_machine_and_its_captures_do_not_go_back() {
    let (mut region, sandbox) = region_of(host("a", OLD, "same", "sse"));
    region.pause(&sandbox);
    reboot(&mut region, host("a", NEW, "same", "sse"));
    region.resume(&sandbox, Contents::Everything).unwrap();
    let child = region.child_of(&sandbox);
    assert_eq!(ordered(&region, &child), Some(hardware(OLD, 2, "sse")));

    let saved = &region.catalog.snapshot(child.snapshot).unwrap().compat;
    assert!(host("b", NEW, "other", "sse").restores(saved));
    assert!(!host("b", OLD, "same", "sse").restores(saved));
}

#[test]
fn a_run_keeps_its_vmm_when_its_worker_is_upgraded_under_it() {
    let (mut region, restored) = region_of(host("a", OLD, "same", "sse"));
    let booted = region.create(Placement::Auto).unwrap();
    region.pause(&booted);
    region.resume(&booted, Contents::DiskOnly).unwrap();
    region.register(host("a", NEW, "same", "avx sse"));
    for sandbox in [restored, booted] {
        assert_eq!(ordered(&region, &sandbox), Some(hardware(OLD, 2, "sse")));
        let pause = region.pause(&sandbox);
        let saved = &region.catalog.snapshot(pause).unwrap().compat;
        assert!(host("b", OLD, "same", "sse").restores(saved));
    }
}

#[test]
fn the_first_releases_snapshots_restore_as_before_and_then_survive_an_update() {
    let (mut region, paused) = region_of(at_level_1("a", OLD, "before"));
    let [running, booted] = [(); 2].map(|()| region.create(Placement::Auto).unwrap());
    region.pause(&paused);
    region.pause(&booted);
    region.resume(&booted, Contents::DiskOnly).unwrap();

    region.register(host("a", OLD, "before", "avx sse"));
    region.resume(&paused, Contents::Everything).unwrap();
    for sandbox in [&paused, &running, &booted] {
        assert_eq!(ordered(&region, sandbox), None);
        let pause = region.pause(sandbox);
        // That is true even for a host of the same kind to which KVM gives less.
        let saved = &region.catalog.snapshot(pause).unwrap().compat;
        assert!(host("b", OLD, "before", "sse").restores(saved));
    }

    reboot(&mut region, host("a", NEW, "after", "avx ibpb sse"));
    for sandbox in [&paused, &running, &booted] {
        region.resume(sandbox, Contents::Everything).unwrap();
        assert_eq!(ordered(&region, sandbox), Some(hardware(OLD, 1, "avx sse")));
    }
    let child = region.child_of(&paused);
    let saved = &region.catalog.snapshot(child.snapshot).unwrap().compat;
    assert!(!host("b", OLD, "before", "avx sse").restores(saved));
}

#[test]
fn a_worker_uses_any_base_that_it_can_until_there_is_one_with_its_own_hardware() {
    let (mut region, _) = region_of(host("a", OLD, "small", "sse"));
    region.register(host("b", OLD, "big", "avx sse"));
    region.silence("a", true);
    let early = region.create(Placement::Auto).unwrap();
    assert_eq!(early.worker, name("b"));
    assert_eq!(ordered(&region, &early), Some(hardware(OLD, 2, "sse")));

    join(&mut region, host("b", OLD, "big", "avx sse"));
    let later = region.create(Placement::Auto).unwrap();
    assert_eq!(ordered(&region, &later), Some(hardware(OLD, 2, "avx sse")));

    // Other flags, with the same features, call for no other build.
    join(&mut region, host("c", OLD, "updated", "avx sse"));
    assert_eq!(region.assignment("c").templates, region.assignment("b").templates);
}

#[test]
fn a_teams_template_is_built_on_the_hardware_that_workers_now_boot() {
    let (mut region, sandbox) = region_of(host("a", OLD, "before", "sse"));
    join(&mut region, host("a", OLD, "after", "avx sse"));
    let newest = region.assignment("a").templates[0].snapshot;
    assert_ne!(newest, BASE);
    assert_eq!(region.catalog.build_base(&sandbox.team, &called("base")).unwrap().snapshot, newest);
}

#[test]
fn the_first_releases_backup_is_given_its_hardware_when_it_is_restored() {
    let (mut old, paused) = region_of(at_level_1("a", OLD, "before"));
    old.commit(Command::Found { cluster: ClusterId([1; 16]) });
    let pause = old.pause(&paused);

    let mut new = Region::default();
    new.commit(Command::RaiseLevel { level: 2 });
    new.register(host("b", OLD, "before", "avx sse"));
    let backup = BackupId([7; 16]);
    let rows = old.catalog.rows().collect();
    new.commit(Command::Restore { backup, rows, now: old.now() });
    let saved = &new.catalog.snapshot(pause).unwrap().compat;
    assert!(host("c", NEW, "after", "avx ibpb sse").restores(saved));
}
