"""Once a run has answered, no older run of its sandbox does.

This asks the workers themselves, as a gateway with a stale route would. A run without failover goes
on when its worker is cut off, so it is asked for only on a worker that has its successor.
"""

import threading
import tomllib
from functools import partial

from blake3 import blake3

from findings import Findings
from load import ledger
from load.tracker import TrackedSandbox, Tracker
from rig.cluster import PROXY_PORT, Cluster
from rig.node_client import NodeClient

REMEMBERED_RUNS = 2
TOKEN_CONTEXT = "forkyard sandbox access token v1"


class Epochs:
    def __init__(self, cluster: Cluster, tracker: Tracker, findings: Findings) -> None:
        self.cluster = cluster
        self.tracker = tracker
        self.findings = findings
        # Each sandbox's newest epoch that has answered.
        self.answered: dict[str, int] = {}
        # Each older run, as (sandbox, epoch, worker), that was asked for after a newer one
        # answered.
        self.asked: set[tuple[str, int, str]] = set()
        self._probes: dict[str, threading.Thread] = {}
        self._gateway = NodeClient(cluster.certs / f"{cluster.gateways[0].name}.pem")
        secret = tomllib.loads(cluster.gateways[0].config.read_text())["token_secret"]
        self._token_key = blake3(secret.encode(), derive_key_context=TOKEN_CONTEXT).digest()

    def probe_all(self) -> None:
        """Probes each sandbox in its own thread, so that a worker that hangs delays no other."""
        self._probes = {key: probe for key, probe in self._probes.items() if probe.is_alive()}
        for sandbox in self.tracker.live():
            if sandbox.has_ledger and sandbox.worker() and sandbox.id not in self._probes:
                self._probes[sandbox.id] = self.findings.spawn(partial(self._probe, sandbox))

    def _probe(self, sandbox: TrackedSandbox) -> None:
        runs = sandbox.runs
        *older, newest = sorted(runs)
        stale = [(epoch, runs[epoch]) for epoch in older[-REMEMBERED_RUNS:] if sandbox.failover]
        if self.answered.get(sandbox.id) != newest:
            if not self._answers(sandbox, newest, runs[newest]):
                return
            self.answered[sandbox.id] = newest
            stale += [(epoch, runs[newest]) for epoch in older[-1:]]
        for epoch, worker in stale:
            answers = self._answers(sandbox, epoch, worker)
            if answers:
                self.findings.violation(
                    f"{worker} served epoch {epoch} of sandbox {sandbox.id} after epoch {newest} "
                    f"had answered on {runs[newest]}"
                )
            if answers is not None:
                self.asked.add((sandbox.id, epoch, worker))
                where = "its successor's worker" if worker == runs[newest] else "its own worker"
                self.findings.count("old epochs asked for", f"on {where}")

    def _token_for_workers(self, sandbox: TrackedSandbox) -> str:
        """The token that a gateway shows workers in place of a client's, which names an API key."""
        return blake3(sandbox.id.encode(), key=self._token_key).hexdigest()

    def _answers(self, sandbox: TrackedSandbox, epoch: int, worker: str) -> bool | None:
        """Whether the worker serves that run, or `None` if the worker could not be asked."""
        headers = {
            "forkyard-sandbox": sandbox.id,
            "forkyard-epoch": str(epoch),
            "forkyard-port": str(ledger.PORT),
            "forkyard-token": self._token_for_workers(sandbox),
        }
        return self._gateway.is_served(self.cluster.hosts[worker].address, PROXY_PORT, headers)
