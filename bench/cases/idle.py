"""Sandboxes that have done a job and fallen idle: what they cost, and how quickly they wake."""

import time
from concurrent.futures import ThreadPoolExecutor

from garage import Garage
from harness import host
from harness.bench import Bench
from harness.client import Client, Sandbox
from harness.guest import Contents
from limited_region import LimitedRegion
from region import MIB

SANDBOXES = 64
GUEST_MIB = 1024
JOB_MIB = 300
KEPT_MIB = 32
JOB = f"python3 -c 'import os; print(len(os.urandom(1 << 20) * {JOB_MIB}) >> 20)'"
# This is twice the time after which a worker shrinks a sandbox by default.
IDLE_SECONDS = 60
WOKEN = 16
CHILDREN = 8
RESERVED = "idle sandboxes: reserved"
HELD = "idle sandboxes: held"
SHRUNK = "next command, shrunk"
UNSHRUNK = "next command, not shrunk"


def run(bench: Bench) -> None:
    # A store in a folder would have its page cache charged to the worker, or hide the worker's.
    with bench.folder() as folder, Garage(folder) as garage:
        options = [f"--base-memory-mib={GUEST_MIB}", f"--store={garage.store}"]
        with bench.measured_region(*options, env=garage.env) as region:
            client = Client(region)
            with ThreadPoolExecutor(host.cores()) as pool:
                jobs = [pool.submit(do_job, bench, client) for _ in range(bench.rounds(SANDBOXES))]
            kept = dict(job.result() for job in jobs)
            time.sleep(IDLE_SECONDS)
            bench.results.add(RESERVED, "MiB", len(kept) * GUEST_MIB)
            measure_worker(bench, region)
            for sandbox in list(kept)[:WOKEN]:
                wake(bench, sandbox)
            for sandbox, contents in kept.items():
                sandbox.check(contents)
            parent, *others = kept
            for sandbox in others:
                sandbox.kill()
            measure_children(bench, parent, kept[parent])
    bench.results.compare("reserved_vs_held", RESERVED, HELD)
    bench.results.compare("a shrunk sandbox's next command against another's", SHRUNK, UNSHRUNK)


def do_job(bench: Bench, client: Client) -> tuple[Sandbox, Contents]:
    sandbox = bench.parent(client)
    sandbox.expect(JOB, str(JOB_MIB))
    return sandbox, sandbox.fill(KEPT_MIB)


def measure_worker(bench: Bench, region: LimitedRegion) -> None:
    """Measures all the RAM of the worker, its pager and its VMMs, as the kernel counts it."""
    cgroup = region.cgroup
    charged = cgroup.charged_bytes()
    stat = cgroup.stat()
    parts = {
        "processes' own pages": stat["active_anon"] + stat["inactive_anon"] - stat["shmem"],
        "layers": stat["shmem"],
        "page cache": cgroup.cache_bytes(),
    }
    parts["the kernel's own"] = charged - sum(parts.values())
    parts["mapped files that are charged elsewhere"] = cgroup.mapped_from_elsewhere_bytes()
    bench.results.add(HELD, "MiB", sum(parts.values()) / MIB)
    for name, size in parts.items():
        bench.results.add(f"{HELD}: {name}", "MiB", size / MIB)
    bench.results.add("idle sandboxes: the worker's disk", "MiB", region.disk_bytes() / MIB)


def wake(bench: Bench, sandbox: Sandbox) -> None:
    """Times a shrunk sandbox's next command, and the same command once the sandbox is awake."""
    if not sandbox.client.region.memory_of(sandbox.id)["shrunk"]:
        raise AssertionError(f"sandbox {sandbox.id} has not shrunk in {IDLE_SECONDS} s")
    for name in (SHRUNK, UNSHRUNK):
        watch = host.Stopwatch()
        sandbox.first_command()
        bench.results.add(name, "ms", watch.total())
        # The idle guests keep a small machine from ever falling quiet, so this pause is fixed.
        time.sleep(0.5)


def measure_children(bench: Bench, parent: Sandbox, contents: Contents) -> None:
    """Measures children that have run one command, before and after they shrink."""
    children = parent.fork_many(bench.rounds(CHILDREN))
    for child in children:
        child.first_command()
    for seconds in (1, IDLE_SECONDS):
        time.sleep(seconds)
        name = f"a child's own memory, idle for {seconds} s"
        for child in children:
            vmm = child.client.region.vmm_of(child.worker, child.id)
            own = vmm.own_bytes()
            bench.results.add(name, "MiB", own / MIB)
            bench.results.add(f"{name}: the emulator's", "MiB", (own - vmm.guest_bytes()) / MIB)
    for child in children:
        child.check(contents)
