"""A create and a small fork, against the least that the VMM could take."""

from harness.bench import SMALL_MIB, Bench

ROUNDS = 24


def run(bench: Bench) -> None:
    with bench.region() as client, bench.image(client) as template:
        parent = bench.parent(client)
        bench.take_turns(
            ROUNDS,
            lambda: bench.sample_floor("floor", template),
            lambda: bench.sample_create("create", client),
            lambda: bench.fork_once("fork", parent, SMALL_MIB),
        )
    bench.results.compare("create_vs_floor", "create", "floor")
    bench.results.compare("fork_vs_floor", "fork", "floor")
