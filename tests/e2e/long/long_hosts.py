"""A host that is worn, stalled, short of room or cut off. Each test has a region of its own."""

import os
import random
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest
from e2b import Sandbox

from garage import BUCKET, Garage
from region import MIB, Region, stop, wait_for
from sandboxes import ask_keeper, create, fork, shell, start_keeper

WORKER = "worker-1"


@pytest.fixture
def host(binary, scratch):
    options = ["--workers=1", "--accelerator=tcg", "--worker-memory-mib=16384"]
    with Region(binary, scratch / "region", options) as region:
        yield region
        print(*(region.folder / f"{WORKER}.log").read_text().splitlines()[-40:], sep="\n")


def devices(region: Region) -> list[str]:
    lines = Path(f"/proc/{region.nodes[WORKER]['pid']}/net/dev").read_text().splitlines()
    return [line.split(":")[0].strip() for line in lines[2:]]


def is_refusing(region: Region) -> bool:
    return region.metric(WORKER, "forkyard_worker_refusing") == 1


def refusal(region: Region, path: str = "/sandboxes") -> str:
    answer = region.api("POST", path, json={"templateID": "base"} if path == "/sandboxes" else {})
    return answer.text


def test_five_hundred_creates_with_failures_leave_the_host_at_its_baseline(host):
    def footprint() -> dict[str, int]:
        pids = [host.nodes[WORKER]["pid"], host.pager_of(WORKER).pid]
        links = []
        for descriptor in (each for pid in pids for each in Path(f"/proc/{pid}/fd").iterdir()):
            with suppress(FileNotFoundError):
                links.append(str(descriptor.readlink()))
        return {
            "processes": len(host.processes()),
            "devices": len(devices(host)),
            "namespaces": sum(link.startswith("net:") for link in links),
            "taps": links.count("/dev/net/tun"),
            "descriptors": len(links),
            "files": len(list((host.folder / WORKER / "scratch").rglob("*"))),
        }

    def use(number: int) -> bool:
        answer = host.api("POST", "/sandboxes", json={"templateID": "base", "timeout": 600})
        if number % 10 == 0:
            # The victim may be any VMM: one that is being made, is starting, or runs.
            with suppress(IndexError, ProcessLookupError):
                os.kill(random.choice(host.vmms(WORKER)).pid, signal.SIGKILL)
        if answer.is_success:
            host.api("DELETE", f"/sandboxes/{answer.json()['sandboxID']}")
        return answer.is_success

    with host.down(WORKER, spare_vmms=0):
        pass
    assert use(1)
    wait_for("the first to go", lambda: not host.vmms(WORKER))
    time.sleep(7)
    baseline = footprint()
    with ThreadPoolExecutor(3) as pool:
        assert sum(pool.map(use, range(500))) > 400
    assert host.metric(WORKER, "forkyard_run_failures_total") > 0
    assert host.api("GET", "/v2/sandboxes").json() == []

    def excess() -> dict[str, int]:
        return {name: n - baseline[name] for name, n in footprint().items() if n > baseline[name]}

    with suppress(TimeoutError):
        wait_for("the baseline", lambda: not excess(), 60)
    assert excess() == {}


def test_a_stalled_pager_costs_its_worker_the_lease_until_it_goes_on(host):
    sandbox = create()
    pager = host.pager_of(WORKER).pid
    stop(pager)
    try:
        wait_for("its lease to lapse", lambda: host.detail(sandbox.sandbox_id)["workerSilent"])
        assert host.metric(WORKER, "forkyard_pager_stalled") == 1
    finally:
        os.kill(pager, signal.SIGCONT)
    wait_for("its lease", lambda: not host.detail(sandbox.sandbox_id)["workerSilent"])
    assert shell(fork(sandbox, "same-host"), "echo on") == "on"


def test_with_nothing_to_adopt_a_worker_starts_a_pager_of_its_own(host):
    old = host.pager_of(WORKER).pid
    with host.down(WORKER):
        pass
    assert host.pager_of(WORKER).pid != old
    assert shell(create(), "echo on") == "on"


