"""A sandbox or a node ends only if a client or a fault has given it cause."""

import re

from faults.targets import Fault
from findings import Findings, clock
from load.catalog import KILLED
from load.tracker import TrackedSandbox
from rig.host import Host

# These faults end a host's runs. Killing only the worker's process does not.
FATAL_TO_RUNS = {"kill-pager", "kill-host"}
# A running guest waits for room. Only a start or a capture fails for want of it, and says so.
FULL_DISK = {"full-disk-worker", "full-disk-spill"}
NAMES_THE_DISK = re.compile("short of disk|No space left|disk of its worker's host is full")
# No fault excuses these reasons: none takes anything from the store, and no timeout is left to
# pass.
NEVER_EXPLAINED = re.compile("missing|damaged|checksum|timeout passed|retention|forkyard ls")
# How long a fault's consequences may take to show.
EFFECT_DELAY_SECONDS = 15


def during(faults: list[Fault], since: float, until: float) -> list[Fault]:
    return [f for f in faults if f.began <= until and f.ended + EFFECT_DELAY_SECONDS >= since]


def affects(fault: Fault, sandbox: TrackedSandbox, kinds: set[str]) -> bool:
    """Whether a fault hit the sandbox or an ancestor. A fork's child needs its ancestors' VMMs and
    hosts until their captures are stored.
    """
    return any(
        fault.sandbox == ancestor.id or (fault.kind in kinds and fault.host in ancestor.workers)
        for ancestor in sandbox.lineage()
    )


def check_sandboxes(
    sandboxes: list[TrackedSandbox], faults: list[Fault], findings: Findings
) -> None:
    """Checks that a fault explains each lost run. Kills and pauses are left to the history, which
    shows whether a client asked for them.
    """
    for sandbox in sandboxes:
        for move in sandbox.moves:
            findings.count("moves", move.cause)
            before = [fault for fault in faults if move.at - 120 <= fault.began <= move.at]
            fatal = any(affects(fault, sandbox, FATAL_TO_RUNS | FULL_DISK) for fault in before)
            if move.cause == "lost" and not fatal:
                findings.violation(f"sandbox {sandbox.id} lost its run to no fault: {move}")
        if not sandbox.ended or sandbox.ended[1] == KILLED:
            continue
        at, reason = sandbox.ended
        kinds = FULL_DISK if NAMES_THE_DISK.search(reason) else FATAL_TO_RUNS
        causes = [f for f in during(faults, sandbox.worked_at, at) if affects(f, sandbox, kinds)]
        # An autosaved sandbox has had a state in the store from its start, unless it is a fork's
        # child.
        is_safe = sandbox.autosave and not sandbox.forked_from
        if causes and not is_safe and not NEVER_EXPLAINED.search(reason):
            findings.count("sandboxes lost", causes[-1].kind)
        else:
            findings.violation(f"no fault explains sandbox {sandbox.id} at {clock(at)}: {reason}")


def check_nodes(hosts: list[Host], faults: list[Fault], findings: Findings) -> None:
    for host in hosts:
        for line in re.findall(r".*panicked at.*\n.*", host.log_from(0))[:3]:
            findings.violation(f"{host.name} panicked: {line}")
        for at, words in host.exits:
            own = [fault.kind for fault in during(faults, at, at) if fault.host == host.name]
            if any(kind.startswith("full-disk") for kind in own):
                findings.count("nodes that stopped themselves", host.role)
            elif not ("replace-control" in own and "removed" in words):
                findings.violation(f"{host.name} exited at {clock(at)}, unprovoked: {words}")
