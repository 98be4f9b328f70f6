"""Pause, resume, snapshots, rollback and families, through the E2B SDK where it has the verb."""

import json
import uuid
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest
from e2b import Sandbox, SandboxException, SandboxNotFoundException, SandboxQuery, SandboxState

from conftest import WORKERS
from garage import BUCKET
from region import MIB, wait_for
from sandboxes import LIFETIME_SECONDS, ask_keeper, create, fork, shell, start_keeper

ELSEWHERE = {"Forkyard-Placement": "other-host"}
BOOT_ID = "/proc/sys/kernel/random/boot_id"


def call(region, method, sandbox, verb="", **options):
    return region.api(method, f"/sandboxes/{sandbox.sandbox_id}{verb}", **options)


def is_paused(sandbox) -> bool:
    return sandbox.get_info().state == SandboxState.PAUSED


def handle(answer) -> Sandbox:
    return Sandbox.connect(answer["sandboxID"])


def test_every_file_outlives_five_pauses(region):
    sandbox = create()
    for number in range(5):
        sandbox.files.write(f"notes/{number}", f"note {number}")
        assert sandbox.pause()
        assert not sandbox.pause() and not sandbox.is_running()
        sandbox.connect()
        notes = [sandbox.files.read(entry.path) for entry in sandbox.files.list("notes")]
        assert sorted(notes) == [f"note {earlier}" for earlier in range(number + 1)]


def test_a_pause_frees_its_host_and_resumes_on_another_with_its_processes(region):
    sandbox = create()
    home = region.worker_of(sandbox.sandbox_id)
    start_keeper(sandbox, 32)
    checksum = ask_keeper(sandbox, "checksum")
    vmm = max(region.vmms(home), key=lambda vmm: vmm.memory("RssAnon"))
    sandbox.pause()
    detail = call(region, "GET", sandbox).json()
    assert (detail["state"], detail["durable"], detail["expiresAt"]) == ("paused", True, None)
    wait_for("its run to end", lambda: region.metric(home, "forkyard_runs") == 0)
    wait_for("its VMM to end", lambda: vmm.pid not in {other.pid for other in region.vmms(home)})

    def connect(_):
        return call(region, "POST", sandbox, "/connect", headers=ELSEWHERE).status_code

    with ThreadPoolExecutor(4) as pool:
        assert sorted(pool.map(connect, range(4))) == [200, 200, 200, 201]
    assert {home, region.worker_of(sandbox.sandbox_id)} == set(WORKERS)

    # Most of its memory is still in the store while the guest takes and frees pages.
    shell(sandbox, f"python3 -c 'for _ in range(4): bytes([1]) * {64 * MIB}'")
    assert ask_keeper(sandbox, "checksum") == checksum


def test_a_pause_or_a_resume_without_memory_boots_from_the_disk(region):
    sandbox = Sandbox.create(timeout=LIFETIME_SECONDS, envs={"KEPT": "yes"})
    first = sandbox.files.read(BOOT_ID)
    sandbox.files.write("note", "never synced")
    sandbox.pause(mode="filesystem")
    sandbox.connect()
    second = sandbox.files.read(BOOT_ID)
    assert shell(sandbox, "sync; echo $KEPT $(cat note)") == "yes never synced"

    sandbox.pause()
    sandbox.connect(on_resume="reboot")
    assert len({first, second, sandbox.files.read(BOOT_ID)}) == 3
    assert sandbox.files.read("note") == "never synced"


def test_a_store_that_refuses_writes_leaves_the_sandbox_running(region, garage):
    sandbox = create()
    shell(sandbox, "echo kept >/dev/shm/note")
    with garage.refusing_writes():
        with pytest.raises(SandboxException, match="store"):
            sandbox.pause()
        with pytest.raises(SandboxException, match="store"):
            sandbox.create_snapshot(name="refused")
    assert not is_paused(sandbox) and shell(sandbox, "cat /dev/shm/note") == "kept"
    assert sandbox.list_snapshots().next_items() == []

    assert sandbox.pause()
    assert shell(sandbox.connect(api_headers=ELSEWHERE), "cat /dev/shm/note") == "kept"


