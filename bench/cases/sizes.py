"""Guests with more memory and more processors, against the usual one."""

from contextlib import ExitStack
from functools import partial
from itertools import product

from harness.bench import SMALL_MIB, Bench
from harness.client import Sandbox
from region import MIB

ROUNDS = 4
# Each shape is a number of vCPUs and of MiB.
SHAPES = [(1, 512), (1, 4096), (2, 512), (4, 512)]
# This is more than fits below the guest's memory hole at 3 GiB.
MAX_DIRTY_MIB = 3328


def run(bench: Bench) -> None:
    with ExitStack() as stack:
        parents = {}
        for vcpus, mib in SHAPES:
            region = bench.region(f"--base-vcpus={vcpus}", f"--base-memory-mib={mib}")
            parents[f"{mib} MiB, {vcpus} vCPU"] = bench.parent(stack.enter_context(region))
        bench.take_turns(ROUNDS, *(partial(sample, bench, *each) for each in parents.items()))
        name = "4096 MiB, 1 vCPU"
        bench.fork_once(f"fork, 3.25 GiB dirty of {name}", parents[name], MAX_DIRTY_MIB)
    usual, *others = parents
    for name, what in product(others, ("create, {}", "fork, {}", "fork, {}: parent paused")):
        ours = what.format(name)
        theirs = what.format(usual)
        bench.results.compare(what.format(f"{name} against {usual}"), ours, theirs)


def sample(bench: Bench, name: str, parent: Sandbox) -> None:
    bench.sample_create(f"create, {name}", parent.client)
    with bench.sample_fork(f"fork, {name}", parent, SMALL_MIB) as child:
        vmm = parent.client.region.vmm_of(child.worker, child.id)
        bench.results.add(f"fork, {name}: the child's own memory", "MiB", vmm.own_bytes() / MIB)
