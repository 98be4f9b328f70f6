"""Three control nodes, two gateways and three workers, each started from a config file."""

import json
import os
import secrets
import subprocess
from functools import partial
from pathlib import Path
from typing import Any

import httpx

from findings import Findings
from garage import BUCKET, Garage
from rig.host import Host
from rig.network import SUBNET
from rig.store_proxy import StoreProxy

API_PORT = 7700
CONTROL_PORT = 7701
WORKER_PORT = 7702
PROXY_PORT = 7703
METRICS_PORT = 7709
BASE_MEMORY_MIB = 256
# A few of the load's sandboxes fill this, so workers spill under pressure as well as when idle.
MEMORY_BUDGET_MIB = 512


class Cluster:
    def __init__(
        self, binary: Path, folder: Path, logs: Path, garage: Garage, proxy: StoreProxy
    ) -> None:
        self.binary = binary
        self.garage = garage
        self.proxy = proxy
        self.certs = folder / "certs"
        self.key = f"e2b_{secrets.token_hex(20)}"

        def hosts(role: str, count: int, first: int) -> list[Host]:
            numbers = range(1, count + 1)
            return [Host(role, n, f"{SUBNET}.{first + n}", folder, logs) for n in numbers]

        self.controls = hosts("control", 3, 10)
        self.gateways = hosts("gateway", 2, 20)
        self.workers = hosts("worker", 3, 30)
        self.hosts = {host.name: host for host in self.controls + self.gateways + self.workers}
        self.urls = [f"http://{gateway.address}:{API_PORT}" for gateway in self.gateways]
        # Each request has its own connection, so a refused connection means that nothing was sent.
        limits = httpx.Limits(max_keepalive_connections=0)
        self.http = httpx.Client(trust_env=False, limits=limits, timeout=5)

    def start(self, findings: Findings) -> None:
        controls = [f"{control.address}:{CONTROL_PORT}" for control in self.controls]
        peers = ", ".join(f'{{ id = {n}, address = "{at}" }}' for n, at in enumerate(controls, 1))
        store = f"s3://{BUCKET}?endpoint={self.proxy.endpoint}&region=garage"
        token_secret = secrets.token_hex(32)
        passed_on = ["PATH", "FORKYARD_CACHE", "RUST_LOG"]
        env = self.garage.env | {name: os.environ[name] for name in passed_on if name in os.environ}
        certify = [str(self.binary), "certs", f"--dir={self.certs}", "add", *self.hosts]
        subprocess.run(certify, check=True, stdout=subprocess.DEVNULL)
        for host in self.hosts.values():
            own = {
                "control": f"""
                    id = {host.number}
                    dir = "{host.disk}/state"
                    listen = "{host.address}:{CONTROL_PORT}"
                    peers = [{peers}]
                    store = "{store}"
                    collect_every_seconds = 1
                    compact_every = 200
                """,
                "gateway": f"""
                    listen = "{host.address}:{API_PORT}"
                    controls = {controls}
                    plain_http = true
                    wait_for_room_seconds = 3
                    api_keys = ["{self.key}"]
                    token_secret = "{token_secret}"
                """,
                "worker": f"""
                    name = "{host.name}"
                    dir = "{host.disk}/state"
                    listen = "{host.address}:{WORKER_PORT}"
                    proxy_listen = "{host.address}:{PROXY_PORT}"
                    controls = {controls}
                    store = "{store}"
                    accelerator = "tcg"
                    memory_mib = 8192
                    memory_budget_mib = {MEMORY_BUDGET_MIB}
                    shrink_idle_seconds = 1
                    base_memory_mib = {BASE_MEMORY_MIB}
                    spare_vmms = 1
                """,
            }[host.role]
            own += f'node_certificate = "{self.certs}/{host.name}.pem"'
            host.config.write_text(f'metrics_listen = "{host.address}:{METRICS_PORT}"{own}')
            findings.spawn(partial(host.supervise, self.binary, env))

    def status(self) -> dict[str, Any] | None:
        """`GET /region`, from the first gateway that answers."""
        for url in self.urls:
            try:
                answer = self.http.get(f"{url}/region", headers={"X-API-KEY": self.key})
                return dict(answer.raise_for_status().json())
            except httpx.HTTPError:
                continue
        return None

    def metric(self, host: Host, name: str, label: str = "") -> float | None:
        """The first series of a metric, or the first with `label`, such as `kind="disk"`."""
        try:
            page = self.http.get(f"http://{host.address}:{METRICS_PORT}/metrics", timeout=1).text
        except httpx.HTTPError:
            return None
        lines = (it for it in page.splitlines() if it.startswith((f"{name} ", f"{name}{{")))
        return next((float(line.split()[-1]) for line in lines if label in line), None)

    def leader(self) -> Host | None:
        return next((c for c in self.controls if self.metric(c, "forkyard_raft_leader")), None)

    def is_healthy(self) -> bool:
        status = self.status()
        if not status or status["leader"] is None:
            return False
        fit = [w["state"] == "answering" and not w["refusing"] for w in status["workers"]]
        return (
            fit == [True] * len(self.workers)
            and all(control["reachable"] for control in status["controls"])
            and all(self.metric(worker, "forkyard_runs") is not None for worker in self.workers)
            and all(gateway.find("gateway") for gateway in self.gateways)
        )

    def run_cli(self, url: str, *verb: str, seconds: float) -> tuple[bool, Any]:
        """Runs one of the operators' verbs: whether it succeeded, and its JSON or its complaint."""
        env = self.garage.env | {"FORKYARD_URL": url, "FORKYARD_API_KEY": self.key}
        env["FORKYARD_SEALING_KEYS"] = str(self.certs / "sealing.keys")
        command = [str(self.binary), *verb, "--json"]
        try:
            done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=seconds)
        except subprocess.TimeoutExpired:
            return False, f"no answer in {seconds} s"
        try:
            return done.returncode == 0, json.loads(done.stdout)
        except ValueError:
            return done.returncode == 0, done.stdout + done.stderr
