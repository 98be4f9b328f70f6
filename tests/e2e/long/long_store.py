"""Collection, `store check` and backups. Each test has a bucket that starts empty."""

import json
from contextlib import contextmanager

import pytest
from e2b import Sandbox

from command_line import FAILED, CommandLine
from garage import BUCKET, Garage
from region import Region, inherit_sealing_keys, wait_for
from sandboxes import ask_keeper, create, fork, shell, start_keeper

WORKERS = ["worker-1", "worker-2"]


@pytest.fixture
def bucket(scratch, monkeypatch):
    (scratch / "garage").mkdir()
    with Garage(scratch / "garage") as server:
        for name, value in server.env.items():
            monkeypatch.setenv(name, value)
        yield server


@pytest.fixture
def start_region(binary, scratch, bucket):
    @contextmanager
    def start(name):
        options = [f"--store={bucket.store}", "--accelerator=tcg"]
        with (
            Region(binary, scratch / name, options, bucket.env) as region,
            CommandLine(binary, scratch) as cli,
        ):
            yield region, cli

    return start


def cached(region):
    return {
        file.name for worker in WORKERS for file in (region.folder / worker / "cache").iterdir()
    }


def test_deleting_everything_leaves_the_baseline_and_a_check_finds_damage(start_region, bucket):
    with start_region("region") as (region, cli):
        cluster = cli.json("cluster", "status")["clusterID"]
        baseline = bucket.objects()
        templates = {key.rpartition("/")[2] for key in bucket.layers()}

        def objects():
            region.delete_automatic_backups()
            return bucket.objects()

        parent = create()
        start_keeper(parent, 16)
        checksum = ask_keeper(parent, "checksum")
        child = fork(parent, "other-host")
        region.wait_until_durable(child.sandbox_id)
        doomed, kept = (cli("snapshot", it.sandbox_id) for it in (parent, child))
        child.pause()
        parent.kill()
        cli("snapshot", "rm", doomed)
        wait_for("its manifest to go", lambda: f"{cluster}/manifests/{doomed}" not in objects())
        assert ask_keeper(child.connect(), "checksum") == checksum
        assert cached(region) - templates

        foreign, orphan = f"{cluster}/notes", f"{cluster}/layers/{'0' * 32}-0"
        for key in (foreign, orphan):
            bucket.s3.put_object(Bucket=BUCKET, Key=key, Body=b"stray")
        found = cli.json("store", "check")
        assert found["damaged"] == [] and found["snapshots"] >= 2 and found["bytes"] > 16 << 20
        assert {"key": foreign, "bytes": 5, "foreign": True} in found["orphans"]

        child.kill()
        bucket.damage(key := max(set(bucket.layers()) - set(baseline), key=bucket.layers().get))
        done = cli.attempt("store", "check", "--json")
        assert done.returncode == FAILED and "damaged" in done.stderr
        causes = {it["snapshotID"]: it["cause"] for it in json.loads(done.stdout)["damaged"]}
        assert key.rpartition("/")[2] in causes[kept]
        assert f"damaged {kept}: " in cli.attempt("store", "check").stdout
        assert "no folder" in cli.refusal("store", "check", "--store=nowhere")

        cli("snapshot", "rm", kept)
        wait_for("the bucket's baseline", lambda: objects() == baseline | {foreign: 5})
        wait_for("the caches' baseline", lambda: cached(region) <= templates)
        assert "never deleted" in cli("store", "check")


def test_a_backup_is_restored_into_a_new_region_that_deletes_nothing_until_told(
    start_region, bucket, scratch
):
    with start_region("old") as (_, cli):
        paused, running = create(envs={"NOTE": "sealed"}), create()
        shell(paused, "echo kept >/dev/shm/note")
        cli("snapshot", paused.sandbox_id, "--name=warm")
        paused.pause()
        old = cli("cluster", "backup").partition("/")[0]
        # Only the backup keeps their objects now.
        paused.kill()
        cli("snapshot", "rm", "warm")
        assert cli.json("store", "check")["damaged"] == []

    def under(cluster):
        return {key for key in bucket.objects() if key.startswith(cluster)}

    inherit_sealing_keys(scratch / "old/certs", scratch / "new")
    with start_region("new") as (region, cli):
        before = under(old)
        assert "1 sandboxes, 1 snapshots" in cli("cluster", "restore", old)
        inherited = under(old)
        assert [key.rpartition("-")[2] for key in inherited ^ before] == ["restored"]
        new = cli.json("cluster", "status")["clusterID"]
        assert new != old
        assert "backup" in region.why_it_ends(running.sandbox_id)
        resumed = Sandbox.connect(paused.sandbox_id)
        made = Sandbox.create("warm")
        notes = [shell(it, "cat /dev/shm/note; echo $NOTE") for it in (resumed, made)]
        assert notes == ["kept\nsealed"] * 2
        resumed.pause()
        assert cli.json("store", "check")["damaged"] == []

        written = under(new)
        for sandbox in (resumed, made):
            sandbox.kill()
        cli("snapshot", "rm", "warm")
        wait_for("the check to find garbage", lambda: cli.json("store", "check")["leftovers"])
        assert under(old) == inherited and under(new) >= written

        assert "cluster backup" in cli.refusal("cluster", "retire", old)
        backup = cli("cluster", "backup")
        cli("cluster", "retire", old)
        cli("cluster", "delete-backup", backup)
        wait_for("the old prefix to empty", lambda: not under(old))
        wait_for("no orphan to be left", lambda: not cli.json("store", "check")["orphans"])
        assert shell(create(), "echo fine") == "fine"
