"""A store that misbehaves, and disks that fill."""

import errno
import threading
from contextlib import suppress

from faults.stage import Fault, Stage
from rig.host import DISK_BYTES, Host
from rig.store_proxy import Harm

NO_SPACE = "No space left on device"


def spoil_store(harm: Harm, stage: Stage, fault: Fault) -> None:
    with stage.cluster.proxy.spoiling(harm, fault.rng.choice([0.3, 0.6, 1])) as spell:
        fault.last(lambda: spell.hits)


def fill(stage: Stage, fault: Fault, host: Host) -> None:
    """It counts once the node has met the full disk, or refuses work because of it."""
    logged, ballast, over = host.log.stat().st_size, host.disk / "ballast", threading.Event()

    def top_up() -> None:
        try:
            with ballast.open("ab", buffering=0) as file:
                while True:
                    file.write(bytes(1 << 20))
        except OSError as error:
            if error.errno != errno.ENOSPC:
                raise

    def noticed() -> int:
        workers = (stage.cluster.status() or {}).get("workers", [])
        refuses = any(worker["name"] == host.name and worker["refusing"] for worker in workers)
        return host.log_from(logged).count(NO_SPACE) + refuses

    host.resize_disk(host.used_bytes() + (32 << 20))
    # What the node frees is taken too.
    filler = stage.crowd.findings.repeat(top_up, 0.05, until=over)
    try:
        fault.last(noticed)
    finally:
        over.set()
        filler.join()
        with suppress(FileNotFoundError):
            ballast.unlink()
        host.resize_disk(DISK_BYTES)


def fill_control(stage: Stage, fault: Fault) -> None:
    fill(stage, fault, fault.aim(fault.rng.choice(stage.cluster.controls)))


def fill_worker(stage: Stage, fault: Fault) -> None:
    with stage.worker(fault) as host:
        fill(stage, fault, host)
