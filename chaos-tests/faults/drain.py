"""An operator empties a worker, whatever else is going on."""

from faults.stage import Fault, Stage
from region import wait_for

DRAIN_SECONDS = 15


def drain(stage: Stage, fault: Fault) -> None:
    cluster = stage.cluster

    def operate(verb: str, seconds: float) -> bool:
        url = fault.rng.choice(cluster.urls)
        succeeded, said = cluster.operate(url, "worker", verb, host.name, seconds=seconds)
        stage.crowd.findings.note(f"worker {verb} {host.name}: {said}")
        return succeeded

    with stage.worker(fault) as host:
        operate("drain", DRAIN_SECONDS)
        stage.crowd.watch()
        moves = [move for sandbox in stage.crowd.sightings.all() for move in sandbox.moves]
        fault.hits = sum(move.cause == "drain" and move.at >= fault.began for move in moves)
        wait_for("the end of a drain", lambda: operate("undrain", 5))


def undrain_all(stage: Stage) -> None:
    """A drain that a stalled gateway passed on late may have come after its own undoing."""
    for worker in (stage.cluster.status() or {}).get("workers", []):
        if worker["draining"]:
            url = stage.cluster.urls[0]
            stage.cluster.operate(url, "worker", "undrain", worker["name"], seconds=15)
