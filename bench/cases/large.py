"""A parent with 1 GiB in use: its fork, its pause, and the memory that its children take."""

from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

from harness import host
from harness.bare import BareVm, Image
from harness.bench import LARGE_GUEST, LARGE_MIB, SMALL_MIB, Bench
from harness.client import Sandbox
from harness.copies import bare_parent, state_file
from region import MIB, Process

ROUNDS = 5
CHILDREN = 16
OURS = "fork, 1 GiB dirty"
SMALL = "fork, 16 MiB dirty of 1.5 GiB"
COPY = "full copy, 1 GiB dirty"
FAMILY = f"memory of a parent and {CHILDREN} children"
COPIES = f"memory of {CHILDREN + 1} VMs"


def run(bench: Bench) -> None:
    with bench.region(LARGE_GUEST) as client, bare_parent(bench, client) as (image, bare):
        large = bench.parent(client)
        small = bench.parent(client)
        bench.take_turns(
            ROUNDS,
            lambda: full_copy(bench, image, bare),
            lambda: bench.fork_once(OURS, large, LARGE_MIB),
            lambda: bench.fork_once(SMALL, small, SMALL_MIB),
        )
        small.kill()
        measure_family_memory(bench, large)
        large.kill()
        measure_copies_memory(bench, image, bare)
    bench.results.compare("full_copy_vs_fork", COPY, OURS)
    bench.results.compare("pause_1024_vs_16", f"{OURS}: parent paused", f"{SMALL}: parent paused")
    bench.results.compare("memory_vs_copies", FAMILY, COPIES)


def full_copy(bench: Bench, image: Image, parent: BareVm) -> None:
    contents = parent.fill(LARGE_MIB)
    with BareVm(image, mapped=False) as child, state_file() as state:
        host.wait_for_quiet()
        watch = host.Stopwatch()
        parent.save(state.fileno())
        saved_ms = watch.lap()
        child.set_state_file(state.fileno())
        bench.results.add_start(COPY, child.load(watch, save=saved_ms), child)
        bench.results.add(f"{COPY}: parent paused", "ms", saved_ms)
        child.check(contents)


def measure_family_memory(bench: Bench, parent: Sandbox) -> None:
    """Measures all of a worker's memory: its own, its pager's, its VMMs', and its layers
    and cache.
    """
    contents = parent.fill(LARGE_MIB)
    children = parent.fork_many(CHILDREN)
    with ThreadPoolExecutor(host.cores()) as pool:
        list(pool.map(lambda sandbox: sandbox.check(contents), [parent, *children]))
    host.wait_for_quiet()
    region = parent.client.region
    worker = region.nodes[parent.worker]["pid"]
    running = {region.vmm_of(it.worker, it.id).pid for it in [parent, *children]}
    # Layers and cache are counted whole, because the processes' shares would leave out the pages
    # that none has mapped.
    parts: dict[str, float] = defaultdict(float)
    parts["layers"] = parent.metric("forkyard_layer_memory_bytes")
    parts["cache"] = parent.metric("forkyard_cache_bytes")
    for process in (it for it in region.processes() if worker in (it.pid, it.parent)):
        unused = "spare VMMs" if process.is_vmm() else "worker and pager"
        owner = "emulators" if process.pid in running else unused
        guest = process.guest_bytes() if process.pid in running else 0
        parts["guests' private pages"] += guest
        parts[owner] += process.own_bytes() + process.memory("Pss_File") - guest
    bench.results.add(FAMILY, "MiB", sum(parts.values()) / MIB)
    for name, size in parts.items():
        bench.results.add(f"{FAMILY}: {name}", "MiB", size / MIB)
    for child in children:
        child.kill()


def measure_copies_memory(bench: Bench, image: Image, parent: BareVm) -> None:
    """Adds up each copy's private memory. The copies run one at a time, which gives the same sum
    and needs less of the host.
    """
    contents = parent.fill(LARGE_MIB)
    used = 0
    with state_file() as state:
        parent.save(state.fileno())
        for _ in range(CHILDREN + 1):
            with BareVm(image, mapped=False, huge_pages=False) as copy:
                copy.set_state_file(state.fileno())
                copy.load()
                copy.check(contents)
                used += Process.of(copy.process.pid).own_bytes()
    bench.results.add(COPIES, "MiB", used / MIB)
