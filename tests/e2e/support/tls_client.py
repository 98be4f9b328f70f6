"""Run by the tests of TLS, in a process that trusts the gateway's CA from its start."""

import asyncio
import hashlib
import os
import re
import socket
import ssl
import subprocess

import httpx
import pandastack
from e2b import Sandbox
from websockets.asyncio.client import connect

from paths import SUPPORT
from sandboxes import PATIENCE_SECONDS, create, fork, shell

GATEWAY = httpx.URL(os.environ["E2B_API_URL"])
STREAMS = 6
assert (GATEWAY.scheme, GATEWAY.host) == ("https", "127.0.0.1")


def handshakes() -> int:
    page = httpx.get(os.environ["METRICS"], trust_env=False).text
    return sum(map(int, re.findall(r'handshakes_total\{.*"site".*\} (\d+)', page)))


def commands_and_files(sandbox: Sandbox) -> None:
    before = handshakes()
    started = [
        sandbox.commands.run("read -r line; echo $line", background=True, stdin=True, timeout=0)
        for _ in range(STREAMS)
    ]
    # The streams are all open at once, so they must share connections, as only HTTP/2 can.
    assert handshakes() - before < STREAMS
    for number, command in enumerate(started):
        sandbox.commands.send_stdin(command.pid, f"{number}\n")
        assert command.wait().stdout == f"{number}\n"
    # The file is several times the size of a stream's window.
    data = os.urandom(2 << 20)
    sandbox.files.write("data", data, request_timeout=PATIENCE_SECONDS)
    assert sandbox.files.read("data", "bytes", request_timeout=PATIENCE_SECONDS) == data


def previews(sandbox: Sandbox) -> None:
    sandbox.files.write("guest_site.py", (SUPPORT / "guest_site.py").read_text())
    shell(sandbox, "python3 guest_site.py")
    child = fork(sandbox, "same-host")
    host = child.get_host(8000)
    trust = ssl.create_default_context()
    name = {"sni_hostname": host.partition(":")[0]}
    headers = [("Host", host), ("Cookie", "a=1"), ("Cookie", "b=2")]
    with httpx.Client(http2=True, verify=trust, trust_env=False, timeout=PATIENCE_SECONDS) as http:
        answer = http.post(GATEWAY, headers=headers, content=b"body", extensions=name)
    seen = answer.json()
    assert (answer.http_version, seen["sandbox"]) == ("HTTP/2", child.sandbox_id)
    assert (seen["headers"]["host"], seen["headers"]["cookie"]) == (host, "a=1; b=2")
    assert seen["headers"]["x-forwarded-proto"] == "https"
    assert seen["sha256"] == hashlib.sha256(b"body").hexdigest()
    asyncio.run(websocket(host, trust))


async def websocket(host: str, trust: ssl.SSLContext) -> None:
    # The blocking client reads and writes one TLS socket from two threads, which OpenSSL does not
    # allow, and loses a handshake now and then.
    line = socket.create_connection((GATEWAY.host, GATEWAY.port))
    url = f"wss://{host}/"
    async with connect(url, sock=line, ssl=trust, open_timeout=PATIENCE_SECONDS) as echo:
        await echo.send("over TLS")
        assert await asyncio.wait_for(echo.recv(), PATIENCE_SECONDS) == "over TLS"


sandbox = create()
commands_and_files(sandbox)
previews(sandbox)
assert pandastack.Sandbox.get(sandbox.sandbox_id).exec("echo panda").stdout == "panda\n"
command = [os.environ["FORKYARD_BINARY"], "exec", sandbox.sandbox_id, "echo", "verb"]
assert subprocess.check_output(command, stdin=subprocess.DEVNULL) == b"verb\n"
