"""One chaos run from start to verdict. It must be alone in new namespaces, which clean up
after it.
"""

import random
import subprocess
import time
from contextlib import suppress
from pathlib import Path

from faults.schedule import Schedule
from faults.targets import Fault, Targets
from findings import Findings
from garage import Garage
from invariants import coverage, endings
from invariants.leftovers import Baseline
from invariants.recovery import RecoveryChecks
from load.workload import Workload
from region import START_SECONDS, wait_for
from rig import network
from rig.cluster import Cluster
from rig.store_proxy import StoreProxy


def start_proxy(garage: Garage, logs: Path, findings: Findings, rng: random.Random) -> StoreProxy:
    proxy = StoreProxy(garage.port, logs / "store.log", random.Random(rng.random()))
    findings.spawn(proxy.serve_forever)
    return proxy


def start(cluster: Cluster, findings: Findings) -> None:
    cluster.start(findings)

    def is_ready() -> bool:
        for host in cluster.hosts.values():
            if host.exits:
                raise RuntimeError(f"{host.name} did not start: {host.exits[0][1]}")
        has_base = any("base template is ready" in host.log_from(0) for host in cluster.workers)
        return has_base and cluster.is_healthy()

    wait_for("the region to start", is_ready, START_SECONDS)


def check_endings_and_history(
    programs: Path,
    cluster: Cluster,
    workload: Workload,
    faults: list[Fault],
    logs: Path,
    findings: Findings,
) -> None:
    """Checks that the faults explain every ending, and that the history is linearizable."""
    endings.check_sandboxes(workload.tracker.all(), faults, findings)
    endings.check_nodes(list(cluster.hosts.values()), faults, findings)
    file = logs / "history.jsonl"
    findings.counts["checks"]["steps in the history"] = workload.catalog.write_history(file)
    command = [programs / "forkyard-linearizable", file]
    verdict = subprocess.run(command, capture_output=True, text=True)
    if verdict.returncode != 0:
        findings.violation(f"in {file.name}: {verdict.stdout}{verdict.stderr}".strip())


def run(
    programs: Path, scratch: Path, logs: Path, findings: Findings, seed: int, minutes: float
) -> None:
    rng = random.Random(seed)
    network.become_router()
    with Garage(scratch) as garage:
        proxy = start_proxy(garage, logs, findings, rng)
        cluster = Cluster(programs / "forkyard", scratch, logs, garage, proxy)
        start(cluster, findings)
        baseline = Baseline(cluster)
        workload = Workload(cluster, findings, rng)
        schedule = Schedule(Targets(cluster, workload), findings, rng)
        findings.note("the region is ready", aloud=True)
        began = time.monotonic()
        workload.start()
        workload.start_uploads_and_backups()
        workload.repeat(lambda: coverage.note_spilling(cluster, findings), 5)
        try:
            wait_for("the first writes", workload.is_under_way)
            schedule.run(minutes * 60)
            with suppress(TimeoutError):
                wait_for("the load", lambda: not coverage.unexercised(findings), 60)
            workload.stop()
            findings.note("the faults have healed", aloud=True)
            coverage.check(findings, (time.monotonic() - began) / 60)
            recovery = RecoveryChecks(cluster, workload, findings)
            recovery.check_restores(baseline)
            recovery.check_deletion(baseline, scratch / "restored")
        finally:
            check_endings_and_history(programs, cluster, workload, schedule.faults, logs, findings)
