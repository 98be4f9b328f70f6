"""A region as the first release's `init` writes it, whose hosts are given a build one at a time."""

import os
import re
import shutil
import signal
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from faults.processes import send
from findings import Findings
from garage import BUCKET, Garage
from internet import RESOLVER, Internet
from region import START_SECONDS, as_toml, wait_for
from rig.cluster import METRICS_PORT, Cluster
from rig.host import Host
from rig.store_proxy import StoreProxy

OPERATION_SECONDS = 600


class Fleet(Cluster):
    """`binary` is the build that the operator runs, which is the old one until it is set."""

    def __init__(
        self,
        old: Path,
        folder: Path,
        logs: Path,
        garage: Garage,
        proxy: StoreProxy,
        world: Internet,
    ) -> None:
        super().__init__(old, folder, logs, garage, proxy)
        self.folder = folder / "region"
        self.world = world
        self.certs = self.folder / "certs"

    def start(self, findings: Findings) -> None:
        self._init()
        passed_on = {
            name: os.environ[name] for name in ["PATH", "FORKYARD_CACHE"] if name in os.environ
        }
        for host in self.hosts.values():
            host.config = self.folder / "hosts" / host.address / host.role / "config.toml"
            self._configure(host)
            self.install(host, self.binary)
            findings.spawn(
                partial(host.supervise, self._program(host), self.garage.env | passed_on)
            )

    def _init(self) -> None:
        credentials = self.folder.with_name("store.env")
        credentials.write_text("".join(f"{name}={it}\n" for name, it in self.garage.env.items()))
        roles = {"controls": self.controls, "gateways": self.gateways, "workers": self.workers}
        options = [f"--{role}={','.join(it.address for it in of)}" for role, of in roles.items()]
        options += [f"--store=s3://{BUCKET}?endpoint={self.proxy.endpoint}&region=garage"]
        options += [f"--store-env={credentials}", f"--dir={self.folder}", "--accelerator=tcg"]
        subprocess.run([self.binary, "init", *options], check=True, stdout=subprocess.DEVNULL)
        [self.key] = re.findall(r"FORKYARD_API_KEY=(\w+)", (self.folder / "env").read_text())

    def _configure(self, host: Host) -> None:
        own: dict[str, object] = {}
        if host.role == "control":
            # Both are frequent so that the two builds collect each other's objects, and send each
            # other their Raft snapshots.
            own = {"collect_every_seconds": 1, "compact_every": 100}
        elif host.role == "worker":
            self.world.connect(host.init)
            own = {"memory_mib": 16384, "spare_vmms": 1}
            own["egress"] = {"resolvers": [RESOLVER], "roots": [str(self.world.root)]}
        text = host.config.read_text().replace(
            f"/var/lib/forkyard/{host.role}", str(self.state(host))
        )
        text = re.sub(r'(?m)^(metrics_listen = ".*:)\d+', rf"\g<1>{METRICS_PORT}", text)
        host.config.write_text(as_toml(own) + text)

    def state(self, host: Host) -> Path:
        return host.disk / "state"

    def _program(self, host: Host) -> Path:
        return host.config.with_name("forkyard")

    def install(self, host: Host, build: Path) -> None:
        self._program(host).unlink(missing_ok=True)
        self._program(host).symlink_to(build)

    @contextmanager
    def stopped(self, host: Host) -> Iterator[None]:
        """Stops a node as its unit does. After the block, waits until the region is healthy
        again.
        """
        with host.kept_down():
            exits = len(host.exits)
            send([process.pid for process in host.find(host.role)], signal.SIGTERM)
            wait_for(f"{host.name} to stop", lambda: len(host.exits) > exits)
            host.exits.pop()
            yield
        self.wait_until_healthy()

    def wait_until_healthy(self) -> None:
        def is_ready(host: Host) -> bool:
            if host.exits:
                raise RuntimeError(f"{host.name} did not start: {host.exits[0][1]}")
            command = ["curl", "-sf", "-m5", f"http://{host.address}:{METRICS_PORT}/readyz"]
            return subprocess.run(command, capture_output=True).returncode == 0

        for host in self.hosts.values():
            wait_for(f"{host.name} to be ready", partial(is_ready, host), START_SECONDS)
        wait_for("the region to be whole", self.is_healthy)

    def lose_all_but_the_store(self) -> None:
        """Wipes every node's state. The same hosts then found a new region."""
        with ExitStack() as down:
            for host in self.hosts.values():
                down.enter_context(host.kept_down())
                host.crash()
                shutil.rmtree(self.state(host), ignore_errors=True)
                host.boot()
        self.wait_until_healthy()

    def run(self, *verb: str) -> Any:
        """Runs one of the operators' verbs, which must succeed."""
        succeeded, said = self.run_cli(self.urls[0], *verb, seconds=OPERATION_SECONDS)
        assert succeeded, f"`forkyard {' '.join(verb)}` says: {said}"
        return said

    def refusal(self, *verb: str) -> str:
        succeeded, said = self.run_cli(self.urls[0], *verb, seconds=OPERATION_SECONDS)
        assert not succeeded, f"`forkyard {' '.join(verb)}` was not refused: {said}"
        return str(said)
