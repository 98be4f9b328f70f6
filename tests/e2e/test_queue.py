"""Requests that find the region full wait for room."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from urllib.parse import urlsplit

import pytest

from region import Region, wait_for
from sandboxes import create, shell


@pytest.fixture
def tiny(binary, scratch):
    """A region with room for two sandboxes."""
    options = ["--workers=1", "--accelerator=tcg", "--worker-memory-mib=1024"]
    with Region(binary, scratch / "region", options) as region:
        yield region


def until_waiting(region, count):
    def is_so():
        return region.metric("control-1", "forkyard_queue_requests") == count

    wait_for(f"{count} requests to wait", is_so)


def exits(region, outcome):
    return region.metric("control-1", "forkyard_queue_exits_total", outcome)


@contextmanager
def unanswered(region, path, body):
    """Sends a request, and hangs up when the block ends."""
    gateway, key = urlsplit(region.env["E2B_API_URL"]), region.env["E2B_API_KEY"]
    text = json.dumps(body)
    head = f"POST {path} HTTP/1.1\r\nHost: a\r\nX-API-KEY: {key}\r\nAuthorization: Bearer {key}\r\n"
    with socket.create_connection((gateway.hostname, gateway.port)) as client:
        client.sendall(f"{head}Content-Length: {len(text)}\r\n\r\n{text}".encode())
        yield


def test_requests_wait_for_room_and_one_that_hangs_up_leaves_nothing(tiny):
    paused = create()
    shell(paused, "echo kept >/dev/shm/note")
    paused.pause()
    parent, other = create(), create()
    fork = f"/sandboxes/{parent.sandbox_id}/fork"
    connect = f"/sandboxes/{paused.sandbox_id}/connect"

    refusal = tiny.api("POST", fork, json={"count": 3})
    assert (refusal.status_code, refusal.json()["kind"]) == (503, "capacity")
    assert exits(tiny, "never_fits") == 1

    with (
        unanswered(tiny, "/sandboxes", {"templateID": "base"}),
        unanswered(tiny, f"/v1/sandboxes/{parent.sandbox_id}/fork-tree", {"count": 2}),
        unanswered(tiny, f"/v1/sandboxes/{paused.sandbox_id}/wake", {}),
    ):
        until_waiting(tiny, 3)
        assert tiny.metric("control-1", "forkyard_queue_memory_bytes") == 4 * 512 << 20
    until_waiting(tiny, 0)
    assert exits(tiny, "hung_up") == 3

    with ThreadPoolExecutor() as pool:
        forked = pool.submit(tiny.api, "POST", fork, json={})
        until_waiting(tiny, 1)
        resumed = pool.submit(tiny.api, "POST", connect, json={"timeout": 300})
        until_waiting(tiny, 2)
        other.kill()
        child = forked.result().raise_for_status().json()[0]["sandbox"]["sandboxID"]
        assert not resumed.done()
        parent.kill()
        assert resumed.result().status_code == 201
        created = pool.submit(create)
        until_waiting(tiny, 1)
        tiny.api("DELETE", f"/sandboxes/{child}").raise_for_status()
        last = created.result()

    assert shell(paused, "cat /dev/shm/note") == "kept"
    listed = {sandbox["sandboxID"] for sandbox in tiny.api("GET", "/v2/sandboxes").json()}
    assert listed == {paused.sandbox_id, last.sandbox_id}
    assert exits(tiny, "served") == 3
