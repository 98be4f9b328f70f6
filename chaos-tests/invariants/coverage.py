"""A run in which too little happened has shown nothing, and fails."""

from faults.schedule import KINDS
from findings import Findings
from rig.cluster import Cluster

OPERATIONS = [
    *["create", "create-with-key", "fork-same-host", "fork-other-host", "pause", "resume"],
    *["snapshot", "look-up", "delete-snapshot", "rollback", "set-timeout", "get", "kill", "write"],
    *["checkpoint", "upload", "backup"],
]
RESTORES = ["snapshot", "fork", "resume", "rollback", "checkpoint", "disk"]
MIN_SHARE_OK = 0.4
MIN_WRITES_A_MINUTE = 30
# The counters that show a worker's spilling, each with its label. The first three must move.
SPILLING = {
    "bytes spilled": ("forkyard_spilled_bytes_total", ""),
    "faults on spilled pages": ("forkyard_page_faults_total", 'source="spill"'),
    "idle guests shrunk": ("forkyard_shrinks_total", 'cause="idle"'),
    "guests shrunk under pressure": ("forkyard_shrinks_total", 'cause="pressure"'),
    "guests made to wait": ("forkyard_memory_waits_total", ""),
}


def note_spilling(cluster: Cluster, findings: Findings) -> None:
    """Keeps the highest value of each counter, since a pager that is killed loses its own."""
    highest = findings.counts["most by one pager"]
    for host in cluster.workers:
        for name, series in SPILLING.items():
            highest[name] = max(highest[name], int(cluster.metric(host, *series) or 0))


def unexercised(findings: Findings) -> list[str]:
    """Lists what the load has yet to do."""
    wanted = [(f"operation {operation}", "ok") for operation in OPERATIONS]
    wanted += [("checked restores", origin) for origin in RESTORES]
    wanted += [("most by one pager", name) for name in list(SPILLING)[:3]]
    wanted += [
        ("old epochs asked for", "on its successor's worker"),
        ("checks", "digests compared"),
    ]
    return [f"{group}: {name}" for group, name in wanted if not findings.counts[group][name]]


def check(findings: Findings, minutes: float) -> None:
    counts = findings.counts
    if never := [kind for kind in KINDS if not counts["faults"][kind]]:
        findings.violation(f"these faults never took effect: {', '.join(never)}")
    if never := unexercised(findings):
        findings.violation(f"the load never got to these: {', '.join(never)}")
    outcomes = [counts[f"operation {operation}"] for operation in OPERATIONS]
    ok = sum(it["ok"] for it in outcomes)
    asked = sum(it.total() for it in outcomes)
    writes = counts["operation write"]["ok"]
    if ok < MIN_SHARE_OK * asked or writes < MIN_WRITES_A_MINUTE * minutes:
        findings.violation(
            f"too little succeeded: {ok} of {asked} requests, {writes} of them writes"
        )
