"""Chooses the hosts that faults act on, and records what each fault did."""

import random
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from load.workload import Workload
from region import wait_for
from rig.cluster import Cluster
from rig.host import Host

# One worker is always left to take sandboxes in.
MAX_WORKERS_AT_ONCE = 2
# How much longer a fault is kept up if it has yet to take effect.
EFFECT_WITHIN_SECONDS = 10


@dataclass
class Fault:
    kind: str
    rng: random.Random
    seconds: float
    began: float = field(default_factory=time.time)
    ended: float = float("inf")
    host: str | None = None
    sandbox: str | None = None
    # How many processes, packets, requests or sandboxes were hit. A fault with none does not count.
    hits: int = 0

    def set_target(self, host: Host) -> Host:
        self.host = host.name
        self.began = time.time()
        return host

    def sustain(self, hits: Callable[[], int], within: float = EFFECT_WITHIN_SECONDS) -> None:
        time.sleep(self.seconds)
        deadline = time.monotonic() + within
        while not (count := hits()) and time.monotonic() < deadline:
            time.sleep(0.3)
        self.hits = count


class Targets:
    def __init__(self, cluster: Cluster, workload: Workload) -> None:
        self.cluster = cluster
        self.workload = workload
        self._taken: set[Host] = set()
        self._lock = threading.Lock()

    def leader(self, fault: Fault) -> Host:
        return fault.set_target(wait_for("a leader", self.cluster.leader))

    def follower(self, fault: Fault) -> Host:
        leader = wait_for("a leader", self.cluster.leader)
        return fault.set_target(fault.rng.choice([c for c in self.cluster.controls if c != leader]))

    def is_busy(self, worker: Host) -> bool:
        return any(it.worker() == worker.name for it in self.workload.tracker.live())

    @contextmanager
    def worker(self, fault: Fault, wanted: Callable[[Host], bool] | None = None) -> Iterator[Host]:
        """Reserves a worker that is up and has no other fault. It prefers one that `wanted`
        accepts, or by default a busy one.
        """

        def take(suits: Callable[[Host], bool]) -> Host | None:
            with self._lock:
                if len(self._taken) < MAX_WORKERS_AT_ONCE:
                    for host in fault.rng.sample(self.cluster.workers, len(self.cluster.workers)):
                        if host not in self._taken and suits(host) and host.find("pager"):
                            self._taken.add(host)
                            return host
            return None

        host = None
        with suppress(TimeoutError):
            host = wait_for("a worker", lambda: take(wanted or self.is_busy), 20 if wanted else 5)
        host = host or wait_for("a worker", lambda: take(lambda _: True), 300)
        try:
            yield fault.set_target(host)
        finally:
            self._taken.remove(host)
