"""An operator empties a worker, whatever else is going on."""

from faults.targets import Fault, Targets
from region import wait_for

DRAIN_SECONDS = 15


def drain(targets: Targets, fault: Fault) -> None:
    cluster = targets.cluster

    def run_cli(verb: str, seconds: float) -> bool:
        url = fault.rng.choice(cluster.urls)
        succeeded, said = cluster.run_cli(url, "worker", verb, host.name, seconds=seconds)
        targets.workload.findings.note(f"worker {verb} {host.name}: {said}")
        return succeeded

    with targets.worker(fault) as host:
        run_cli("drain", DRAIN_SECONDS)
        targets.workload.watch()
        moves = [move for sandbox in targets.workload.tracker.all() for move in sandbox.moves]
        fault.hits = sum(move.cause == "drain" and move.at >= fault.began for move in moves)
        wait_for("the end of a drain", lambda: run_cli("undrain", 5))


def undrain_all(targets: Targets) -> None:
    """Undrains every worker. A stalled gateway may have passed a drain on after its undrain."""
    for worker in (targets.cluster.status() or {}).get("workers", []):
        if worker["draining"]:
            url = targets.cluster.urls[0]
            targets.cluster.run_cli(url, "worker", "undrain", worker["name"], seconds=15)
