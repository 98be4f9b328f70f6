"""All the clients, and the watchers that run beside them."""

import os
import random
import threading
from collections.abc import Callable
from pathlib import Path

import sandboxes
from findings import Findings
from invariants.digests import Digests
from invariants.epochs import Epochs
from load import ledger
from load.api import Api
from load.backup_client import BackupClient
from load.catalog import Catalog
from load.cleaner import Cleaner
from load.owner import Owner, Writer
from load.racer import Racer, RaceState
from load.tracker import Tracker
from load.uploader import Uploader
from rig.cluster import Cluster

OWNERS = 2
RACERS = 3


def make_seed(cluster: Cluster) -> str:
    """A snapshot of a sandbox in which a ledger has just started."""
    url = cluster.urls[0]
    os.environ.update(E2B_API_URL=url, E2B_SANDBOX_URL=url, E2B_API_KEY=cluster.key)
    sandbox = sandboxes.create()
    sandbox.files.write("ledger.py", Path(ledger.__file__).read_text())
    sandboxes.shell(sandbox, "python3 -S ledger.py")
    seed = sandbox.create_snapshot(request_timeout=sandboxes.PATIENCE_SECONDS).snapshot_id
    sandbox.kill()
    return seed


class Workload:
    def __init__(self, cluster: Cluster, findings: Findings, rng: random.Random) -> None:
        def new_rng() -> random.Random:
            return random.Random(rng.random())

        self.findings = findings
        self.tracker = Tracker()
        self.api = Api(cluster, findings, new_rng())
        self.catalog = catalog = Catalog(self.api, self.tracker)
        self.cleaner = cleaner = Cleaner(catalog)
        seed = make_seed(cluster)
        cleaner.exempt.add(seed)
        self.writer = Writer(catalog, cleaner, seed, new_rng())
        self.owners: list[Writer] = [
            Owner(catalog, cleaner, seed, new_rng()) for _ in range(OWNERS)
        ]
        shared = RaceState(seed, self.owners)
        self.racers = [Racer(catalog, cleaner, shared, new_rng()) for _ in range(RACERS)]
        self.uploader = Uploader(catalog, cleaner)
        self.backup_client = BackupClient(self.api)
        self.epochs = Epochs(cluster, self.tracker, findings)
        self.digests = Digests(cluster, findings)
        self._stopping = threading.Event()
        self._threads: list[threading.Thread] = []

    def start(self) -> None:
        periodic_jobs: list[tuple[Callable[[], object], float]] = [(self.writer.step, 0.4)]
        periodic_jobs += [(owner.step, 0.1) for owner in self.owners]
        periodic_jobs += [(racer.step, 0.25) for racer in self.racers]
        periodic_jobs += [
            (self.watch, 0.5),
            (self.epochs.probe_all, 0.5),
            (self.digests.compare, 1),
        ]
        periodic_jobs += [(self.cleaner.sweep, 2)]
        for job in periodic_jobs:
            self.repeat(*job)

    def start_uploads_and_backups(self) -> None:
        """An upgrade skips these: the first release loses uploads, and its backup must stay."""
        self.repeat(self.uploader.step, 0.5)
        self.repeat(self.backup_client.step, 5)

    def repeat(self, job: Callable[[], object], seconds: float) -> None:
        """Runs `job` periodically, until the load stops."""
        self._threads.append(self.findings.repeat(job, seconds, until=self._stopping))

    def is_under_way(self) -> bool:
        return self.findings.counts["checked restores"]["snapshot"] > OWNERS

    def stop(self) -> None:
        self._stopping.set()
        for thread in self._threads:
            thread.join()

    def watch(self) -> None:
        """Sees runs and moves that no client happens to ask about."""
        if (listed := self.api.call(None, "GET", "/v2/sandboxes")).ok:
            for detail in listed.json():
                self.tracker.update(detail)
