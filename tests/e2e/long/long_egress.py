"""`dev` with its way out, on a machine that is a namespace; and clients with their own roots."""

import importlib
import subprocess
import sys
import zipfile
from pathlib import Path

from internet import ECHO, OTHER, PRIVATE, RESOLVER, inside
from region import START_SECONDS, STOP_SECONDS, wait_for
from sandboxes import shell
from test_egress import create, shared_region, world  # noqa: F401

CLIENTS = ["anyio", "certifi", "charset_normalizer", "h11", "httpcore", "httpx", "idna"]
CLIENTS += ["requests", "urllib3"]


def test_dev_gives_guests_the_internet_and_not_the_machine(binary, scratch, world):  # noqa: F811
    (scratch / "resolv.conf").write_text(f"nameserver {RESOLVER}\n")
    # The stand-in machine waits until it has its link, and serves a port of its own.
    service = f"import socket, time; s = socket.create_server(('', {ECHO})); time.sleep(9999)"
    script = f"""ip link set lo up; mount --bind resolv.conf /etc/resolv.conf; echo; read -r go
        setpriv --pdeathsig=KILL {sys.executable} -c "{service}" &
        exec {binary} dev --dir region --workers 1 --accelerator tcg"""
    command = ["setpriv", "--pdeathsig=TERM", "unshare", "--net", "--mount", "sh", "-ec", script]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=scratch, **pipes) as dev:
        try:
            dev.stdout.readline()
            machine = world.connect(dev.pid)
            dev.stdin.write(b"\n")
            dev.stdin.flush()
            env = scratch / "region" / "env"
            wait_for("the region", lambda: env.exists() or dev.poll() is not None, START_SECONDS)
            probe = f"""curl -sS http://site.test/dev; for to in {OTHER} {PRIVATE} {machine}; do
                ! : 3<>/dev/tcp/$to/{ECHO} || echo " $to"; done"""
            client = f'. {env}; {binary} exec "$({binary} create)" -- bash -c "$0"'
            command = [*inside(dev.pid), "sh", "-ec", client, probe]
            assert subprocess.check_output(command, text=True) == f"page {OTHER}\n"
            assert world.seen(f"tcp to {OTHER} from {machine}") == 1
        finally:
            dev.terminate()
            dev.wait(STOP_SECONDS)


def test_requests_and_httpx_trust_the_proxy_despite_certifi(region, scratch, world):  # noqa: F811
    with zipfile.ZipFile(scratch / "clients.zip", "w") as clients:
        for name in CLIENTS:
            folder = Path(importlib.import_module(name).__file__).parent
            for file in (it for it in folder.rglob("*") if it.suffix in {".py", ".pem"}):
                clients.write(file, file.relative_to(folder.parent))
    rule = {"transform": {"headers": {"Authorization": "hush"}}}
    sandbox = create(network={"rules": {"api.site.test": [rule]}})
    sandbox.files.write("clients.zip", (scratch / "clients.zip").read_bytes())
    for client in ["requests", "httpx"]:
        program = f"import {client}; print({client}.get('https://api.site.test/{client}').text)"
        assert shell(sandbox, f'PYTHONPATH=clients.zip python3 -c "{program}"') == "page"
        assert world.seen(f"/{client} with hush") == 1