def test_a_superseded_worker_ends_its_pager_and_vmms(host, scratch):
    sandbox = create()
    pid = host.nodes[WORKER]["pid"]
    old = {pid, host.pager_of(WORKER).pid, *(vmm.pid for vmm in host.vmms(WORKER))}
    listen = {key: "127.0.0.1:0" for key in ("listen", "proxy_listen", "metrics_listen")}
    enter = ["nsenter", f"--net=/proc/{pid}/ns/net"]
    host.start_worker(WORKER, enter, dir=str(scratch / "twin"), **listen)
    assert WORKER in host.why_it_ends(sandbox.sandbox_id)
    wait_for("them to end", lambda: not old & {process.pid for process in host.processes()})

    # Starting the superseded worker again, as a reboot would, must not cost its twin any sandbox.
    assert host.start_worker(WORKER, [], **listen).wait() == 78
    assert (
        f"delete {host.folder / WORKER}/superseded" in (host.folder / f"{WORKER}.log").read_text()
    )


def test_without_a_lease_only_a_sandbox_with_failover_is_frozen_and_its_clock_is_put_right(host):
    request = {"templateID": "base", "autosave": {"everySeconds": 3600, "failover": True}}
    created = host.api("POST", "/sandboxes", json=request).raise_for_status().json()
    fenced, free = Sandbox.connect(created["sandboxID"], timeout=600), create()
    assert shell(free, "echo on") == "on"
    waiting = fenced.commands.run("sleep 12; echo late", background=True, timeout=300)
    with ThreadPoolExecutor() as pool:
        with host.stalled("control-1"):
            late = pool.submit(waiting.wait)
            wait_for("the freeze", lambda: host.metric(WORKER, "forkyard_fence_freezes_total"))
            assert shell(free, "echo on") == "on"
            with pytest.raises(Exception, match=fenced.sandbox_id):
                fenced.files.write("refused", "", request_timeout=120)
            assert not late.done()
        assert late.result().stdout == "late\n"
    earliest = time.time()
    assert earliest - 0.5 < float(shell(fenced, "date +%s.%N")) < time.time() + 0.5
    assert not fenced.files.exists("refused")
    assert host.detail(fenced.sandbox_id)["epoch"] == 1


def test_a_worker_short_of_memory_refuses_starts_and_forks_but_pauses(host):
    sandbox = create()
    sandbox.files.write("note", "kept")
    with host.down(WORKER, reserve_memory_mib=1 << 30):
        pass
    assert is_refusing(host)
    assert "short of memory" in refusal(host)
    assert "short of memory" in refusal(host, f"/sandboxes/{sandbox.sandbox_id}/fork")
    sandbox.pause()
    wait_for("even its spares to go", lambda: not host.vmms(WORKER))
    with host.down(WORKER):
        pass
    wait_for("it to take work", lambda: "short of" not in refusal(host))
    assert sandbox.connect().files.read("note") == "kept"


def test_a_sandbox_on_a_worker_that_refuses_work_is_forked_to_another(binary, scratch):
    options = ["--workers=2", "--accelerator=tcg", "--worker-memory-mib=16384"]
    with Region(binary, scratch / "region", options) as region:
        sandbox = create()
        sandbox.files.write("note", "kept")
        worker = region.worker_of(sandbox.sandbox_id)
        with region.down(worker, reserve_memory_mib=1 << 30):
            pass
        wait_for("it to refuse work", lambda: region.metric(worker, "forkyard_worker_refusing"))
        assert fork(sandbox, "other-host").files.read("note") == "kept"


@pytest.fixture
def small_disk(scratch):
    disk = scratch / "disk"
    disk.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=400M", "tmpfs", disk], check=True)
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


