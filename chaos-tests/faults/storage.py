"""A store that misbehaves, and disks that fill."""

import errno
import threading
from contextlib import suppress

from faults.targets import Fault, Targets
from rig.host import DISK_BYTES, Host
from rig.store_proxy import FailureMode

NO_SPACE = "No space left on device"


def degrade_store(mode: FailureMode, targets: Targets, fault: Fault) -> None:
    with targets.cluster.proxy.injecting(mode, fault.rng.choice([0.3, 0.6, 1])) as injection:
        fault.sustain(lambda: injection.hits)


def fill(targets: Targets, fault: Fault, host: Host) -> None:
    """Fills a host's disk. The fault counts once the node has logged the lack of space, or refuses
    work because of it.
    """
    logged = host.log.stat().st_size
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

    def noticed() -> int:
        workers = (targets.cluster.status() or {}).get("workers", [])
        refuses = any(worker["name"] == host.name and worker["refusing"] for worker in workers)
        return host.log_from(logged).count(NO_SPACE) + refuses

    host.resize_disk(host.used_bytes() + (32 << 20))
    # The ballast keeps growing, so that it also takes whatever the node frees.
    filler = targets.workload.findings.repeat(top_up, 0.05, until=over)
    try:
        fault.sustain(noticed)
    finally:
        over.set()
        filler.join()
        with suppress(FileNotFoundError):
            ballast.unlink()
        host.resize_disk(DISK_BYTES)


def fill_control(targets: Targets, fault: Fault) -> None:
    fill(targets, fault, fault.set_target(fault.rng.choice(targets.cluster.controls)))


def fill_worker(targets: Targets, fault: Fault) -> None:
    with targets.worker(fault) as host:
        fill(targets, fault, host)
