"""The control nodes by themselves, with simulated workers."""

import json

from harness import host
from harness.bench import Bench

ROUNDS = 4
KEYS = {"1": "placements against etcd's puts, 1 at once", "64": "commits_vs_etcd"}
# The number of workers and of sandboxes in each region.
REGIONS = [(100, 10_000), (1000, 100_000)]
MEASURES = {
    "placement_ms": ("a placement", "ms"),
    "creates_and_kills_a_second": ("creates, each with its kill", "a second"),
    "slowest_commit_ms": ("the slowest commit of a burst that takes in a compaction", "ms"),
    "assignment_bytes_a_placement": ("assignment traffic for a placement", "bytes"),
    "leader_mib": ("the leader's memory", "MiB"),
    "follower_mib": ("a follower's memory", "MiB"),
    "idle_leader_cores": ("an idle leader's load", "cores"),
    "failover_ms": ("from the leader's death to a commit", "ms"),
    "restart_ms": ("from a node's restart until it has caught up", "ms"),
}


def commits(bench: Bench) -> None:
    host.wait_for_quiet()
    with bench.folder() as folder:
        rates = json.loads(bench.tool("commits", bench.binary, folder, bench.rounds(ROUNDS)))
    for clients, sides in rates.items():
        ours = f"placements, {clients} at once"
        theirs = f"etcd's puts, {clients} at once"
        bench.results.add(ours, "a second", *sides["forkyard"])
        bench.results.add(theirs, "a second", *sides["etcd"])
        bench.results.compare(KEYS[clients], ours, theirs)


def scale(bench: Bench) -> None:
    names = [f"{workers:,} workers, {sandboxes:,} sandboxes" for workers, sandboxes in REGIONS]
    for name, (workers, sandboxes) in zip(names, REGIONS, strict=True):
        host.wait_for_quiet()
        with bench.folder() as folder:
            figures = json.loads(bench.tool("scale", bench.binary, folder, workers, sandboxes))
        for key, (what, unit) in MEASURES.items():
            values = figures[key] if isinstance(figures[key], list) else [figures[key]]
            bench.results.add(f"{name}: {what}", unit, *values)
    for what, _ in MEASURES.values():
        small, large = (f"{name}: {what}" for name in names)
        bench.results.compare(f"ten times the region: {what}", large, small)
