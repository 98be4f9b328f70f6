"""No process, mount, device or object is leaked. The checks need a region where nothing runs."""

from collections import Counter
from contextlib import suppress
from pathlib import Path

from rig.cluster import Cluster
from rig.host import Host
from rig.network import UPLINK

# The host's first process, and the shell that the supervisor starts the node with.
HARNESS_PROCESSES = ["sleep", "sh"]
# The allowance for a worker's sockets, notes and other small files.
SMALL_FILES_BYTES = 4 << 20
# What a pager sets aside, to give up when the disk is full.
BALLAST_BYTES = 64 << 20


def mounts(host: Host) -> set[str]:
    """The mounts in any of a host's namespaces, but for the jails', which go with their VMMs."""
    found: set[str] = set()
    for process in (process for process, kind in host.processes() if kind != "vmm"):
        with suppress(OSError):
            lines = Path(f"/proc/{process.pid}/mounts").read_text().splitlines()
            found |= {f"{line.split()[1]} ({n})" for line, n in Counter(lines).items()}
    return found


def cached(host: Host) -> dict[str, int]:
    sizes = {}
    for file in (host.disk / "state/cache").iterdir():
        with suppress(FileNotFoundError):
            sizes[file.name] = file.stat().st_blocks * 512
    return sizes


class Baseline:
    """The objects and mounts of a region that has its template, and has never run a sandbox."""

    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        self.objects = set(cluster.garage.objects())
        # A host that boots again inherits the disks of those that were made after it.
        self.mounts = set[str]().union(*map(mounts, cluster.workers))

    def on_hosts(self) -> list[str]:
        return [f"{host.name}: {it}" for host in self.cluster.workers for it in self._on(host)]

    def _on(self, host: Host) -> list[str]:
        kinds = Counter(kind for _, kind in host.processes())
        vmms = kinds.pop("vmm", 0)
        strays = kinds - Counter([*HARNESS_PROCESSES, "worker", "pager"])
        found = [f"{count} stray {kind}" for kind, count in strays.items()]
        found += [f"the VMM of {sandbox}" for sandbox in host.vmms_in_use().values()]
        workers = {worker.pid for worker in host.find("worker")}
        found += [f"orphaned VMM {v.pid}" for v in host.find("vmm") if v.parent not in workers]
        if (runs := self.cluster.metric(host, "forkyard_runs")) != 0:
            found.append(f"{runs} runs")
        lines = Path(f"/proc/{host.init}/net/dev").read_text().splitlines()[2:]
        devices = {line.partition(":")[0].strip() for line in lines} - {"lo", UPLINK}
        if len(devices) > vmms:
            found.append(f"the devices {sorted(devices)}, for {vmms} spare VMMs")
        return found + [f"the mount {it}" for it in mounts(host) - self.mounts]

    def in_storage(self) -> list[str]:
        """Lists what is left in the store and the caches. Delete every sandbox and snapshot
        first.
        """
        objects = set(self.cluster.garage.objects())
        status = self.cluster.status()
        if not status:
            return ["no gateway answers"]
        found = [f"the object {key}" for key in sorted(objects - self.objects)]
        found += [f"the template has lost {key}" for key in self.objects - objects]
        found += [f"{w['name']}: holds {w['holds']}" for w in status["workers"] if w["holds"]]
        layers = {key.rpartition("/")[2] for key in self.objects}
        for host in self.cluster.workers:
            cache = cached(host)
            found += [f"{host.name}: the cached layer {name}" for name in cache.keys() - layers]
            other = host.used_bytes() - sum(cache.values()) - BALLAST_BYTES
            if other > SMALL_FILES_BYTES:
                found.append(f"{host.name}: {other >> 20} MiB of files outside its cache")
        return found
