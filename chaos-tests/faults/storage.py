"""A store that misbehaves, and disks that fill."""

import errno
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from faults.targets import Fault, Targets
from rig.host import DISK_BYTES, Host
from rig.store_proxy import FailureMode

NO_SPACE = "No space left on device"


def degrade_store(mode: FailureMode, targets: Targets, fault: Fault) -> None:
    with targets.cluster.proxy.injecting(mode, fault.rng.choice([0.3, 0.6, 1])) as injection:
        fault.sustain(lambda: injection.hits)


@contextmanager
def kept_full(targets: Targets, host: Host) -> Iterator[None]:
    ballast = host.disk / "ballast"
    over = threading.Event()

    def top_up() -> None:
        try:
            with ballast.open("ab", buffering=0) as file:
                while True:
                    file.write(bytes(1 << 20))
        except OSError as error:
            if error.errno != errno.ENOSPC:
                raise

    host.resize_disk(host.used_bytes() + (32 << 20))
    # The ballast keeps growing, so that it also takes whatever the node frees.
    filler = targets.workload.findings.repeat(top_up, 0.05, until=over)
    try:
        yield
    finally:
        over.set()
        filler.join()
        with suppress(FileNotFoundError):
            ballast.unlink()
        host.resize_disk(DISK_BYTES)


def fill(targets: Targets, fault: Fault, host: Host) -> None:
    """Fills a host's disk. The fault counts once the node has logged the lack of space, or refuses
    work because of it.
    """
    logged = host.log.stat().st_size

    def noticed() -> int:
        workers = (targets.cluster.status() or {}).get("workers", [])
        refuses = any(worker["name"] == host.name and worker["refusing"] for worker in workers)
        return host.log_from(logged).count(NO_SPACE) + refuses

    with kept_full(targets, host):
        fault.sustain(noticed)


def fill_control(targets: Targets, fault: Fault) -> None:
    fill(targets, fault, fault.set_target(fault.rng.choice(targets.cluster.controls)))


def fill_worker(targets: Targets, fault: Fault) -> None:
    with targets.worker(fault) as host:
        fill(targets, fault, host)


def fill_spill_disk(targets: Targets, fault: Fault) -> None:
    """Fills the disk of a worker that is spilling. The fault counts if the worker has no room to
    spill more, while its guests depend on what it has spilled.
    """
    metric = targets.cluster.metric

    def has_spilled(host: Host) -> bool:
        spilled = metric(host, "forkyard_worker_memory_bytes", 'state="spilled"')
        return bool(spilled and metric(host, "forkyard_runs"))

    def is_out_of_room(host: Host) -> bool:
        return has_spilled(host) and metric(host, "forkyard_worker_spill_room_bytes") == 0

    with targets.worker(fault, has_spilled) as host, kept_full(targets, host):
        fault.sustain(lambda: int(is_out_of_room(host)))
