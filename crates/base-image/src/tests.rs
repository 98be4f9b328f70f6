//! The cache and the initrd, around a small system that takes no time to build.

use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::SystemTime;

use super::*;

fn system_with(work: &Path, disk_offset: u64) -> Result<PathBuf, Error> {
    let out = work.join("out");
    fs::create_dir_all(out.join("modules")).unwrap();
    fs::write(out.join("kernel"), "kernel").unwrap();
    fs::write(out.join("vmlinux"), "vmlinux").unwrap();
    fs::write(out.join("modules/01-virtio_blk.ko"), "second").unwrap();
    fs::write(out.join("modules/00-virtio.ko"), "first").unwrap();
    let disk = File::create(out.join("disk.ext4")).unwrap();
    disk.set_len(16 << 20).unwrap();
    disk.write_all_at(b"data", disk_offset).unwrap();
    Ok(out)
}

fn small_system(work: &Path) -> Result<PathBuf, Error> {
    system_with(work, 1 << 20)
}

fn settings() -> Settings {
    Settings { suite: None, kernel: None, modules: None, ..Settings::default() }
}

fn image(
    cache: &Path,
    agent: &[u8],
    build: impl FnOnce(&Path) -> Result<PathBuf, Error>,
) -> Result<BootImage, Error> {
    image_from(cache, &settings(), agent, build)
}

fn no_build(_: &Path) -> Result<PathBuf, Error> {
    panic!("the system should have been cached")
}

#[test]
fn the_initrd_contains_the_agent_the_console_and_the_drivers_in_order() {
    let cache = tempfile::tempdir().unwrap();
    let built = image(cache.path(), b"agent", small_system).unwrap();

    let mut archive = File::open(built.initrd).unwrap();
    let mut listing = Vec::new();
    loop {
        let mut file = cpio::NewcReader::new(archive).unwrap();
        let entry = file.entry().clone();
        if entry.is_trailer() {
            break;
        }
        let mut text = String::new();
        file.read_to_string(&mut text).unwrap();
        let major = entry.rdev_major();
        let minor = entry.rdev_minor();
        listing.push(format!("{} {:o} {major}:{minor} {text}", entry.name(), entry.mode()));
        archive = file.finish().unwrap();
    }
    let expected = [
        "dev 40755 0:0 ",
        "modules 40755 0:0 ",
        "proc 40755 0:0 ",
        "root 40755 0:0 ",
        "sys 40755 0:0 ",
        "dev/console 20600 5:1 ",
        "init 100755 0:0 agent",
        "modules/00-virtio.ko 100644 0:0 first",
        "modules/01-virtio_blk.ko 100644 0:0 second",
    ];
    assert_eq!(listing, expected);
}

#[test]
fn a_new_agent_changes_the_initrd_and_the_digest_and_builds_nothing() {
    let cache = tempfile::tempdir().unwrap();
    let first = image(cache.path(), b"one", small_system).unwrap();
    let second = image(cache.path(), b"two", no_build).unwrap();
    assert_eq!((&first.kernel, &first.disk), (&second.kernel, &second.disk));
    assert_ne!(first.initrd, second.initrd);
    assert_ne!(first.digest, second.digest);
    assert_eq!(image(cache.path(), b"one", no_build).unwrap(), first);
}

#[test]
fn the_digest_follows_the_disk_and_not_the_cache() {
    let digest = |offset| {
        let cache = tempfile::tempdir().unwrap();
        image(cache.path(), b"agent", |work| system_with(work, offset)).unwrap().digest
    };
    assert_eq!(digest(1 << 20), digest(1 << 20));
    assert_ne!(digest(1 << 20), digest(2 << 20));
}

#[test]
fn old_initrds_are_dropped_and_one_in_use_is_kept() {
    let cache = tempfile::tempdir().unwrap();
    let in_use = image(cache.path(), b"in use", small_system).unwrap();
    for agent in 0..2 * cache::KEPT_INITRDS {
        image(cache.path(), &agent.to_le_bytes(), no_build).unwrap();
        assert!(in_use.initrd.exists());
        image(cache.path(), b"in use", no_build).unwrap();
    }
    let kept = fs::read_dir(in_use.initrd.parent().unwrap()).unwrap().count();
    assert_eq!(kept, cache::KEPT_INITRDS);
}