def test_a_full_disk_makes_a_guest_wait_and_costs_it_nothing(small_disk, host):
    def fill() -> None:
        with suppress(OSError), (small_disk / "filler").open("ab", buffering=0) as filler:
            while True:
                filler.write(bytes(MIB))

    def waits() -> bool:
        """Each thing that the pager gives up lets the guest go on for a moment."""
        fill()
        said = log.read_text()
        time.sleep(3)
        return "a guest waits" in said and log.read_text().count("/pager") == said.count("/pager")

    folder, log = str(small_disk / "worker"), host.folder / f"{WORKER}.log"
    wait_for("a spare", lambda: host.vmms(WORKER))
    with host.down(WORKER, dir=folder):
        wait_for("the pager, with nothing to keep, to end", lambda: not host.vmms(WORKER))
    writer, idle = create(), create()
    idle.files.write("/dev/shm/note", "kept")
    fill()
    wait_for("it to refuse work", lambda: is_refusing(host))
    assert "short of disk" in refusal(host)
    wait_for("its cache to go", lambda: host.metric(WORKER, "forkyard_cache_bytes") == 0)

    write = "head -c 40M /dev/urandom | tee data | md5sum >/dev/shm/sum; sync"
    writer.commands.run(write, background=True, timeout=600)
    wait_for("the guest to wait", waits)
    answer = host.api("POST", f"/sandboxes/{writer.sandbox_id}/pause")
    assert answer.is_error and "is full" in answer.text
    assert host.detail(writer.sandbox_id)["state"] == "running"
    with host.down(WORKER, dir=folder):
        fill()

    (small_disk / "filler").unlink()
    wait_for("it to take work", lambda: not is_refusing(host))
    shell(writer, "until [ -s /dev/shm/sum ]; do sleep 0.1; done; sync")
    assert shell(writer, "dd if=data iflag=direct bs=1M | md5sum") == shell(
        writer, "cat /dev/shm/sum"
    )
    assert idle.files.read("/dev/shm/note") == "kept"


def test_a_layer_that_is_mostly_overwritten_is_rewritten_and_no_longer_held(binary, scratch):
    options = ["--workers=1", "--accelerator=tcg"]
    with Region(binary, scratch / "region", options) as region:

        def largest() -> list[Path]:
            layers = (region.folder / "store").glob("*/layers/*")
            return [layer for layer in set(layers) - template if layer.stat().st_size > 30 * MIB]

        def cached() -> set[str]:
            return {file.name for file in (region.folder / WORKER / "cache").iterdir()}

        template = set((region.folder / "store").glob("*/layers/*"))
        sandbox = create()
        start_keeper(sandbox, 1)
        checksum = ask_keeper(sandbox, "checksum")
        write = "dd if=/dev/urandom of=data bs=1M oflag=direct conv=notrunc count="
        shell(sandbox, write + "40")
        tail = shell(sandbox, "tail -c 2M data | md5sum")
        sandbox.pause()
        [sparse] = largest()
        sandbox.connect()
        assert shell(sandbox, "dd if=data iflag=direct bs=1M skip=38 | md5sum") == tail
        assert sparse.name in cached()
        shell(sandbox, write + "38")
        sandbox.pause()
        # Control says that a layer is dead only once no snapshot names it and no worker holds it.
        wait_for("the cache to drop it", lambda: sparse.name not in cached())
        sandbox.connect()
        assert shell(sandbox, "dd if=data iflag=direct bs=1M skip=38 | md5sum") == tail
        assert ask_keeper(sandbox, "checksum") == checksum
        sandbox.kill()
        wait_for("the cache to empty", lambda: cached() <= {layer.name for layer in template})


def test_a_restart_hands_a_new_key_to_the_pager_but_never_a_wrong_one(binary, scratch):
    with Garage(scratch) as garage:
        options = ["--workers=1", "--accelerator=tcg", f"--store={garage.store}"]
        with Region(binary, scratch / "region", options, garage.env) as region:
            sandbox, log = create(), region.folder / f"{WORKER}.log"
            pager, key = region.pager_of(WORKER).pid, f"GK{'7' * 24}"
            sandbox.files.write("note", "kept")
            with region.down(WORKER):
                region.node_env["AWS_ACCESS_KEY_ID"] = key
            wait_for("the refusal", lambda: "the store cannot be used" in log.read_text())
            sandbox.create_snapshot()

            garage.admin("key", "import", "--yes", key, garage.secret)
            garage.admin("bucket", "allow", "--read", "--write", garage.bucket(), "--key", key)
            garage.admin("bucket", "alias", "--local", key, garage.bucket(), BUCKET)
            wait_for("the handover", lambda: "using the worker's key" in log.read_text())
            garage.admin("key", "delete", "--yes", garage.key)
            sandbox.pause()
            assert sandbox.connect().files.read("note") == "kept"
            assert region.pager_of(WORKER).pid == pager