def test_a_paused_sandbox_whose_objects_are_gone_says_so_and_can_be_killed(region, garage):
    sandbox = create()
    sandbox.pause()
    snapshot = call(region, "GET", sandbox, "/tree").json()["sandboxes"][0]["snapshotID"]
    keys = [key for key in garage.objects() if snapshot in key]
    assert keys
    for key in keys:
        garage.s3.delete_object(Bucket=BUCKET, Key=key)

    refusal = call(region, "POST", sandbox, "/connect", headers=ELSEWHERE).json()
    assert (refusal["code"], refusal["kind"]) == (500, "infrastructure")
    assert snapshot in refusal["message"]
    assert is_paused(sandbox)
    assert sandbox.kill() and not sandbox.kill()


def test_a_timeout_pauses_traffic_wakes_and_retention_ends(region):
    lifecycle = {"on_timeout": "pause", "auto_resume": True}
    sandbox = Sandbox.create(timeout=LIFETIME_SECONDS, lifecycle=lifecycle)
    assert sandbox.get_info().lifecycle["on_timeout"] == "pause"
    boot = sandbox.files.read(BOOT_ID)
    sandbox.set_timeout(0)
    wait_for("the pause", lambda: is_paused(sandbox))
    assert sandbox.get_metrics() == [] and is_paused(sandbox)
    assert sandbox.files.read(BOOT_ID) == boot and not is_paused(sandbox)

    sandbox.set_paused_retention(3600)
    assert sandbox.get_info().paused_expires_at is None
    sandbox.pause()
    info = sandbox.get_info()
    assert info.paused_expires_at - info.end_at == timedelta(hours=1)
    sandbox.set_paused_retention(None)
    assert sandbox.get_info().paused_expires_at is None
    sandbox.set_paused_retention(1)
    wait_for("its retention", lambda: "longer than its" in call(region, "GET", sandbox).text)


def test_lists_filter_and_page_over_running_and_paused_sandboxes(region):
    tag = {"a b": "c&=+% é"}
    older, newer = (Sandbox.create(metadata=tag) for _ in range(2))
    other = create()
    older.pause()

    def ids(order=None, **query):
        pages, found = Sandbox.list(SandboxQuery(**query), limit=1, order=order), []
        while pages.has_next:
            found += [info.sandbox_id for info in pages.next_items()]
        return found

    assert ids(metadata=tag) == [newer.sandbox_id, older.sandbox_id]
    assert ids("asc") == [older.sandbox_id, newer.sandbox_id, other.sandbox_id]
    assert ids(state=[SandboxState.PAUSED]) == [older.sandbox_id]
    assert ids(state=[SandboxState.RUNNING], metadata=tag) == [newer.sandbox_id]
    assert ids(started_after=other.get_info().started_at) == [other.sandbox_id]


def test_metrics_come_from_the_guest_and_keep_to_their_range(region):
    sandbox, began = create(), datetime.now(UTC)
    [before] = sandbox.get_metrics()
    shell(sandbox, "fallocate -l 32M large")
    [after] = sandbox.get_metrics(start=began, end=began + timedelta(hours=1))
    assert after.disk_used - before.disk_used >= 32 * MIB
    assert 0 < after.mem_used < after.mem_total <= 512 * MIB
    assert sandbox.get_metrics(end=began - timedelta(minutes=1)) == []
    assert sandbox.pause(strict=True)


def test_a_snapshot_outlives_its_sandbox_until_it_is_deleted_or_expires(region):
    source = Sandbox.create(timeout=LIFETIME_SECONDS, envs={"A": "source", "B": "source"})
    older = source.create_snapshot(name="warm")
    shell(source, "echo in memory >/dev/shm/note")
    newer = source.create_snapshot(name="Warm")
    # An idle guest may change no page at all.
    shell(source, "true")
    brief = call(region, "POST", source, "/snapshots", json={"ttlSeconds": 1}).json()
    assert brief["expiresAt"] and brief["memory"] and brief["exclusiveBytes"] > 0
    source.kill()

    def listed():
        pages, found = Sandbox.list_snapshots(sandbox_id=source.sandbox_id, limit=1), []
        while pages.has_next:
            found += [(info.snapshot_id, info.names) for info in pages.next_items()]
        return found

    lasting = [(newer.snapshot_id, ["warm"]), (older.snapshot_id, [])]
    wait_for("the brief one to expire", lambda: listed() == lasting)
    made = Sandbox.create("warm", envs={"B": "own"})
    body = {"children": [{"envVars": {"A": "child"}}]}
    [child] = region.api("POST", "/snapshots/warm/fork", json=body).json()
    assert Sandbox.delete_snapshot("warm") and Sandbox.delete_snapshot(older.snapshot_id)
    assert not Sandbox.delete_snapshot(newer.snapshot_id) and listed() == []
    with pytest.raises(SandboxException, match="warm was not found"):
        Sandbox.create("warm")

    show = "echo $A $B $(cat /dev/shm/note)"
    assert shell(made, show) == "source own in memory"
    assert shell(handle(child["sandbox"]), show) == "child source in memory"


