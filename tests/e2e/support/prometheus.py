"""Debian's Prometheus and promtool, and the files that the project ships for them."""

import ctypes
import json
import os
import shutil
import subprocess
import tomllib
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx

from hosts import CLONE_NEWNET
from paths import CHECKOUT
from region import wait_for

SHIPPED = CHECKOUT / "cluster-configs/prometheus"
EXAMPLE_GATEWAY = "https://10.0.0.10:7700"
# Prometheus listens at this address in the gateway's network namespace.
LISTEN = "127.0.0.1:9090"


def program(name):
    return Path(os.environ["FORKYARD_TEST_PROMETHEUS"], name)


def promtool(*words, text=None):
    done = subprocess.run([program("promtool"), *words], input=text, text=True, capture_output=True)
    assert done.returncode == 0, done.stdout + done.stderr


def dashboard_queries():
    """Yields each query's name ("panel: legend") and text, with Grafana's variables filled in."""
    for file in sorted((CHECKOUT / "cluster-configs/grafana").glob("*.json")):
        for panel in json.loads(file.read_text())["panels"]:
            assert panel["datasource"]["uid"] == "${datasource}"
            for target in panel["targets"]:
                query = target["expr"].replace("$__rate_interval", "15m")
                name = f"{panel['title']}: {target.get('legendFormat', '')}".removesuffix(": ")
                yield name, query.replace("$node", "(worker-1|worker-2)")


def page(region, node, path):
    answer = region.http.get(region.nodes[node]["metrics"].replace("/metrics", path))
    return answer.status_code, answer.text


def config_of(region, node):
    return tomllib.loads((region.folder / f"{node}.toml").read_text())


class Prometheus:
    def __init__(self, http, inside):
        self.fetch = lambda path, **query: inside.submit(http.get, path, params=query).result()

    def get(self, path, **query):
        answer = self.fetch(f"/api/v1/{path}", **query)
        assert answer.is_success, (query, answer.text)
        return answer.json()["data"]

    def is_ready(self):
        with suppress(httpx.TransportError):
            return self.fetch("/-/ready").is_success

    def series(self, query):
        """A query's results as (labels, value). NaN, the quantile of no samples, is left out."""
        results = self.get("query", query=query)["result"]
        return [(it["metric"], float(it["value"][1])) for it in results if it["value"][1] != "NaN"]

    def positive(self, query, *labels):
        """The values of `labels`, in the series that are above zero."""
        found = self.series(query)
        return {" ".join(map(of.get, labels)) for of, value in found if value > 0}

    def rules(self):
        return [rule for group in self.get("rules")["groups"] for rule in group["rules"]]

    def firing(self):
        alerts = (it["labels"] for it in self.get("alerts")["alerts"] if it["state"] == "firing")
        return {(labels["alertname"], labels.get("node")) for labels in alerts}


def enter(network):
    with open(network) as namespace:
        assert ctypes.CDLL(None).setns(namespace.fileno(), CLONE_NEWNET) == 0


@contextmanager
def watching(region, folder, key):
    """Runs the shipped config in the gateway's network, with only the gateway's URL changed."""
    shutil.copytree(SHIPPED, folder)
    config = folder / "prometheus.yml"
    gateway = config_of(region, "gateway-1")["listen"]
    config.write_text(config.read_text().replace(EXAMPLE_GATEWAY, f"http://{gateway}"))
    shutil.copy(region.folder / "certs/ca.pem", folder)
    (folder / "forkyard.key").write_text(key + "\n")
    network = f"/proc/{region.nodes['gateway-1']['pid']}/ns/net"
    command = ["nsenter", f"--net={network}", "setpriv", "--pdeathsig=KILL", program("prometheus")]
    command += ["--config.file=prometheus.yml", "--storage.tsdb.path=data"]
    command += [f"--web.listen-address={LISTEN}", "--log.level=warn"]
    with (
        subprocess.Popen(command, cwd=folder) as server,
        ThreadPoolExecutor(1, initializer=enter, initargs=[network]) as inside,
        httpx.Client(base_url=f"http://{LISTEN}", trust_env=False, timeout=60) as http,
    ):
        try:
            prometheus = Prometheus(http, inside)
            wait_for("Prometheus to start", prometheus.is_ready)
            yield prometheus
        finally:
            server.kill()
