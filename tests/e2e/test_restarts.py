"""A worker, a pager or a VMM is killed. These tests share a region of their own."""

import os
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest
from e2b import Sandbox

from region import Region, stop, wait_for
from sandboxes import ask_keeper, create, fork, shell, start_keeper

SPARES = 4


@pytest.fixture(scope="module")
def shared_region(binary, garage, tmp_path_factory):
    options = [f"--store={garage.store}", "--accelerator=tcg", "--worker-memory-mib=16384"]
    folder = tmp_path_factory.mktemp("restarts")
    with Region(binary, folder / "region", options, garage.env) as region:
        yield region
    shutil.rmtree(folder)


def slots(region: Region, worker: str) -> set[str]:
    """The network namespaces that a worker has open, besides its own."""
    process, links = Path(f"/proc/{region.nodes[worker]['pid']}"), set()
    for descriptor in (process / "fd").iterdir():
        with suppress(FileNotFoundError):
            links.add(str(descriptor.readlink()))
    links.discard(str((process / "ns" / "net").readlink()))
    return {link for link in links if link.startswith("net:")}


def log_of(region: Region, worker: str) -> str:
    return (region.folder / f"{worker}.log").read_text()


def test_a_killed_worker_adopts_what_lives_and_never_starts_again_what_died(region):
    sandbox = create()
    worker, path = region.worker_of(sandbox.sandbox_id), f"/sandboxes/{sandbox.sandbox_id}"
    start_keeper(sandbox, 8)
    checksum = ask_keeper(sandbox, "checksum")
    child, doomed, killed = (fork(sandbox, "same-host") for _ in range(3))
    region.api("PUT", f"{path}/checkpoints", json={"keep": 1}).raise_for_status()
    sandbox.files.write("note", "kept")
    shell(sandbox, "rm note")
    # Once the worker has gone, the guest prints more than fits in a pipe.
    chatter = "until [ -e go ]; do sleep 0.1; done; sleep 1; seq 20000 >/dev/ttyS0; touch said"
    child.commands.run(chatter, background=True, user="root", cwd="/tmp")
    child.files.write("/tmp/go", "")
    adopted = {region.vmm_of(worker, each.sandbox_id).pid for each in (sandbox, child)}
    before = {vmm.pid for vmm in region.vmms(worker)}

    with region.down(worker):
        os.kill(region.vmm_of(worker, doomed.sandbox_id).pid, signal.SIGKILL)
        assert killed.kill()
        time.sleep(2)

    assert "the VMM ended while its worker was restarting" in region.why_it_ends(doomed.sandbox_id)
    assert ask_keeper(child, "checksum") == checksum
    wait_for("the console to take it all", lambda: child.files.exists("/tmp/said"))
    wait_for("the rest to go", lambda: before & {v.pid for v in region.vmms(worker)} == adopted)
    assert region.metric(worker, "forkyard_runs_adopted_total") == 2

    # The checkpoint was in the pager alone, and must not have been taken again.
    region.api("POST", f"{path}/undo").raise_for_status()
    assert sandbox.files.read("note") == "kept"
    assert ask_keeper(fork(child, "other-host"), "checksum") == checksum

    def accounted_for() -> bool:
        folders = list((region.folder / worker / "scratch").glob("vm-*"))
        return len(region.vmms(worker)) == len(slots(region, worker)) == len(folders) == 2 + SPARES

    wait_for("each VMM to have one slot, and to be a run or a spare", accounted_for)


def test_a_worker_killed_in_the_middle_of_captures_leaves_its_guest_running_and_whole(region):
    sandbox = create()
    worker = region.worker_of(sandbox.sandbox_id)
    start_keeper(sandbox, 8)
    ask_keeper(sandbox, "churn")
    pager = region.pager_of(worker).pid
    in_jail = f"/proc/{region.vmm_of(worker, sandbox.sandbox_id).pid}/root/run"
    [folder] = (it for it in region.folder.glob("*/scratch/vm-*/run") if it.samefile(in_jail))
    with ThreadPoolExecutor() as pool:
        for delay in (0, 0.2):
            (folder / "save.sock").unlink(missing_ok=True)
            forked = pool.submit(fork, sandbox, "same-host")
            while not (folder / "save.sock").exists() and not forked.done():
                time.sleep(0.0005)
            # The guest has just been stopped. With the pager stalled too, the dead worker's request
            # for a capture is still unread when the next worker asks to take over.
            stop(pager)
            time.sleep(delay)
            with region.down(worker):
                os.kill(pager, signal.SIGCONT)
            with suppress(Exception):
                forked.result()
            for each in region.api("GET", "/v2/sandboxes").json():
                assert ask_keeper(Sandbox.connect(each["sandboxID"]), "audit") == "0 wrong"
    assert region.detail(sandbox.sandbox_id)["epoch"] == 1


