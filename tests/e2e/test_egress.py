"""Real guests, with `internet.py` as their workers' only way out."""

import secrets
import shutil
import subprocess
import sys
import time

import pytest
from e2b import ALL_TRAFFIC, Sandbox

from internet import ECHO, OTHER, PRIVATE, RESOLVER, SITE, inside, internet
from region import Region, wait_for
from sandboxes import LIFETIME_SECONDS, PATIENCE_SECONDS, fork, shell
from text_search import in_layers, in_memory

WORKERS = ["worker-1", "worker-2"]
TICK = f"echo -n tick $(</proc/sys/kernel/hostname) >/dev/udp/{SITE}/{ECHO}"


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    with internet(tmp_path_factory.mktemp("internet")) as world:
        yield world


@pytest.fixture(scope="module")
def shared_region(binary, world, tmp_path_factory):
    folder = tmp_path_factory.mktemp("egress")
    options = ["--accelerator=tcg", "--worker-memory-mib=16384"]
    with Region(binary, folder / "region", options) as region:
        region.egress = {"resolvers": [RESOLVER], "roots": [str(world.root)]}
        region.public = {}
        for worker in WORKERS:
            region.public[worker] = world.connect(region.nodes[worker]["pid"])
            with region.down(worker, egress=region.egress, spare_vmms=1):
                pass
        yield region
    shutil.rmtree(folder)


def create(**options) -> Sandbox:
    return Sandbox.create(timeout=LIFETIME_SECONDS, request_timeout=PATIENCE_SECONDS, **options)


def reached(sandbox: Sandbox, *places: str) -> list[str]:
    """The places, each a HOST or HOST/PORT, that accept a connection from the sandbox."""
    words = " ".join(place if "/" in place else f"{place}/{ECHO}" for place in places)
    accepted = shell(sandbox, f"for to in {words}; do ! : 3<>/dev/tcp/$to || echo $to; done")
    return accepted.replace(f"/{ECHO}\n", "\n").removesuffix(f"/{ECHO}").split()


def ticks_come_from(world, sandbox: Sandbox) -> None:
    words = f"tick {sandbox.sandbox_id}"
    before = world.seen(words)
    wait_for("its ticks", lambda: world.seen(words) > before + 2)


def test_a_policy_holds_from_the_first_packet_through_changes_forks_and_restarts(region, world):
    sandbox = create()
    worker = region.worker_of(sandbox.sandbox_id)
    host, control = region.public[worker], "10.253.0.16/7701"
    listen = "import socket; s = socket.create_server(('', 7)); print(flush=True); input()"
    command = [*inside(region.nodes[worker]["pid"]), sys.executable, "-c", listen]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as service:
        service.stdout.readline()
        places = [SITE, "other.test", PRIVATE, "inside.test", host, control]
        assert reached(sandbox, *places) == [SITE, "other.test"]
        service.communicate(b"\n")
    assert world.seen(f"tcp to {SITE} from {host}") == 1 and not world.seen(f"to {PRIVATE}")

    sandbox.commands.run(f"while :; do {TICK}; sleep .3; done", background=True, timeout=0)
    stream = f"exec 3<>/dev/tcp/{OTHER}/{ECHO}; cat <&3 2>&1 || true"
    listening = sandbox.commands.run(stream, background=True, timeout=0)
    wait_for("the connection", lambda: world.seen(f"tcp to {OTHER}") == 2)
    sandbox.update_network({"allow_out": [SITE], "deny_out": ["203.0.113.0/24"]})
    assert "reset by peer" in listening.wait().stdout
    assert reached(sandbox, SITE, OTHER) == [SITE]

    body = {"allow_internet_access": False, "timeout": LIFETIME_SECONDS}
    [off] = region.api("POST", f"/sandboxes/{sandbox.sandbox_id}/fork", json=body).json()
    off, heir = Sandbox.connect(off["sandbox"]["sandboxID"]), fork(sandbox, "other-host")
    assert reached(heir, SITE, OTHER) == [SITE]
    ticks_come_from(world, heir)
    heir.kill()
    assert reached(off, SITE, "leak.test") == []

    with region.down(worker, egress=region.egress, spare_vmms=0):
        # Packets that were in flight have arrived after this wait, and the guests run on.
        time.sleep(0.5)
        before = world.seen("")
        time.sleep(1)
        assert world.seen("") == before
    ticks_come_from(world, sandbox)
    assert reached(sandbox, SITE, OTHER) == [SITE]
    assert not world.seen(off.sandbox_id) and not world.seen("leak.test")

    off.update_network({"allow_internet_access": True})
    ticks_come_from(world, off)


