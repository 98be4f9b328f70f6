"""Certificates between nodes, a gateway that serves TLS, and who can reach `dev`."""

import os
import re
import stat
import subprocess
import sys
import tomllib
from contextlib import suppress
from pathlib import Path

import pytest

from paths import JAVASCRIPT, SUPPORT
from region import as_toml, wait_for
from sandboxes import create, fork

HANDSHAKES = "forkyard_tls_handshakes_total"
TLS_PORT, METRICS_PORT = 7843, 7844


def certs(binary, folder, *words):
    command = [binary, "certs", f"--dir={folder}", *words]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def test_one_command_makes_the_certificates_and_later_ones_replace_nothing_else(binary, scratch):
    folder = scratch / "certs"

    def changed_by(*words):
        def files():
            return {(file.name, file.read_bytes()) for file in folder.glob("*")}

        before = files()
        assert certs(binary, folder, *words).returncode == 0
        return {name for name, _ in before ^ files()}

    assert "has no ca.key" in certs(binary, folder, "renew").stderr
    made = changed_by("add", "control-1", "Gateway", "worker:gpu-7")
    assert made >= {"ca.key", "ca.pem", "control-1.pem", "gateway.pem", "gpu-7.pem"}
    assert changed_by("add", "control-1", "worker-2") == {"worker-2.pem"}
    assert changed_by("renew", "gpu-7", "--days=2") == {"gpu-7.pem"}
    assert changed_by("revoke", "worker-2") == {"ca.pem", "worker-2.pem"}
    assert changed_by("rotate") == {"ca.key", "ca.pem"}
    assert "certs renew" in certs(binary, folder, "rotate", "--finish").stderr
    assert changed_by("renew") == {"control-1.pem", "gateway.pem", "gpu-7.pem"}
    assert changed_by("rotate", "--finish") == {"ca.pem"}
    listed = re.findall(r"(\S+) is valid until", certs(binary, folder, "ls").stdout)
    assert listed == ["control:control-1", "gateway:gateway", "worker:gpu-7"]
    assert "ROLE:NAME" in certs(binary, folder, "add", "gpu-8").stderr


def test_a_worker_does_not_start_with_anothers_certificate(shared_region, scratch):
    config = (shared_region.folder / "worker-1.toml").read_text()
    config = re.sub(r"(?m)listen = .*", 'listen = "127.0.0.1:0"', config)
    (scratch / "worker.toml").write_text(config.replace("worker-1.pem", "worker-2.pem"))
    command = [shared_region.binary, "worker", "--config", scratch / "worker.toml"]
    refused = subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)
    assert "is that of worker:worker-2, not of worker:worker-1" in refused.stderr


def test_forks_use_the_connections_that_there_are(region):
    def handshakes_after_forks():
        for placement in ("same-host", "other-host"):
            fork(parent, placement).kill()
        return sum(region.metric(worker, HANDSHAKES) for worker in ("worker-1", "worker-2"))

    parent = create()
    assert 0 < handshakes_after_forks() == handshakes_after_forks()
    expiry = "forkyard_certificate_expiry_timestamp_seconds"
    assert all(region.metric(node, expiry) for node in region.nodes)


def test_dev_listens_on_loopback_alone_and_other_users_cannot_read_its_keys(shared_region):
    region, sockets = shared_region, set()
    for process in region.processes():
        for descriptor in Path(f"/proc/{process.pid}/fd").glob("*"):
            with suppress(FileNotFoundError):
                sockets.add(os.readlink(descriptor))
    # Only this network namespace's sockets count. The nodes' namespaces are joined to no device of
    # it.
    bound = set()
    for table in ("tcp", "tcp6", "udp", "udp6"):
        rows = (row.split() for row in Path("/proc/net", table).read_text().splitlines()[1:])
        bound |= {row[1].split(":")[0] for row in rows if f"socket:[{row[9]}]" in sockets}
    assert bound == {"0100007F"}
    for node in region.nodes.values():
        assert os.readlink(f"/proc/{node['pid']}/ns/net") != os.readlink("/proc/self/ns/net")

    key = region.env["E2B_API_KEY"]
    assert re.fullmatch("e2b_[0-9a-f]{40}", key)
    for wrong in ("", "e2b_" + "0" * 40):
        assert region.api("GET", "/sandboxes", headers={"X-API-KEY": wrong}).status_code == 401
    shared = [it for it in region.folder.iterdir() if it.stat().st_mode & (stat.S_IRWXG | 0o7)]
    assert shared == []
    for process in region.processes():
        with suppress(FileNotFoundError, ProcessLookupError):
            assert key.encode() not in Path(f"/proc/{process.pid}/cmdline").read_bytes()


@pytest.fixture
def over_tls(region, scratch):
    """Runs a command on the gateway's host, with the SDKs pointed at a gateway that serves TLS."""
    assert certs(region.binary, scratch, "add", "gateway").returncode == 0
    assert certs(region.binary, scratch, "site", "127.0.0.1", "region.localhost").returncode == 0
    config = tomllib.loads((region.folder / "gateway-1.toml").read_text()) | {
        "listen": f"127.0.0.1:{TLS_PORT}",
        "metrics_listen": f"127.0.0.1:{METRICS_PORT}",
        "domain": f"region.localhost:{TLS_PORT}",
        "tls_certificate": "site.pem",
    }
    file, log = scratch / "gateway.toml", scratch / "gateway.log"
    file.write_text(as_toml(config))
    enter = ["nsenter", f"--net=/proc/{region.nodes['gateway-1']['pid']}/ns/net"]
    url, trust = f"https://127.0.0.1:{TLS_PORT}", str(scratch / "ca.pem")
    env = {name: url if value.startswith("http") else value for name, value in region.env.items()}
    env |= dict.fromkeys(["SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "NODE_EXTRA_CA_CERTS"], trust)
    env |= {"METRICS": f"http://127.0.0.1:{METRICS_PORT}/metrics"}
    env["PYTHONPATH"] = os.pathsep.join(sys.path)
    with log.open("w") as output:
        gateway = subprocess.Popen(
            [*enter, region.binary, "gateway", "--config", file], stderr=output
        )
    try:
        wait_for("the gateway", lambda: "listening" in log.read_text() or gateway.poll())
        yield lambda *command: subprocess.run([*enter, *command], env=os.environ | env, check=True)
    finally:
        gateway.kill()
        gateway.wait()
        print(log.read_text())


def test_the_sdks_work_over_tls_and_http2(over_tls):
    over_tls(sys.executable, SUPPORT / "tls_client.py")
    over_tls("node", JAVASCRIPT / "tls.js")
