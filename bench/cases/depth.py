"""A fork at the end of a long lineage, against one at its start."""

from harness.bench import SMALL_MIB, Bench
from harness.client import Sandbox

ROUNDS = 16
GENERATION = 50
FIRST = "fork at generation 1"
DEEP = f"fork at generation {GENERATION}"
# Each generation leaves a file in the guest's memory and on its disk, for all its descendants.
LEAVE = "head -c 512K /dev/urandom >left-{0} && cksum left-{0} >>sums && sync"
CHECK = "cksum $(cut -d ' ' -f 3 sums) | cmp - sums && wc -l <sums"


def run(bench: Bench) -> None:
    with bench.region() as client:
        ancestor = bench.parent(client)
        ancestor.run(LEAVE.format(0))
        root = ancestor.snapshot()
        # The lineage stops two short: a sample's parent is a new child of the last ancestor, and
        # that parent's child is the last generation.
        for generation in range(1, GENERATION - 1):
            ancestor.fill(SMALL_MIB)
            parent = ancestor
            ancestor = ancestor.fork()
            parent.kill()
            ancestor.run(LEAVE.format(generation))

        def sample(name: str, parent: Sandbox, files: int) -> None:
            with bench.sample_fork(name, parent, SMALL_MIB) as child:
                child.expect(CHECK, str(files))
            parent.kill()

        bench.take_turns(
            ROUNDS,
            lambda: sample(FIRST, client.create(root), 1),
            lambda: sample(DEEP, ancestor.fork(), GENERATION - 1),
        )
    bench.results.compare("depth_50_vs_1", DEEP, FIRST)
