"""A guest whose agent has been replaced by `false_agent.py`, beside an honest sibling."""

import os
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import httpx
import pytest

from paths import SUPPORT
from region import MIB, Process, wait_for
from sandboxes import PATIENCE_SECONDS, create, fork, shell

STALLED, UNREAD = 100, 20


class Hostile:
    def __init__(self, region, sandbox):
        self.region, self.id = region, sandbox.sandbox_id
        self.url = httpx.URL(region.env["E2B_API_URL"])
        self.headers = sandbox.connection_config.sandbox_headers
        source = (SUPPORT / "false_agent.py").read_text()
        sandbox.files.write("/tmp/false_agent.py", source)
        shell(sandbox, "(sleep 1; sudo python3 /tmp/false_agent.py) >/dev/null 2>&1 &")
        wait_for("it to take over", self._has_taken_over)

    def _has_taken_over(self):
        with suppress(httpx.TimeoutException):
            return self.ask("status", timeout=5).status_code == 777

    def ask(self, word, port="49983", **options):
        headers = self.headers | {"E2b-Sandbox-Port": port}
        return self.region.http.get(self.url.join(f"/do-{word}"), headers=headers, **options)

    def translated(self, method, path, **options):
        """Sends a request by PandaStack's routes, for which the gateway reads the answer itself."""
        key = {"Authorization": f"Bearer {self.region.env['E2B_API_KEY']}"}
        return self.region.api(method, f"/v1/sandboxes/{self.id}{path}", headers=key, **options)

    def begin(self, word, length=0):
        """Sends a request, and leaves its answer unread."""
        line = socket.create_connection((self.url.host, self.url.port))
        headers = self.headers | {"Host": "gateway", "Content-Length": length}
        head = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        line.sendall(f"POST /do-{word} HTTP/1.1\r\n{head}\r\n".encode())
        return line

    def fork(self):
        placement = {"Forkyard-Placement": "same-host"}
        return self.region.api("POST", f"/sandboxes/{self.id}/fork", json={}, headers=placement)


def lies_are_not_passed_on(hostile):
    forged = hostile.ask("forge")
    assert (forged.status_code, forged.headers["Content-Type"]) == (307, "application/octet-stream")
    assert set(forged.headers) <= {
        "content-length",
        "content-type",
        "date",
        "x-content-type-options",
        "x-request-id",
    }
    forged = hostile.ask("forge", port="80").headers
    assert (forged["Set-Cookie"], forged["Location"]) == ("a=1", "/health")
    assert not any(name.startswith(("forkyard", "clear-site")) for name in forged)
    hostile.region.http.cookies.clear()
    assert hostile.ask("smuggle").text == "hi"
    with pytest.raises(httpx.TransportError):
        hostile.ask("short")
    assert not any("777" in sample for sample in hostile.region.samples("gateway-1"))


def floods_are_cut_off(hostile):
    for word in ("babble", "switch", "head", "interim"):
        refused = hostile.ask(word)
        assert (refused.status_code, refused.headers["Forkyard-Answered-By"]) == (502, "gateway")
        assert "did not answer" in refused.text, word
    assert hostile.region.api("GET", f"/sandboxes/{hostile.id}/metrics").status_code == 503
    for path in ("/ports", "/logs", "/fs/stat?path=do-body"):
        assert "too long" in hostile.translated("GET", path).text, path
    assert "over the limit" in hostile.translated("POST", "/exec", json={"cmd": "do-frame"}).text


def its_line_fails_its_own_children_alone(hostile):
    for word, reason in (("lie", "refused"), ("flood", "answered wrongly")):
        hostile.ask(f"line_{word}")
        assert f"agent {reason}" in hostile.fork().text


def test_an_agent_that_lies_floods_and_stalls_harms_no_sibling_and_no_node(region):
    sibling = create()
    worker = region.worker_of(sibling.sandbox_id)
    hostile = Hostile(region, fork(sibling, "same-host"))
    nodes = [Process.of(region.nodes[node]["pid"]) for node in (worker, "gateway-1")]
    logs = sorted(region.folder.glob("*.log"))

    def memory():
        return [node.memory("RssAnon") for node in nodes]

    def descriptors():
        return [len(os.listdir(f"/proc/{node.pid}/fd")) for node in nodes]

    def grown(measure, since):
        return max(now - then for now, then in zip(measure(), since, strict=True))

    logged = sum(log.stat().st_size for log in logs)
    lies_are_not_passed_on(hostile)
    floods_are_cut_off(hostile)
    its_line_fails_its_own_children_alone(hostile)
    hostile.ask("line_stall")

    calm, open_before = memory(), descriptors()
    with ThreadPoolExecutor(1) as pool, ExitStack() as lines:
        stuck = pool.submit(hostile.fork)
        lines.callback(region.api, "DELETE", f"/sandboxes/{hostile.id}/tree")
        for word in ["stall"] * STALLED + ["body"] * UNREAD:
            lines.enter_context(hostile.begin(word))
        upload = lines.enter_context(hostile.begin("stall", length=1 << 40))
        upload.settimeout(1)
        with pytest.raises(TimeoutError):
            for _ in range(1024):
                upload.sendall(bytes(MIB))

        assert shell(fork(sibling, "same-host"), "echo child") == "child"
        sibling.files.write("note", "sibling", request_timeout=PATIENCE_SECONDS)
        assert shell(sibling, "cat note") == "sibling"
        assert STALLED < grown(descriptors, open_before) < 2 * (STALLED + UNREAD) + 100
        assert grown(memory, calm) < 64 * MIB
        assert not stuck.done()
    assert "error" in stuck.result().text or stuck.result().is_error

    wait_for("its connections to close", lambda: grown(descriptors, open_before) < 50)
    assert sum(log.stat().st_size for log in logs) - logged < 64 << 10
    assert not any("\x1b" in log.read_text() or "\nforged" in log.read_text() for log in logs)


def test_a_pause_whose_flush_fails_is_refused_once_and_says_so(region):
    hostile = Hostile(region, create())
    hostile.ask("line_lie")
    refused = region.api("POST", f"/sandboxes/{hostile.id}/pause")
    assert refused.is_error and "has not flushed its disk" in refused.text
    assert region.detail(hostile.id)["state"] == "running"
    region.api("POST", f"/sandboxes/{hostile.id}/pause").raise_for_status()
