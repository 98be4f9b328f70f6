"""Rounds of faults. In a round the lanes run side by side, each firing all of its kinds in turn.

The seed decides the order, the lengths and the choices. How they fall against the load is up to the
machine, so a seed makes a failure likelier and does not replay it.
"""

import random
import time
from collections.abc import Callable
from functools import partial

from faults import partitions, processes, storage
from faults.drain import drain, undrain_all
from faults.lone_leader import kill_leader_alone
from faults.membership import replace_control
from faults.targets import Fault, Targets
from findings import Findings, clock
from region import wait_for

Lane = dict[str, Callable[[Targets, Fault], None]]

ALONE: Lane = {"kill-leader-alone": kill_leader_alone}
LANES: list[Lane] = [
    # A new leader gives every worker a new lease, which would put off a failover. So the faults
    # that change the leader share the failover's lane.
    {
        "failover": partitions.force_failover,
        "kill-leader": processes.kill_leader,
        "stop-leader": processes.stop_leader,
        "partition-leader": partitions.partition_leader,
        "partition-one-way": partitions.partition_one_way,
        "lose-quorum": partitions.lose_quorum,
        "full-disk-control": storage.fill_control,
        "replace-control": replace_control,
    },
    {
        "kill-worker": processes.kill_worker,
        "kill-pager": processes.kill_pager,
        "kill-vmm": processes.kill_vmm,
        "kill-host": processes.kill_host,
        "stop-pager": processes.stop_pager,
    },
    {
        "stop-worker": processes.stop_worker,
        "partition-worker": partitions.partition_worker,
        "full-disk-worker": storage.fill_worker,
        "full-disk-spill": storage.fill_spill_disk,
        "drain": drain,
    },
    {
        "store-errors": partial(storage.degrade_store, "error"),
        "store-stalls": partial(storage.degrade_store, "stall"),
        "store-throttling": partial(storage.degrade_store, "throttle"),
        "store-short-reads": partial(storage.degrade_store, "short-read"),
    },
    {
        "kill-follower": processes.kill_follower,
        "kill-gateway": processes.kill_gateway,
        "stop-gateway": processes.stop_gateway,
        "lose-packets": partitions.lose_packets,
    },
]
KINDS = [kind for lane in [ALONE, *LANES] for kind in lane]

SHORT_SECONDS = (2.0, 3.5)
# From the second round on, some faults outlast a lease and its margin.
LONG_SECONDS = (8.0, 25.0)
LONG_SHARE = 0.2
# The longest rest before each fault of the shorter lanes, which makes them last about as long as
# the first lane.
REST_SECONDS = 9
# How many times a kind of fault is tried while it has never taken effect.
ATTEMPTS = 5


class Schedule:
    def __init__(self, targets: Targets, findings: Findings, rng: random.Random) -> None:
        self.targets = targets
        self.findings = findings
        self.rng = rng
        self.faults: list[Fault] = []

    def run(self, seconds: float) -> None:
        """Runs whole rounds, at least one, until the time is up or an invariant is violated."""
        deadline = time.monotonic() + seconds
        long_share = 0.0
        while True:
            self._run_lane(ALONE, random.Random(self.rng.random()), 0)
            rngs = [random.Random(self.rng.random()) for _ in LANES]
            lanes = [
                partial(self._run_lane, *it, long_share) for it in zip(LANES, rngs, strict=True)
            ]
            for thread in [self.findings.spawn(lane) for lane in lanes]:
                thread.join()
            wait_for("the region to heal", self.targets.cluster.is_healthy)
            undrain_all(self.targets)
            if time.monotonic() >= deadline or self.findings.violations:
                return
            long_share = LONG_SHARE

    def _run_lane(self, lane: Lane, rng: random.Random, long_share: float) -> None:
        for kind in rng.sample(list(lane), len(lane)):
            own = random.Random(rng.random())
            seconds = own.uniform(*(LONG_SECONDS if own.random() < long_share else SHORT_SECONDS))
            for _ in range(ATTEMPTS):
                time.sleep(own.uniform(0, 0.5 if lane in (ALONE, LANES[0]) else REST_SECONDS))
                self._fire(lane[kind], Fault(kind, own, seconds))
                if self.findings.counts["faults"][kind]:
                    break

    def _fire(self, act: Callable[[Targets, Fault], None], fault: Fault) -> None:
        self.faults.append(fault)
        act(self.targets, fault)
        fault.ended = time.time()
        self.findings.count("faults" if fault.hits else "faults without effect", fault.kind)
        target = " ".join(filter(None, [fault.kind, fault.host, fault.sandbox]))
        self.findings.note(f"{target}, since {clock(fault.began)}: {fault.hits} hit", aloud=True)
