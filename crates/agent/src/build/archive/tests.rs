use std::os::unix::fs::MetadataExt;

use tar::EntryType::{Directory, Link, Regular, Symlink};

use super::*;

/// Each entry's kind, name, and contents or target.
fn archive(entries: &[(EntryType, &str, &str)]) -> Vec<u8> {
    let mut builder = tar::Builder::new(Vec::new());
    for (kind, name, text) in entries {
        let mut header = tar::Header::new_old();
        header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
        header.set_entry_type(*kind);
        header.set_mode(if *kind == Directory { 0o750 } else { 0o4755 });
        header.set_uid(7);
        header.set_gid(8);
        header.set_mtime(1000);
        let contents = if *kind == Regular { text.as_bytes() } else { &[] };
        header.set_size(contents.len() as u64);
        if matches!(kind, Link | Symlink) {
            header.set_link_name_literal(text).unwrap();
        } else {
            builder.append_pax_extensions([("SCHILY.xattr.user.note", &b"kept"[..])]).unwrap();
        }
        header.set_cksum();
        builder.append(&header, contents).unwrap();
    }
    builder.into_inner().unwrap()
}

/// A root, in a folder that also has a file `secret`.
struct TestDisk(tempfile::TempDir);

impl TestDisk {
    fn new() -> Self {
        let disk = Self(tempfile::tempdir().unwrap());
        std::fs::create_dir(disk.at("")).unwrap();
        std::fs::write(disk.at("../secret"), "secret").unwrap();
        disk
    }

    fn at(&self, path: &str) -> PathBuf {
        self.0.path().join("root").join(path)
    }

    fn unpack(&self, placement: Placement, entries: &[(EntryType, &str, &str)]) -> io::Result<()> {
        unpack(&Root(File::open(self.at("")).unwrap().into()), &archive(entries)[..], &placement)
    }

    fn tree(&self) -> String {
        let all = walkdir::WalkDir::new(self.at("")).min_depth(1).sort_by_file_name().into_iter();
        let names = all
            .map(|it| it.unwrap().path().strip_prefix(self.at("")).unwrap().display().to_string());
        names.collect::<Vec<_>>().join(" ")
    }
}

#[test]
fn owners_modes_times_links_and_xattrs_come_out() {
    let disk = TestDisk::new();
    let entries = [
        (Directory, "./d/", ""),
        (Regular, "d/f", "x"),
        (Link, "/h", "d/f"),
        (Symlink, "s", "/d/f"),
    ];
    disk.unpack(Placement::Layer, &entries).unwrap();
    let stat = |path| {
        disk.at(path)
            .symlink_metadata()
            .map(|it| (it.uid(), it.gid(), it.mode() & 0o7777, it.mtime(), it.nlink()))
            .unwrap()
    };
    assert_eq!([stat("h"), stat("s")], [(7, 8, 0o4755, 1000, 2), (7, 8, 0o777, 1000, 1)]);
    assert_eq!((stat("d").2, stat("d").3), (0o750, 1000));
    for path in ["d", "d/f"] {
        let mut note = [0; 4];
        fs::getxattr(disk.at(path), "user.note", &mut note).unwrap();
        assert_eq!(&note, b"kept");
    }
}

#[test]
fn whiteouts_hide_only_lower_layers_in_any_order() {
    let disk = TestDisk::new();
    let file = |name| (Regular, name, "");
    disk.unpack(Placement::Layer, &["a/old", "a/sub/old", "b/x", "c", "d/x", "e"].map(file))
        .unwrap();
    let upper = ["a/sub/new", "a/.wh..wh..opq", "a/late", ".wh.b", "c", ".wh.c", "d", "none/.wh.x"]
        .map(file);
    disk.unpack(Placement::Layer, &[&upper[..], &[(Directory, "e", ""), file("e/x")]].concat())
        .unwrap();
    assert_eq!(disk.tree(), "a a/late a/sub a/sub/new c d e e/x");
}