def test_a_credential_reaches_its_server_and_is_in_no_guest_and_no_snapshot(region, world):
    secret, witness = secrets.token_hex(16), secrets.token_hex(16)
    stored = set((region.folder / "store").rglob("*"))
    rule = {"transform": {"headers": {"Authorization": f"Bearer {secret}"}}}
    network = {"allow_out": ["*.site.test", "other.test"], "deny_out": [ALL_TRAFFIC]}
    sandbox = create(network=network | {"rules": {"api.site.test": [rule]}})
    sandbox.files.write("root.pem", world.root.read_text())

    # The guest trusts the real servers' CA only where it is told to, so any other request that
    # succeeds over TLS has gone through the proxy.
    script = """curl -sS https://api.site.test/curl http://api.site.test/plain
        cat root.pem /usr/local/share/ca-certificates/forkyard.crt >both.pem
        curl -sSL --cacert both.pem https://api.site.test/away
        curl -sS http://site.test/ 2>&1 || true"""
    assert shell(sandbox, script) == "page" * 3 + "curl: (6) Could not resolve host: site.test"
    assert world.seen(f"/curl with Bearer {secret}") == 1
    assert world.seen("/plain with None") == world.seen("other.test/landed with None") == 1

    # This process has loaded its roots before it is forked to another host, paused and resumed.
    sandbox.files.write("ask.py", ASK)
    sandbox.commands.run(f"python3 ask.py {witness}", background=True, timeout=0)
    ask = "until [ -p go ]; do sleep .1; done; echo {} >go; cat done".format
    assert shell(sandbox, ask("parent")) == "page"
    child = fork(sandbox, "other-host")
    child.pause()
    assert shell(child.connect(), ask("child")) == "page"
    assert [world.seen(f"/{who} with Bearer {secret}") for who in ["parent", "child"]] == [1, 1]

    vmm = region.vmm_of(region.worker_of(sandbox.sandbox_id), sandbox.sandbox_id)
    assert in_memory(vmm.pid, {secret, witness}) == {witness}
    sandbox.pause()
    stored = {it for it in (region.folder / "store").rglob("*") if it.is_file()} - stored
    assert in_layers(region.folder, stored, {secret, witness}) == {witness}
    assert not any(secret in log.read_text() for log in region.folder.glob("*.log"))


ASK = """
import http.client, os, ssl
roots = ssl.create_default_context()
roots.verify_flags |= ssl.VERIFY_X509_STRICT
os.mkfifo("done"), os.mkfifo("go")
while True:
    path = open("go").read().strip()
    server = http.client.HTTPSConnection("api.site.test", context=roots)
    try:
        server.request("GET", "/" + path)
        answer = server.getresponse().read().decode()
    except OSError as error:
        answer = repr(error)
    with open("done", "w") as done:
        done.write(answer)
"""


READER = f"""
import os, select, socket
outside = socket.create_connection(("{SITE}", {ECHO}))
polled = socket.socket(socket.AF_INET6)
polled.connect(("::ffff:{SITE}", {ECHO}))
server = socket.create_server(("", 7000))
local, accepted = socket.create_connection(("10.255.255.2", 7000)), server.accept()[0]
if os.fork():
    os._exit(0)
os.close(1), os.close(2)
results = []
for read in (lambda: outside.recv(1), lambda: select.select([polled], [], []) and polled.recv(1)):
    try:
        results.append(repr(read()))
    except OSError as error:
        results.append(type(error).__name__)
local.sendall(b"whole")
with open("results", "w") as file:
    print(*results, accepted.recv(5).decode(), file=file)
"""


def test_a_child_that_reads_an_inherited_connection_fails_at_once(region):
    parent = create()
    parent.files.write("reader.py", READER)
    shell(parent, "python3 reader.py")
    child = fork(parent, "same-host")
    results = shell(child, "until [ -s results ]; do sleep 0.1; done; cat results")
    assert results == "ConnectionResetError ConnectionResetError whole"
    assert not parent.files.exists("results") and shell(parent, "pgrep -f '^python3 reader'")