def test_snapshots_of_a_paused_sandbox_are_deleted_apart(region):
    source = create()
    shell(source, "echo memory >/dev/shm/note")
    source.pause()
    century = {"ttlSeconds": 100 * 365 * 24 * 3600}
    lasting = call(region, "POST", source, "/snapshots", json=century).json()["snapshotID"]
    source.create_snapshot(name="brief")
    assert Sandbox.delete_snapshot("brief") and source.kill()
    assert shell(Sandbox.create(lasting, api_headers=ELSEWHERE), "cat /dev/shm/note") == "memory"
    assert Sandbox.delete_snapshot(lasting)


def test_a_snapshot_of_the_disk_alone_has_what_was_never_synced(region):
    source = create()
    shell(source, "echo memory >/dev/shm/note; echo disk >note")
    disk = call(region, "POST", source, "/snapshots", json={"memory": False}).json()["snapshotID"]
    show = "cat note /dev/shm/note 2>/dev/null | xargs"
    assert shell(Sandbox.create(disk, api_headers=ELSEWHERE), show) == "disk"
    assert shell(source, show) == "disk memory"
    assert Sandbox.delete_snapshot(disk)


def test_more_commands_at_once_than_checkpoints_all_run(region):
    sandbox = create()
    call(region, "PUT", sandbox, "/checkpoints", json={"keep": 1}).raise_for_status()
    with ThreadPoolExecutor(8) as pool:
        assert "".join(pool.map(lambda n: shell(sandbox, f"echo {n}"), range(8))) == "01234567"
    keyed = call(region, "POST", sandbox, "/undo", headers={"Idempotency-Key": "once"})
    assert keyed.status_code == 400 and "Idempotency-Key" in keyed.text
    assert len(call(region, "GET", sandbox, "/checkpoints").json()) == 1


def test_a_rollback_keeps_the_id_and_token_and_undo_brings_memory_back(region):
    sandbox = create()
    token = call(region, "GET", sandbox).json()["envdAccessToken"]
    start_keeper(sandbox, 4)
    checksum = ask_keeper(sandbox, "checksum")
    snapshot = sandbox.create_snapshot().snapshot_id
    shell(sandbox, "pkill -f 'keeper.p[y]'; touch later")

    def go_back(verb, **body):
        answer = call(region, "POST", sandbox, verb, json=body).raise_for_status().json()
        assert (answer["sandboxID"], answer["envdAccessToken"]) == (sandbox.sandbox_id, token)
        return answer

    missing = call(region, "POST", sandbox, "/rollback", json={"snapshotID": "nothing"})
    assert missing.status_code == 404 and sandbox.files.exists("later")
    go_back("/rollback", snapshotID=snapshot)
    assert ask_keeper(sandbox, "checksum") == checksum and not sandbox.files.exists("later")
    assert call(region, "POST", sandbox, "/undo").status_code == 409
    Sandbox.delete_snapshot(snapshot)

    call(region, "PUT", sandbox, "/checkpoints", json={"keep": 2}).raise_for_status()
    commands = ["touch one", "touch two", "pkill -f 'keeper.p[y]'; rm one two"]
    for command in commands:
        shell(sandbox, command)
    checkpoints = call(region, "GET", sandbox, "/checkpoints").json()
    assert [checkpoint["command"] for checkpoint in checkpoints] == commands[1:]
    assert go_back("/undo")["undone"] == commands[2]
    assert sandbox.files.exists("two")
    go_back("/rollback", snapshotID=checkpoints[0]["snapshotID"])
    assert sandbox.files.exists("one") and not sandbox.files.exists("two")
    assert ask_keeper(sandbox, "checksum") == checksum


