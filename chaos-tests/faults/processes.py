"""SIGKILL and SIGSTOP."""

import os
import signal
import time
from contextlib import suppress

from faults.targets import Fault, Targets
from region import Process
from rig.host import Host
from rig.network import SUBNET, both_ways, dropping


def send(pids: list[int], how: signal.Signals) -> int:
    """Signals the processes, and returns how many of them still existed."""
    received = 0
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, how)
            received += 1
    return received


def kill(fault: Fault, host: Host, kind: str) -> None:
    with host.kept_down():
        fault.hits = send([process.pid for process in host.find(kind)], signal.SIGKILL)
        time.sleep(fault.seconds / 2)


def stop(fault: Fault, host: Host, kind: str) -> None:
    pids = [process.pid for process in host.find(kind)]
    send(pids, signal.SIGSTOP)
    time.sleep(fault.seconds)
    with suppress(OSError):
        fault.hits = sum(Process.of(pid).state == "T" for pid in pids)
    send(pids, signal.SIGCONT)


def kill_leader(targets: Targets, fault: Fault) -> None:
    kill(fault, targets.leader(fault), "control")


def kill_follower(targets: Targets, fault: Fault) -> None:
    kill(fault, targets.follower(fault), "control")


def kill_gateway(targets: Targets, fault: Fault) -> None:
    kill(fault, fault.set_target(fault.rng.choice(targets.cluster.gateways)), "gateway")


def kill_worker(targets: Targets, fault: Fault) -> None:
    with targets.worker(fault) as host:
        kill(fault, host, "worker")


def kill_pager(targets: Targets, fault: Fault) -> None:
    with targets.worker(fault) as host:
        kill(fault, host, "pager")


def kill_vmm(targets: Targets, fault: Fault) -> None:
    with targets.worker(fault) as host:
        if vmms := list(host.vmms_in_use().items()):
            pid, fault.sandbox = fault.rng.choice(vmms)
            fault.hits = send([pid], signal.SIGKILL)


def kill_host(targets: Targets, fault: Fault) -> None:
    """A host that loses power closes no connection: it only falls silent."""
    with (
        targets.worker(fault) as host,
        host.kept_down(),
        dropping(both_ways([host.address], [f"{SUBNET}.0/24"])),
    ):
        fault.hits = len(host.processes())
        host.crash()
        time.sleep(fault.seconds)
        host.boot()


def stop_leader(targets: Targets, fault: Fault) -> None:
    stop(fault, targets.leader(fault), "control")


def stop_gateway(targets: Targets, fault: Fault) -> None:
    stop(fault, fault.set_target(fault.rng.choice(targets.cluster.gateways)), "gateway")


def stop_worker(targets: Targets, fault: Fault) -> None:
    with targets.worker(fault) as host:
        stop(fault, host, "worker")


def stop_pager(targets: Targets, fault: Fault) -> None:
    with targets.worker(fault) as host:
        stop(fault, host, "pager")
