"""Volumes, through E2B's API and in guests."""

import hashlib
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
from e2b import NotFoundException, SandboxException, Volume, VolumeException

from builds import start
from region import MIB, wait_for
from sandboxes import fork, shell
from teams import new_team

IN_PLACE = """
import os, sys, time
file = os.open("/data/record", os.O_WRONLY)
os.pwrite(file, sys.argv[1].encode() * 4, int(sys.argv[2]))
open("/tmp/written", "w").close()
while not os.path.exists("/tmp/go"):
    time.sleep(0.1)
try:
    os.close(file)
except OSError as error:
    print(error.strerror)
"""


def test_a_volumes_files_through_the_api(region, garage, command_line):
    volume, big = Volume.create("Data"), os.urandom(20 * MIB + 1)
    written = volume.write_file("a/b/big", big, mode=0o600, uid=7)
    assert (written.path, written.size, written.mode, written.uid) == ("/a/b/big", len(big), 384, 7)
    assert Volume.connect(volume.volume_id).read_file("/a/b/big", format="bytes") == big
    volume.write_file("/é &?.txt", "")
    assert volume.read_file("/é &?.txt") == ""
    assert [it.path for it in volume.list("/", depth=2)] == ["/a", "/a/b", "/é &?.txt"]
    assert volume.update_metadata("/a", mode=0o700).mode == 0o700
    assert volume.make_dir("/x/y", force=True).type == "directory"
    for mistake, words in [
        (lambda: volume.write_file("/a/b/big", "x", force=False), "exists already"),
        (lambda: volume.write_file("/a", "x"), "is a folder"),
        (lambda: volume.make_dir("/a/b/big/c"), "not a folder"),
        (lambda: volume.write_file("n" * 256, "x"), "too long"),
        (lambda: Volume.create("data"), "exists already"),
    ]:
        with pytest.raises(VolumeException, match=words):
            mistake()
    with pytest.raises(NotFoundException):
        volume.read_file("/../outside")
    assert command_line.json("store", "check", env=os.environ | garage.env)["blobs"] >= 1

    deleted = "forkyard_collection_deleted_bytes_total"

    def collected():
        region.delete_automatic_backups()
        return sum(region.metric(f"control-{n}", deleted) for n in (1, 2, 3))

    before = collected()
    volume.remove("/a")
    assert not volume.exists("/a/b")
    wait_for("its bytes to leave the store", lambda: collected() - before > len(big))

    with new_team(region) as team:
        team.set_quotas(storedBytes=4)
        own = Volume.create("data", api_key=team.key)
        own.write_file("one", "12345")
        with pytest.raises(SandboxException, match="quota of 4 stored bytes"):
            own.write_file("two", "1")


def test_a_volume_outlives_sandboxes_is_shared_by_forks_and_is_not_rolled_back(
    region, command_line
):
    command_line("volume", "create", "data")
    volume, big = Volume.connect("data"), os.urandom(3 * MIB + 5)
    volume.write_file("/in/big", big)
    parent = start("base", volume_mounts={"/data": volume})
    assert parent.get_info().volume_mounts == [{"name": "data", "path": "/data"}]
    assert shell(parent, "sha256sum </data/in/big").split()[0] == hashlib.sha256(big).hexdigest()
    work = """cd /data; mkdir d; echo one >d/f; echo two >>d/f; mv d e; ln -s e/f link
        cp -p /bin/true . && ./true; truncate -s 2 in/big; rmdir e 2>&1; cat link; ls -a e"""
    assert shell(parent, work).split(": ")[-1] == "Directory not empty\none\ntwo\n.\n..\nf"
    assert shell(parent, "stat -c %Y /bin/true /data/true | uniq | wc -l") == "1"
    assert volume.read_file("/in/big", format="bytes") == big[:2]
    assert volume.get_info("/link").target == "e/f"
    parent.files.write("/data/by-sdk", "sent")
    assert volume.read_file("/by-sdk") == "sent"

    snapshot = parent.create_snapshot().snapshot_id
    child = fork(parent, "other-host")
    shell(child, "echo child >/data/shared")
    shell(parent, "touch /tmp/undone")
    path = f"/sandboxes/{parent.sandbox_id}/rollback"
    region.api("POST", path, json={"snapshotID": snapshot}).raise_for_status()
    assert shell(parent, "cat /data/shared; ls /tmp") == "child"
    assert shell(start(snapshot), "ls -A /data") == ""
    region.api("DELETE", f"/templates/{snapshot}")

    child.pause()
    parent.kill()
    assert "is mounted by 1 sandboxes" in command_line.refusal("volume", "rm", "data")
    assert shell(child.connect(), "cat /data/shared") == "child"
    child.kill()
    later = command_line("create", "--volume=data:/mnt/x")
    assert command_line.sh(later, "cat /mnt/x/e/f") == "one\ntwo"
    assert "the guest needs" in command_line.refusal("create", "--volume=data:/etc/")


def test_two_writers_never_mix_a_file_or_lose_a_line_unknowingly(region):
    volume = Volume.create("data")
    first = start("base", volume_mounts={"/data": "data"})
    writers = {"a": first, "b": fork(first, "other-host")}
    script = """for n in $(seq 15); do
        echo {0}$n >>/data/log; head -c 300000 /dev/zero | tr '\\0' {0} >/data/whole
    done"""
    with ThreadPoolExecutor() as pool:
        runs = [pool.submit(shell, it, script.format(name)) for name, it in writers.items()]
        wait_for("a first version", lambda: volume.exists("whole") and volume.read_file("whole"))
        while not all(run.done() for run in runs):
            assert volume.read_file("whole") in ("a" * 300_000, "b" * 300_000)
        assert [run.result() for run in runs] == ["", ""]
    expected = [f"{name}{n}" for name in writers for n in range(1, 16)]
    assert sorted(volume.read_file("log").split()) == sorted(expected)

    volume.write_file("record", "........")
    commands = []
    for offset, (name, writer) in zip((0, 4), writers.items(), strict=True):
        writer.files.write("edit.py", IN_PLACE)
        commands.append(writer.commands.run(f"python3 edit.py {name} {offset}", background=True))
        wait_for("its write", lambda writer=writer: writer.files.exists("/tmp/written"))
    told = []
    for writer, command in zip(writers.values(), commands, strict=True):
        writer.files.write("/tmp/go", "")
        told.append(command.wait().stdout)
    assert (told, volume.read_file("record")) == (["", "Stale file handle\n"], "aaaa....")
