"""Packets that never arrive."""

from faults.targets import Fault, Targets
from rig.host import Host
from rig.network import SUBNET, both_ways, dropping, one_way

FAILOVER_WITHIN_SECONDS = 60


def addresses(hosts: list[Host], but: Host | None = None) -> list[str]:
    return [host.address for host in hosts if host != but]


def drop(fault: Fault, matches: list[str], percent: int = 100) -> None:
    with dropping(matches, percent) as dropped:
        fault.sustain(dropped)


def partition_leader(targets: Targets, fault: Fault) -> None:
    """Cuts the leader off from the other control nodes. Gateways and workers still reach it."""
    leader = targets.leader(fault)
    drop(fault, both_ways([leader.address], addresses(targets.cluster.controls, but=leader)))


def partition_one_way(targets: Targets, fault: Fault) -> None:
    leader = targets.leader(fault)
    sides = [[leader.address], addresses(list(targets.cluster.hosts.values()), but=leader)]
    drop(fault, one_way(*fault.rng.sample(sides, 2)))


def lose_quorum(targets: Targets, fault: Fault) -> None:
    controls = addresses(targets.cluster.controls)
    drop(fault, one_way(controls, controls))


def partition_worker(targets: Targets, fault: Fault) -> None:
    """Cuts a worker off, in one direction or both, from the control nodes, from the gateways, or
    from every node and the store.
    """
    cluster = targets.cluster
    with targets.worker(fault) as host:
        groups = [addresses(group, but=host) for group in [cluster.controls, cluster.gateways]]
        others = fault.rng.choice([*groups, [f"{SUBNET}.0/24"]])
        own = [host.address]
        ways = [both_ways(own, others), one_way(own, others), one_way(others, own)]
        drop(fault, fault.rng.choice(ways))


def lose_packets(targets: Targets, fault: Fault) -> None:
    hosts = addresses(list(targets.cluster.hosts.values()))
    drop(fault, one_way(hosts, [f"{SUBNET}.0/24"]), fault.rng.randint(5, 25))


def force_failover(targets: Targets, fault: Fault) -> None:
    """Cuts a worker off from control alone, until one of its sandboxes runs elsewhere and the
    worker has been asked for the old run. Gateways reach the worker throughout, so only its fence
    keeps them out.
    """
    workload = targets.workload

    def has_it(host: Host) -> bool:
        return any(it.sandbox.worker() == host.name for it in workload.writer.sandboxes)

    controls = addresses(targets.cluster.controls)
    with targets.worker(fault, has_it) as host, dropping(both_ways([host.address], controls)):
        theirs = [it for it in workload.tracker.live() if it.worker() == host.name]
        runs = {(it.id, max(it.runs), host.name) for it in theirs if it.failover}
        fault.sustain(
            lambda: len(runs & workload.epochs.asked), FAILOVER_WITHIN_SECONDS if runs else 0
        )
