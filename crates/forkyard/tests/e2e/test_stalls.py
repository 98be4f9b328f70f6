"""A node that stops for a while and comes back costs nobody a sandbox."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from region import Region, wait_for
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
