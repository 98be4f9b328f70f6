//! Lists the free space of a mounted file system, and keeps it free meanwhile.

use std::fs::File;
use std::io;
use std::ops::Range;

use linux_raw_sys::ioctl::{FIFREEZE, FITHAW, FS_IOC_GETFSMAP};

use crate::guest::ioctl;

const FMR_OF_SPECIAL_OWNER: u32 = 0x10;
const FMR_OF_LAST: u32 = 0x20;
const FMR_OWN_FREE: u64 = 1;

const RECORDS_A_CALL: usize = 256;

/// The kernel's `struct fsmap`.
#[repr(C)]
#[derive(Clone, Copy, Default)]
struct Record {
    device: u32,
    flags: u32,
    physical: u64,
    owner: u64,
    offset: u64,
    length: u64,
    reserved: [u64; 3],
}

/// The kernel's `struct fsmap_head`, with room for its records.
#[repr(C)]
struct Query {
    flags: [u32; 2],
    capacity: u32,
    found: u32,
    reserved: [u64; 6],
    after: Record,
    until: Record,
    records: [Record; RECORDS_A_CALL],
}

/// Calls `use_free` with the ranges of bytes on its device that the file system of `root` does not
/// use. Every write to that file system waits until `use_free` returns, so it must make none.
pub fn with_free_space(
    root: &File,
    use_free: impl FnOnce(Vec<Range<u64>>) -> io::Result<()>,
) -> io::Result<()> {
    // SAFETY: this request ignores its argument.
    unsafe { ioctl(root, FIFREEZE, &mut ()) }?;
    let used = free_space(root).and_then(use_free);
    // SAFETY: this request ignores its argument.
    unsafe { ioctl(root, FITHAW, &mut ()) }.and(used)
}

fn free_space(root: &File) -> io::Result<Vec<Range<u64>>> {
    let first = Record::default();
    let mut query = Query {
        flags: [0; 2],
        capacity: RECORDS_A_CALL as u32,
        found: 0,
        reserved: [0; 6],
        after: first,
        until: Record { device: !0, flags: !0, physical: !0, owner: !0, offset: !0, ..first },
        records: [first; RECORDS_A_CALL],
    };
    let mut free = Vec::new();
    loop {
        // SAFETY: the request takes this structure, and writes at most `capacity` records.
        unsafe { ioctl(root, FS_IOC_GETFSMAP, &mut query) }?;
        let records = &query.records[..query.found as usize];
        let is_free =
            |it: &&Record| it.flags & FMR_OF_SPECIAL_OWNER != 0 && it.owner == FMR_OWN_FREE;
        free.extend(records.iter().filter(is_free).map(|it| it.physical..it.physical + it.length));
        match records.last() {
            Some(last) if last.flags & FMR_OF_LAST == 0 => query.after = *last,
            _ => return Ok(free),
        }
    }
}

#[test]
fn erasing_the_free_space_erases_deleted_files_and_nothing_else() {
    use std::os::unix::fs::FileExt;

    let folder = tempfile::tempdir().unwrap();
    let run = |script: &str| {
        let mut shell = std::process::Command::new("sh");
        shell.env("PATH", "/usr/sbin:/usr/bin").current_dir(&folder);
        assert!(shell.args(["-ec", script]).status().unwrap().success(), "{script}");
    };
    crate::namespace::private_mounts().unwrap();
    run("mkfs.ext4 -q -b 4096 -g 2048 disk 32M; mkdir root; mount -o loop disk root");
    // The deleted files leave more gaps than one call returns.
    let files = 0..4 * RECORDS_A_CALL;
    let path = |number: usize| folder.path().join(format!("root/{number}"));
    let contents = |number: usize| [b"kept", b"gone"][number % 2].repeat(1024);
    for number in files.clone() {
        std::fs::write(path(number), contents(number)).unwrap();
    }
    let root = File::open(folder.path().join("root")).unwrap();
    rustix::fs::syncfs(&root).unwrap();
    files.clone().skip(1).step_by(2).for_each(|it| std::fs::remove_file(path(it)).unwrap());

    let disk = File::options().write(true).open(folder.path().join("disk")).unwrap();
    let erase = |it: &Range<u64>| disk.write_all_at(&vec![0; (it.end - it.start) as _], it.start);
    let mut gaps = 0;
    with_free_space(&root, |free| {
        gaps = free.len();
        free.iter().try_for_each(erase)
    })
    .unwrap();
    assert!(gaps > RECORDS_A_CALL, "{gaps}");
    drop(root);
    run("touch root/thawed; umount root; e2fsck -fn disk; ! grep -q gonegone disk");
    run("mount -o loop disk root");
    files.step_by(2).for_each(|it| assert_eq!(std::fs::read(path(it)).unwrap(), contents(it)));
    run("umount root");
}
