"""A real gateway and real control nodes, whose simulated workers take any number of sandboxes."""

import json
import secrets
import socket
import subprocess
from contextlib import ExitStack, contextmanager, suppress

import httpx

from region import as_toml, wait_for

WORKERS = 12


class SimulatedRegion:
    def __init__(self, binary, folder, stack):
        self.binary = binary
        self.folder = folder
        self.key = secrets.token_hex(20)
        command = [binary.with_name("forkyard-bench"), "simulate", binary, folder, str(WORKERS)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.fleet = stack.enter_context(subprocess.Popen(command, text=True, **pipes))
        controls = json.loads(self.fleet.stdout.readline())
        with socket.create_server(("127.0.0.1", 0)) as free:
            listen = f"127.0.0.1:{free.getsockname()[1]}"
        config = {
            "listen": listen,
            "metrics_listen": "127.0.0.1:0",
            "node_certificate": "certs/gateway.pem",
            "controls": controls,
            "api_keys": [self.key],
            "token_secret": secrets.token_hex(32),
        }
        (folder / "gateway.toml").write_text(as_toml(config))
        (folder / "certs/sealing.keys").write_text(secrets.token_hex(32))
        self.url = f"http://{listen}"
        headers = {"X-API-KEY": self.key}
        client = httpx.Client(base_url=self.url, headers=headers, trust_env=False, timeout=120)
        self.http = stack.enter_context(client)
        self.start_gateway()
        stack.callback(self.stop_gateway)

    def start_gateway(self):
        def is_up():
            with suppress(httpx.TransportError):
                return self.http.get("/team").is_success

        command = [self.binary, "gateway", f"--config={self.folder}/gateway.toml"]
        self.gateway = subprocess.Popen(command)
        wait_for("the gateway", is_up)

    def stop_gateway(self):
        self.gateway.kill()
        self.gateway.wait()

    def fork(self, parent, metadata):
        """Forks a child for each item of `metadata`, and returns their ids. With no parent, the
        children are made from `base`.
        """
        print(json.dumps([parent, metadata]), file=self.fleet.stdin, flush=True)
        return json.loads(self.fleet.stdout.readline())


@contextmanager
def running_simulated_region(binary, folder):
    with ExitStack() as stack:
        yield SimulatedRegion(binary, folder, stack)