def test_a_pause_and_a_loan_that_wait_for_the_store_outlive_their_worker(region, garage):
    sandbox = create()
    worker = region.worker_of(sandbox.sandbox_id)
    start_keeper(sandbox, 8)
    checksum = ask_keeper(sandbox, "checksum")

    def captures() -> int:
        return log_of(region, worker).count("captured")

    with garage.refusing_writes():
        borrower = fork(sandbox, "other-host")
        with region.down(worker):
            time.sleep(1)
        assert ask_keeper(borrower, "checksum") == checksum
    region.wait_until_durable(borrower.sandbox_id)

    # A guest's first flush runs code that its host has yet to fetch from the store.
    Sandbox.delete_snapshot(sandbox.create_snapshot().snapshot_id)
    made = captures()
    with ThreadPoolExecutor() as pool:
        with garage.stalled():
            paused = pool.submit(sandbox.pause)
            wait_for("the pause to be sealed", lambda: captures() > made)
            with region.down(worker):
                pass
        paused.result()
    # The guest stayed stopped throughout, so no second capture was needed.
    assert (captures(), region.metric(worker, "forkyard_runs_adopted_total")) == (made + 1, 0)
    assert ask_keeper(sandbox.connect(), "checksum") == checksum


def test_a_killed_vmm_or_pager_ends_its_sandboxes_with_the_reason_and_the_worker_goes_on(region):
    first = create()
    worker = region.worker_of(first.sandbox_id)
    second, paused = fork(first, "same-host"), fork(first, "same-host")
    paused.files.write("note", "kept")
    paused.pause()

    os.kill(region.vmm_of(worker, first.sandbox_id).pid, signal.SIGKILL)
    reason = region.why_it_ends(first.sandbox_id)
    assert "the VMM ended" in reason and "SIGKILL" in reason

    before = {process.pid for process in region.vmms(worker)}
    os.kill(region.pager_of(worker).pid, signal.SIGKILL)
    assert worker in region.why_it_ends(second.sandbox_id)
    paused.connect(api_headers={"Forkyard-Placement": "same-host"})
    assert (region.worker_of(paused.sandbox_id), paused.files.read("note")) == (worker, "kept")
    wait_for("its VMMs to be reaped", lambda: not before & {p.pid for p in region.processes()})


def test_a_url_never_reaches_the_sandbox_that_has_taken_its_place(region):
    def serve(name: str) -> Sandbox:
        wait_for("the slots to go", lambda: not slots(region, worker))
        sandbox = Sandbox.create(api_headers={"Forkyard-Placement": "same-host"})
        assert region.worker_of(sandbox.sandbox_id) == worker
        sandbox.files.write("name", name)
        return sandbox

    def name_at(sandbox: Sandbox, token_of: Sandbox):
        headers = {
            "E2b-Sandbox-Id": sandbox.sandbox_id,
            "E2b-Sandbox-Port": "49983",
            "X-Access-Token": token_of._envd_access_token,
        }
        return region.http.get(region.env["E2B_SANDBOX_URL"] + "/files?path=name", headers=headers)

    probe = Sandbox.create(api_headers={"Forkyard-Placement": "same-host"})
    worker = region.worker_of(probe.sandbox_id)
    with region.down(worker, spare_vmms=0):
        probe.kill()
    a = serve("a")
    assert name_at(a, a).text == "a"
    a.kill()
    b = serve("b")
    for _ in range(3):
        assert name_at(b, b).text == "b"
        assert name_at(a, a).is_error and name_at(a, b).is_error


def test_a_disk_is_held_to_its_limit(region):
    at_home = {"api_headers": {"Forkyard-Placement": "same-host"}}
    worker = region.worker_of(create(**at_home).sandbox_id)
    with region.down(worker, disk_mib_per_second=2):
        pass
    sandbox = create(**at_home)
    began = time.monotonic()
    shell(sandbox, "dd if=/dev/zero of=big bs=1M count=6 oflag=direct && cmp -n 6M big /dev/zero")
    # The throttle lets the first second's worth through at once.
    assert time.monotonic() - began >= 2
    assert region.metric(worker, "forkyard_disk_throttled_requests_total") > 0