#[test]
fn concurrent_callers_share_one_build() {
    let cache = tempfile::tempdir().unwrap();
    let builds = AtomicUsize::new(0);
    let counted = |work: &Path| {
        builds.fetch_add(1, Ordering::Relaxed);
        small_system(work)
    };
    let images = std::thread::scope(|scope| {
        [(); 8]
            .map(|()| scope.spawn(|| image(cache.path(), b"agent", counted).unwrap()))
            .map(|caller| caller.join().unwrap())
    });
    assert_eq!(builds.into_inner(), 1);
    assert!(images.iter().all(|image| *image == images[0]));
}

#[test]
fn an_interrupted_build_is_never_taken_for_a_finished_one() {
    let cache = tempfile::tempdir().unwrap();
    let partial = cache.path().join("base-v1/systems.partial");
    let crashed = std::panic::catch_unwind(|| {
        image(cache.path(), b"agent", |work| small_system(work).and_then(|_| no_build(work)))
    });
    assert!(crashed.is_err() && partial.exists());

    let failed = image(cache.path(), b"agent", |work| {
        assert_eq!(fs::read_dir(work).unwrap().count(), 0);
        small_system(work).and(Err(Error::NotRoot))
    });
    assert!(matches!(failed, Err(Error::NotRoot)));
    assert!(!partial.exists());
    assert_eq!(fs::read_dir(cache.path().join("base-v1/systems")).unwrap().count(), 0);
}

#[test]
fn a_system_that_lost_its_disk_is_built_again() {
    let cache = tempfile::tempdir().unwrap();
    let built = image(cache.path(), b"agent", small_system).unwrap();
    fs::remove_file(&built.disk).unwrap();
    assert_eq!(image(cache.path(), b"agent", small_system).unwrap(), built);
    assert!(built.disk.exists());
}

#[test]
fn an_old_system_is_used_until_a_newer_one_has_been_built() {
    let cache = tempfile::tempdir().unwrap();
    let cached = || cached_image(cache.path(), &settings(), b"agent").unwrap();
    assert_eq!(cached(), None);
    let old = image(cache.path(), b"agent", small_system).unwrap();
    let digest = File::open(old.disk.with_file_name("digest")).unwrap();
    digest.set_modified(SystemTime::now() - settings().max_age() * 2).unwrap();

    let pinned = Settings { max_age_days: 0, ..settings() };
    assert_eq!(image_from(cache.path(), &pinned, b"agent", no_build).unwrap(), old);
    assert_eq!(image(cache.path(), b"agent", |_| Err(Error::NotRoot)).unwrap(), old);
    assert_eq!(cached().as_ref(), Some(&old));

    let with_new_kernel = |work: &Path| {
        small_system(work).inspect(|out| fs::write(out.join("kernel"), "newer").unwrap())
    };
    let new = image(cache.path(), b"agent", with_new_kernel).unwrap();
    assert_ne!(new.edition, old.edition);
    assert_eq!([&old, &new].map(|it| fs::read_to_string(&it.kernel).unwrap()), ["kernel", "newer"]);
    assert_eq!(image(cache.path(), b"agent", no_build).unwrap(), new);
    assert_eq!(cached(), Some(new));
}

#[test]
fn hosts_that_built_their_disks_apart_have_one_edition() {
    let edition = |offset, agent| {
        let cache = tempfile::tempdir().unwrap();
        image(cache.path(), agent, |work| system_with(work, offset)).unwrap().edition
    };
    assert_eq!(edition(1 << 20, b"one"), edition(2 << 20, b"one"));
    assert_ne!(edition(1 << 20, b"one"), edition(1 << 20, b"two"));
}

#[test]
fn a_supplied_kernel_takes_the_place_of_debians_and_of_its_drivers() {
    let cache = tempfile::tempdir().unwrap();
    let debians = image(cache.path(), b"agent", small_system).unwrap();
    let supplied = |code: &[u8]| {
        let path = cache.path().join("supplied");
        fs::write(&path, code).unwrap();
        image_from(cache.path(), &Settings { kernel: Some(path), ..settings() }, b"agent", no_build)
    };
    let elf = supplied(b"\x7fELF").unwrap();
    let packed = supplied(&[&[0; 0x202][..], b"HdrS"].concat()).unwrap();
    assert_eq!(fs::read(&elf.kernel).unwrap(), b"\x7fELF");
    assert_eq!((elf.vmlinux, packed.vmlinux), (Some(elf.kernel), None));
    assert_eq!(fs::read(elf.initrd).unwrap(), initrd::pack(b"agent", &[]).unwrap());
    assert!(
        elf.disk == debians.disk && elf.digest != debians.digest && elf.edition != packed.edition
    );
    assert!(matches!(supplied(b"text"), Err(Error::NotAKernel(_))));
}