def test_a_tree_shows_who_came_from_whom_and_a_subtree_dies_at_once(region):
    root = create()
    root.files.write("note", "before")
    child, sibling = root.fork(count=2)
    root.files.write("note", "the root's")
    child.pause()
    body = {"children": [{"metadata": {"try": "1"}}]}
    lines = call(
        region, "POST", child, "/fork", json=body, headers={"Accept": "application/x-ndjson"}
    )
    [line] = map(json.loads, lines.text.splitlines())
    grandchild = handle(line["sandbox"])
    assert grandchild.get_info().metadata == {"try": "1"}
    assert grandchild.files.read("note") == "before"
    grandchild.files.write("note", "the grandchild's")
    assert sibling.files.read("note") == "before"
    root.kill()

    tree = call(region, "GET", root, "/tree").json()
    assert {node["sandboxID"]: (node["parentID"], node["state"]) for node in tree["sandboxes"]} == {
        root.sandbox_id: (None, "ended"),
        child.sandbox_id: (root.sandbox_id, "paused"),
        sibling.sandbox_id: (root.sandbox_id, "running"),
        grandchild.sandbox_id: (child.sandbox_id, "running"),
    }
    assert sorted(snapshot["durable"] for snapshot in tree["snapshots"]) == [False, True]
    assert all(snapshot["exclusiveBytes"] > 0 for snapshot in tree["snapshots"])
    everyone = region.api("GET", "/tree").json()["sandboxes"]
    assert all(node in everyone for node in tree["sandboxes"])

    killed = call(region, "DELETE", child, "/tree").json()["killed"]
    assert sorted(killed) == sorted([child.sandbox_id, grandchild.sandbox_id])
    with pytest.raises(SandboxNotFoundException):
        child.connect()
    assert sibling.is_running() and not grandchild.is_running()


# Started before the fork, it answers with a UUID and its seeded generator's next number.
DRAWER = """
import os, random, signal, socket, uuid
signal.signal(signal.SIGUSR1, lambda *_: random.seed(os.urandom(16)))
server = socket.create_server(("127.0.0.1", 7000))
if os.fork():
    os._exit(0)
os.close(1), os.close(2)
while True:
    with server.accept()[0] as client:
        client.recv(100)
        client.sendall(f"{uuid.uuid4()} {random.random()}\\n".encode())
"""


def test_children_differ_in_randomness_and_a_hook_reseeds_a_generator(region):
    parent = create()
    parent.files.write("drawer.py", DRAWER)
    shell(parent, "python3 drawer.py")

    def distinct(children):
        draws = [ask_keeper(child, "draw").split() for child in children]
        return [len(set(column)) for column in zip(*draws, strict=True)]

    assert distinct(parent.fork(count=8)) == [8, 1]
    hook = "/etc/forkyard/after-fork.d/reseed"
    parent.files.write(hook, "#!/bin/sh\npkill -USR1 -f drawer.py\n", user="root")
    shell(parent, f"sudo chmod +x {hook}")
    assert distinct(fork(parent, "same-host") for _ in range(2)) == [2, 2]


def test_creates_with_one_key_are_one_create(region):
    key = str(uuid.uuid4())
    with ThreadPoolExecutor(3) as pool:
        made = list(pool.map(lambda _: Sandbox.create(idempotency_key=key), range(3)))
    [only] = Sandbox.list().next_items()
    assert [sandbox.sandbox_id for sandbox in made] == [only.sandbox_id] * 3
    assert all(sandbox.is_running() for sandbox in made)
    with pytest.raises(SandboxException, match="other arguments"):
        Sandbox.create(idempotency_key=key, envs={"A": "b"})
    made[0].kill()
    with pytest.raises(SandboxException, match="use a new key"):
        Sandbox.create(idempotency_key=key)


def test_what_is_too_large_or_cannot_be_had_is_refused_and_starts_nothing(region):
    for options, words in [
        ({"metadata": {"a": "b" * 70_000}}, "metadata holds"),
        ({"envs": {f"V{number}": "" for number in range(1025)}}, "1025 entries"),
        ({"envs": {"A": "b" * (2 * MIB)}}, "the body is over"),
        ({"network": {"allow_out": ["192.0.2.1:80"]}}, "allowOut"),
    ]:
        with pytest.raises(SandboxException, match=words):
            Sandbox.create(**options)

    parent = Sandbox.create(envs={"A": "b" * 100_000}, allow_internet_access=False)
    parent.update_network({"deny_out": ["0.0.0.0/0"]})
    for body in [{"children": [{}, {"envVars": {"B": "c" * 100_000}}]}, {"count": 1000}]:
        refusal = call(region, "POST", parent, "/fork", json=body).json()
        assert (refusal["code"], refusal["kind"]) == (400, "request"), refusal
    assert [info.sandbox_id for info in Sandbox.list().next_items()] == [parent.sandbox_id]
