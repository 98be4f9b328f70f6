"""A node that stops for a while and comes back costs nobody a sandbox."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from builds import start
from region import Region, stop, wait_for
from sandboxes import create, shell


@pytest.fixture
def small(binary, scratch):
    with Region(binary, scratch / "region", ["--workers=1", "--accelerator=tcg"]) as region:
        yield region


def test_a_resume_may_take_longer_than_the_timeout_that_it_asks_for(small):
    sandbox = create()
    shell(sandbox, "echo kept >/dev/shm/note")
    sandbox.pause()
    with ThreadPoolExecutor() as pool:
        with small.stalled("worker-1"):
            resumed = pool.submit(sandbox.connect, timeout=5)
            time.sleep(6)
        resumed.result().set_timeout(300)
    assert shell(sandbox, "cat /dev/shm/note") == "kept"


def test_an_undo_that_meets_a_silent_worker_is_done_when_it_returns(small):
    sandbox = create()
    path = f"/sandboxes/{sandbox.sandbox_id}"
    small.api("PUT", f"{path}/checkpoints", json={"keep": 1}).raise_for_status()
    sandbox.files.write("note", "kept")
    shell(sandbox, "rm note")
    with small.stalled("worker-1"):
        answer = small.api("POST", f"{path}/undo")
    assert (answer.status_code, answer.headers["Should-Retry"]) == (503, "false")
    assert 'undo of "rm note"' in answer.json()["message"]
    wait_for("its lease", lambda: not small.api("GET", path).json()["workerSilent"])
    assert sandbox.files.read("note") == "kept"


def test_a_sandbox_in_use_is_not_idle_for_having_had_no_quorum(small):
    sandbox = create()
    command = sandbox.commands.run("read -r word; echo $word", background=True, stdin=True)
    lifecycle = f"/v1/sandboxes/{sandbox.sandbox_id}/lifecycle"
    bearer = {"Authorization": f"Bearer {small.env['E2B_API_KEY']}"}
    small.api("PATCH", lifecycle, json={"ttl_seconds": 3}, headers=bearer).raise_for_status()
    attached = sandbox.commands.connect(command.pid)
    with small.stalled("control-1"):
        time.sleep(6)
    time.sleep(6)
    sandbox.commands.send_stdin(command.pid, "alive\n")
    assert attached.wait().stdout == "alive\n"


def test_a_snapshot_that_is_ordered_during_a_resume_outlives_a_kill(small):
    sandbox = create()
    shell(sandbox, "echo kept >/dev/shm/note")
    sandbox.pause()
    wait_for("its run to end", lambda: small.metric("worker-1", "forkyard_runs") == 0)
    path, pager = f"/sandboxes/{sandbox.sandbox_id}", small.pager_of("worker-1").pid

    def is_ordered():
        return "kept as" in small.api("GET", f"{path}/story").text

    with ThreadPoolExecutor() as pool:
        # The run cannot start while its pager is stopped.
        stop(pager)
        try:
            pool.submit(small.api, "POST", f"{path}/connect", json={"timeout": 300})
            wait_for("the resume", lambda: small.api("GET", path).json()["state"] == "running")
            kept = pool.submit(small.api, "POST", f"{path}/snapshots", json={})
            wait_for("the order", is_ordered)
            sandbox.kill()
        finally:
            os.kill(pager, signal.SIGCONT)
        snapshot = kept.result().raise_for_status().json()["snapshotID"]
    assert shell(start(snapshot), "cat /dev/shm/note") == "kept"
