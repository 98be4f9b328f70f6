"""A run in which too little happened has shown nothing, and fails."""

from faults.schedule import KINDS
from findings import Findings

OPERATIONS = [
    *["create", "create-with-key", "fork-same-host", "fork-other-host", "pause", "resume"],
    *["snapshot", "look-up", "delete-snapshot", "rollback", "set-timeout", "get", "kill", "write"],
    *["checkpoint", "upload", "backup"],
]
RESTORES = ["snapshot", "fork", "resume", "rollback", "checkpoint", "disk"]
MIN_SHARE_OK = 0.4
MIN_WRITES_A_MINUTE = 30


def unexercised(findings: Findings) -> list[str]:
    """Lists what the load has yet to do."""
    wanted = [(f"operation {operation}", "ok") for operation in OPERATIONS]
    wanted += [("checked restores", origin) for origin in RESTORES]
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