#[test]
fn nothing_is_written_removed_or_linked_outside_the_root() {
    let disk = TestDisk::new();
    let outside = disk.0.path().to_str().unwrap();
    let secret = disk.at("../secret");
    for entries in [
        &[(Regular, "../secret", "x")][..],
        &[(Symlink, "up", "../../.."), (Regular, "up/secret", "x"), (Regular, "up/.wh.secret", "")],
        &[(Symlink, "one", ".."), (Regular, "one/secret", "x"), (Regular, "one/.wh..wh..opq", "")],
        &[(Symlink, "out", outside), (Regular, "out/secret", "x")],
        &[(Symlink, "last", "../secret"), (Regular, "last", "x")],
        &[(Link, "hard", "../secret")],
        &[(Symlink, "via", outside), (Link, "hard", "via/secret")],
        &[(Regular, ".wh...", "")],
    ] {
        _ = disk.unpack(Placement::Layer, entries);
        assert_eq!(std::fs::read_to_string(&secret).unwrap(), "secret", "{entries:?}");
        assert_eq!(
            (secret.metadata().unwrap().nlink(), disk.0.path().read_dir().unwrap().count()),
            (1, 2)
        );
    }
    let error = disk.unpack(Placement::Layer, &[(Regular, "a/../../b", "")]).unwrap_err();
    assert!(error.to_string().contains("a/../../b: its name has `..`"), "{error}");
}

#[test]
fn a_copy_places_what_its_source_matched_as_a_dockerfile_does() {
    let folder = [(Directory, "src/app", ""), (Regular, "src/app/m/x", "")];
    for (source, into, entries, tree) in [
        ("./src/app/", false, &folder[..], "to to/m to/m/x"),
        (".", false, &folder, "to to/src to/src/app to/src/app/m to/src/app/m/x"),
        ("src/**/x", false, &folder[1..], "to to/app to/app/m to/app/m/x"),
        ("src/a", false, &[(Regular, "src/a", "")], "to"),
        ("src/a", true, &[(Regular, "src/a", "")], "to to/a"),
        ("*.py", false, &[(Regular, "a.py", ""), (Regular, ".wh.py", "")], "to to/.wh.py to/a.py"),
    ] {
        let disk = TestDisk::new();
        let placement =
            Placement::copy(source, "/to".into(), into, (5, 6), None, OldFolders::Overwrite);
        disk.unpack(placement, entries).unwrap();
        assert_eq!((disk.tree().as_str(), disk.at("to").metadata().unwrap().uid()), (tree, 5));
    }
}

#[test]
fn folders_that_exist_keep_their_owner_and_mode_as_on_e2b_and_not_as_in_docker() {
    for (old, tmp) in [(OldFolders::Keep, (0, 0o1777)), (OldFolders::Overwrite, (5, 0o750))] {
        let disk = TestDisk::new();
        std::fs::create_dir(disk.at("tmp")).unwrap();
        fs::chmod(disk.at("tmp"), Mode::from_raw_mode(0o1777)).unwrap();
        let entries = [
            (Directory, "tree/tmp", ""),
            (Directory, "tree/tmp/new", ""),
            (Regular, "tree/late/file", ""),
            (Directory, "tree/late", ""),
        ];
        disk.unpack(Placement::copy("tree", "/".into(), true, (5, 6), None, old), &entries)
            .unwrap();
        let found = ["tmp", "tmp/new", "late"].map(|path| disk.at(path).metadata().unwrap());
        assert_eq!(found.map(|it| (it.uid(), it.mode() & 0o7777)), [tmp, (5, 0o750), (5, 0o750)]);
    }
}

#[test]
fn an_archive_is_unpacked_with_its_own_owners_unless_one_is_given() {
    for (owner, expected) in [(None, [0, 7, 7]), (Some((5, 6)), [5, 5, 5])] {
        let disk = TestDisk::new();
        let entries = [(Directory, "d", ""), (Regular, "d/f", "")];
        disk.unpack(Placement::Under { to: "/to".into(), owner }, &entries).unwrap();
        assert_eq!(
            ["to", "to/d", "to/d/f"].map(|it| disk.at(it).metadata().unwrap().uid()),
            expected
        );
    }
}

#[test]
fn an_archive_that_is_cut_short_is_refused() {
    let disk = TestDisk::new();
    let whole = archive(&[(Regular, "f", "contents")]);
    let root = Root(File::open(disk.at("")).unwrap().into());
    let error = unpack(&root, &whole[..3 * 512 + 4], &Placement::Layer).unwrap_err();
    assert!(error.to_string().contains("ends in the middle"), "{error}");
}
