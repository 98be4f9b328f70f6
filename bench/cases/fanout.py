"""A fork of many children in one call, against as many bare VMM restores (floors)."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial

from harness import host
from harness.bare import BareVm, Image
from harness.bench import SMALL_MIB, Bench
from harness.client import Sandbox

ROUNDS = 3
WIDTH = 32
OURS = f"{WIDTH} children"


def run(bench: Bench) -> None:
    # The floors start either as many at once as a worker starts from one snapshot, or all at once.
    # The quicker of the two is the baseline.
    concurrencies = {
        f"{WIDTH} floors, {count} at once": count for count in (host.cores() + 1, WIDTH)
    }
    with bench.region() as client, bench.image(client) as template:
        parent = bench.parent(client)
        # A worker keeps as many empty VMMs as its last wide fork took, so the first is slower.
        fork(bench, f"{OURS}, the first time", parent)
        baselines = (partial(floors, bench, template, *each) for each in concurrencies.items())
        bench.take_turns(ROUNDS, lambda: fork(bench, OURS, parent), *baselines)
    best = min((f"{name}: last answer" for name in concurrencies), key=bench.results.median)
    bench.results.compare("fanout_vs_floor", f"{OURS}: last answer", best)


def fork(bench: Bench, name: str, parent: Sandbox) -> None:
    contents = parent.fill(SMALL_MIB)
    host.wait_for_quiet()
    children = parent.fork_many(WIDTH)
    with ThreadPoolExecutor(host.cores()) as pool:
        list(pool.map(Sandbox.first_command, children))
        bench.results.add(f"{name}: last first command", "ms", children[0].start.watch.total())
        list(pool.map(lambda child: child.check(contents), children))
    bench.results.add(f"{name}: first answer", "ms", children[0].start.total_ms)
    bench.results.add(f"{name}: last answer", "ms", children[-1].start.total_ms)
    for child in children:
        for phase in ("restore", "guest"):
            bench.results.add(f"{name}: each one's {phase}", "ms", child.start.phases_ms[phase])
        child.kill()


def floors(bench: Bench, template: Image, name: str, at_once: int) -> None:
    with ExitStack() as stack:
        vms = [stack.enter_context(BareVm(template, mapped=True)) for _ in range(WIDTH)]
        host.wait_for_quiet()
        watch = host.Stopwatch()
        with ThreadPoolExecutor(at_once) as pool:
            list(pool.map(BareVm.load, vms))
            bench.results.add(f"{name}: last answer", "ms", watch.total())
        with ThreadPoolExecutor(host.cores()) as pool:
            list(pool.map(BareVm.first_command, vms))
        bench.results.add(f"{name}: last first command", "ms", watch.total())
