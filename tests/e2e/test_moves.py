"""Draining a worker, and losing one. The tests share a region, and leave it as they found it."""

import os
import signal
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from e2b import Sandbox

from command_line import CommandLine
from region import Region, wait_for
from sandboxes import LIFETIME_SECONDS, ask_keeper, create, fork, shell, start_keeper


@pytest.fixture(scope="module")
def pair(binary):
    with (
        tempfile.TemporaryDirectory(prefix="forkyard-test-") as folder,
        Region(binary, Path(folder, "region"), ["--accelerator=tcg"]) as region,
    ):
        yield region


def create_saved(region, **autosave) -> Sandbox:
    body = {"timeout": LIFETIME_SECONDS, "autosave": autosave}
    answer = region.api("POST", "/v2/sandboxes", json=body).raise_for_status()
    return Sandbox.connect(answer.json()["sandboxID"])


def await_save(region, sandbox):
    """Waits for a save that was ordered after this call, as the second from now surely was."""
    for _ in range(2):
        last = region.detail(sandbox.sandbox_id)["savedAt"]
        wait_for("a save", lambda t=last: region.detail(sandbox.sandbox_id)["savedAt"] != t)


def test_a_drain_moves_sandboxes_with_their_memory_ids_and_urls(binary, pair, scratch):
    sandbox = create()
    home = pair.worker_of(sandbox.sandbox_id)
    start_keeper(sandbox, 16)
    checksum = ask_keeper(sandbox, "checksum")
    shell(sandbox, "echo served >page; python3 -m http.server 8000 >/dev/null 2>&1 &")
    child = fork(sandbox, "same-host")

    def visit():
        """Sends a HEAD, since a move breaks an answer whose body is half sent."""
        url, host = pair.env["E2B_API_URL"] + "/page", {"Host": sandbox.get_host(8000)}
        answer = pair.http.head(url, headers=host)
        return answer.status_code, answer.headers.get("Content-Length")

    def keep_visiting():
        return {visit() for _ in iter(drained.is_set, True)}

    wait_for("its server", lambda: visit() == (200, "7"))
    drained = threading.Event()
    with CommandLine(binary, scratch) as cli, ThreadPoolExecutor() as pool:
        visits = pool.submit(keep_visiting)
        try:
            done = cli.attempt("worker", "drain", home)
        finally:
            drained.set()
        assert done.returncode == 0, done
        assert visits.result() == {(200, "7")}
        for moved in (sandbox, child):
            detail = pair.detail(moved.sandbox_id)
            assert moved.sandbox_id in done.stdout and detail["workerID"] != home
            move = detail["lastMove"]
            assert (move["cause"], move["from"], move["restoredTo"]) == ("drain", home, None)
            assert ask_keeper(moved, "checksum") == checksum
        elsewhere = {"Forkyard-Placement": "other-host"}
        # A fork that the drained worker could hold would wait for room before it is refused.
        path = f"/sandboxes/{child.sandbox_id}/fork"
        refusal = pair.api("POST", path, headers=elsewhere, json={"count": 500})
        assert refusal.status_code == 503 and "draining" in refusal.text
        cli.attempt("worker", "undrain", home).check_returncode()
    back = fork(child, "other-host")
    assert pair.worker_of(back.sandbox_id) == home
    for each in (sandbox, child, back):
        each.kill()


def test_a_lost_host_costs_only_what_was_neither_paused_nor_saved(pair):
    saved = create_saved(pair, everySeconds=1, failover=True)
    home, path = pair.worker_of(saved.sandbox_id), f"/sandboxes/{saved.sandbox_id}"
    shell(saved, "echo saved >/dev/shm/note")
    paused, waits, killed = plain = [fork(saved, "same-host") for _ in range(3)]
    for sandbox in plain:
        off = {"everySeconds": None}
        pair.api("PUT", f"/sandboxes/{sandbox.sandbox_id}/autosave", json=off).raise_for_status()
    paused.pause()
    await_save(pair, saved)
    old_vmms = {pair.vmm_of(home, sandbox.sandbox_id).pid for sandbox in (saved, killed)}

    with pair.stalled(home):
        assert killed.kill()
        wait_for("a failover", lambda: pair.detail(saved.sandbox_id)["workerID"] != home)
        assert shell(saved, "cat /dev/shm/note; echo new >/dev/shm/note") == "saved"
        # This connects afresh by id, since `paused` still sends the header that placed its fork.
        assert shell(Sandbox.connect(paused.sandbox_id), "cat /dev/shm/note") == "saved"
        assert pair.detail(waits.sandbox_id)["workerSilent"]
    detail = pair.detail(saved.sandbox_id)
    assert (detail["epoch"], detail["lastMove"]["cause"]) == (2, "failover")
    wait_for("the old runs to end", lambda: not old_vmms & {it.pid for it in pair.vmms(home)})
    assert [shell(it, "cat /dev/shm/note") for it in (saved, waits)] == ["new", "saved"]

    for body, words in [({"everySeconds": 0}, "1 to 86400"), ({"failover": True}, "how often")]:
        refusal = pair.api("PUT", f"{path}/autosave", json=body)
        assert refusal.status_code == 400 and words in refusal.text
    for each in (saved, paused, waits):
        each.kill()


def test_a_saved_sandbox_whose_vmm_dies_is_left_paused_at_its_last_save(pair):
    sandbox = create_saved(pair, everySeconds=1)
    shell(sandbox, "echo saved >/dev/shm/note")
    await_save(pair, sandbox)
    vmm = pair.vmm_of(pair.worker_of(sandbox.sandbox_id), sandbox.sandbox_id)
    os.kill(vmm.pid, signal.SIGKILL)
    wait_for("its pause", lambda: pair.detail(sandbox.sandbox_id)["state"] == "paused")
    detail = pair.detail(sandbox.sandbox_id)
    assert detail["lastMove"]["cause"] == "lost" and "it failed" in detail["pausedBecause"]
    assert sandbox.connect().files.read("/dev/shm/note") == "saved\n"
    sandbox.kill()


def test_a_sandbox_that_asked_to_be_kept_outlives_its_vmm(pair):
    pair.point_sdk_here()
    sandbox = create(lifecycle={"on_timeout": "pause"})
    name = sandbox.sandbox_id
    assert pair.detail(name)["autosave"] == {"everySeconds": 60, "failover": False}
    os.kill(pair.vmm_of(pair.worker_of(name), name).pid, signal.SIGKILL)
    wait_for("it to be paused", lambda: pair.detail(name)["state"] == "paused")
    assert pair.detail(name)["lastMove"]["cause"] == "lost"
    assert shell(sandbox.connect(), "echo back") == "back"
    sandbox.kill()
