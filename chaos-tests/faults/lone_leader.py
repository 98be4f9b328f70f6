"""Kills the leader of a region that has no other fault, and times the gap in writes."""

import itertools
import threading
import time

from faults.processes import kill
from faults.targets import Fault, Targets
from region import wait_for


def kill_leader_alone(targets: Targets, fault: Fault) -> None:
    workload = targets.workload
    over = threading.Event()
    acknowledged: list[float] = []

    def commit() -> None:
        for it in workload.writer.sandboxes:
            path = f"/sandboxes/{it.sandbox.id}/paused-retention"
            if workload.api.call(None, "PUT", path, {"pausedRetentionSeconds": None}).ok:
                acknowledged.append(time.time())

    writer = workload.findings.repeat(commit, 0.02, until=over)
    try:
        wait_for("a write", lambda: acknowledged)
        kill(fault, targets.leader(fault), "control")
        restarted = time.time()
        wait_for("writes to go on", lambda: acknowledged[-1] > restarted)
    finally:
        over.set()
        writer.join()
    gaps = (later - earlier for earlier, later in itertools.pairwise(acknowledged))
    workload.findings.write_gaps.append(round(max(gaps), 3))
