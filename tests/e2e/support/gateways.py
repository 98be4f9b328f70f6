"""Gives a region a second gateway, on the first one's host."""

import ctypes
import re
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from region import wait_for

PORTS = {"listen": 7800, "metrics_listen": 7801}
SECOND_URL = f"http://127.0.0.1:{PORTS['listen']}"


@contextmanager
def second_gateway(region, folder):
    """Runs a gateway at `SECOND_URL`, and yields a function that makes a call on its host."""
    config = (region.folder / "gateway-1.toml").read_text()
    for key, port in PORTS.items():
        config = re.sub(f"(?m)^{key} = .*", f'{key} = "127.0.0.1:{port}"', config)
    (folder / "gateway.toml").write_text(config)

    def enter_its_host():
        with open(f"/proc/{region.nodes['gateway-1']['pid']}/ns/net") as namespace:
            assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0

    def is_listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", PORTS["listen"])) == 0

    with ThreadPoolExecutor(1, initializer=enter_its_host) as inside:
        command = [region.binary, "gateway", "--config", folder / "gateway.toml"]
        process = inside.submit(subprocess.Popen, command).result()
        try:
            inside.submit(wait_for, "the second gateway", is_listening).result()
            yield lambda *call, **options: inside.submit(*call, **options).result()
        finally:
            process.terminate()
            process.wait()
