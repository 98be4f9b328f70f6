"""Lifecycles that take a long wait, or a region of their own."""

import os
import signal
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

from e2b import Sandbox

from region import Region, wait_for
from sandboxes import ask_keeper, create, fork, shell, start_keeper


def test_the_clock_is_right_after_thirty_seconds_in_the_store(region):
    sandbox = create()
    # A first run warms `date` up, so that its start-up later hides little of a clock error.
    shell(sandbox, "date")
    snapshot = sandbox.create_snapshot().snapshot_id
    sandbox.pause()
    time.sleep(30)
    for restore in (sandbox.connect, lambda: Sandbox.create(snapshot)):
        restored = restore()
        earliest = time.time()
        guest = float(shell(restored, "date +%s.%N"))
        assert earliest - 0.5 < guest < time.time() + 0.5
    Sandbox.delete_snapshot(snapshot)


def test_a_paused_sandbox_outlives_its_worker_and_a_key_outlives_the_leader(binary, scratch):
    with Region(binary, scratch / "region", ["--controls=3", "--accelerator=tcg"]) as region:
        key = str(uuid.uuid4())
        sandbox = Sandbox.create(idempotency_key=key, timeout=1800)
        home = region.worker_of(sandbox.sandbox_id)
        start_keeper(sandbox, 16)
        checksum = ask_keeper(sandbox, "checksum")

        def leaders():
            controls = (node for node in region.nodes if node.startswith("control"))
            return [node for node in controls if region.metric(node, "forkyard_raft_leader")]

        os.kill(region.nodes[wait_for("a leader", leaders)[0]]["pid"], signal.SIGKILL)
        assert Sandbox.create(idempotency_key=key, timeout=1800).sandbox_id == sandbox.sandbox_id

        sandbox.pause()
        os.kill(region.nodes[home]["pid"], signal.SIGKILL)
        sandbox.connect()
        assert region.worker_of(sandbox.sandbox_id) != home
        assert ask_keeper(sandbox, "checksum") == checksum


def test_checkpoints_that_grow_too_large_lose_their_oldest(region):
    sandbox = create()
    path = f"/sandboxes/{sandbox.sandbox_id}"
    region.api("PUT", f"{path}/checkpoints", json={"keep": 64}).raise_for_status()
    # Each command changes over 200 MiB, and the limit is four times 512 MiB.
    commands = [f"yes {round} | head -c 200M >/dev/shm/large" for round in range(14)]
    for command in commands:
        shell(sandbox, command)
        # A capture in between hides nothing from the count.
        fork(sandbox, "same-host").kill()
    kept = [entry["command"] for entry in region.api("GET", f"{path}/checkpoints").json()]
    assert 4 < len(kept) <= 12 and kept == commands[-len(kept) :]
    region.api("POST", f"{path}/undo").raise_for_status()
    assert shell(sandbox, "tail -c 1M /dev/shm/large | sed -n 2p") == "12"


def test_a_fork_of_a_guest_that_waits_for_the_store_waits_with_it(region, garage):
    parent = create()
    start_keeper(parent, 32)
    checksum = ask_keeper(parent, "checksum")
    streaming = fork(parent, "other-host")
    region.wait_until_durable(streaming.sandbox_id)
    with ThreadPoolExecutor() as pool:
        with garage.stalled():
            # The checksum makes the guest need a page from the store. Its client may give up.
            pool.submit(ask_keeper, streaming, "checksum")
            time.sleep(5)
            path = f"/sandboxes/{streaming.sandbox_id}/fork"
            forked = pool.submit(region.api, "POST", path, json={"timeout": 600})
            # This wait is longer than any other step of a VMM may take.
            time.sleep(130)
            assert not forked.done()
        [child] = forked.result().json()
    for sandbox in (streaming, Sandbox.connect(child["sandbox"]["sandboxID"])):
        assert ask_keeper(sandbox, "checksum") == checksum
