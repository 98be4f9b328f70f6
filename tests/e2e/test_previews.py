"""Preview URLs and signed URLs."""

import hashlib
import os
import socket
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import httpx
import pytest
from e2b import Sandbox
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from gateways import SECOND_URL, second_gateway
from paths import SUPPORT
from region import MIB, wait_for
from sandboxes import LIFETIME_SECONDS, PATIENCE_SECONDS, create, fork, shell

PORT, IPV6_PORT = 8000, 8006
TRAFFIC_TOKEN = "E2b-Traffic-Access-Token"


@pytest.fixture(scope="module")
def site(shared_region):
    """A snapshot in which `guest_site.py` is serving."""
    shared_region.point_sdk_here()
    sandbox = create()
    sandbox.files.write("guest_site.py", (SUPPORT / "guest_site.py").read_text())
    shell(sandbox, "python3 guest_site.py")
    snapshot = sandbox.create_snapshot(request_timeout=PATIENCE_SECONDS).snapshot_id
    sandbox.kill()
    yield snapshot
    Sandbox.delete_snapshot(snapshot)


def serve(site, **options) -> Sandbox:
    return Sandbox.create(
        site, timeout=LIFETIME_SECONDS, request_timeout=PATIENCE_SECONDS, **options
    )


def visit(region, sandbox, path="/", port=PORT, headers=None, body=None, gateway=None):
    """Requests a preview, as a browser would that resolves its host name to the gateway."""
    url = (gateway or region.env["E2B_API_URL"]) + path
    headers = {"Host": sandbox.get_host(port)} | (headers or {})
    return region.http.request("POST" if body else "GET", url, headers=headers, content=body)


def websocket(region, sandbox, headers=None):
    gateway = httpx.URL(region.env["E2B_API_URL"])
    line = socket.create_connection((gateway.host, gateway.port))
    url = f"ws://{sandbox.get_host(PORT)}/"
    return connect(url, sock=line, additional_headers=headers, open_timeout=PATIENCE_SECONDS)


def assert_refused(response, status, words):
    assert (response.status_code, response.headers["Forkyard-Answered-By"]) == (status, "gateway")
    assert words in response.json()["message"]


def test_http_and_websocket_reach_a_server_on_loopback(site, region):
    sandbox = serve(site)
    secrets = sandbox.connection_config.sandbox_headers | {"X-API-KEY": region.env["E2B_API_KEY"]}
    by_header = secrets | {"E2b-Sandbox-Port": str(PORT), "Authorization": "Bearer the site's own"}
    seen = region.http.get(region.env["E2B_API_URL"] + "/health?a=%20", headers=by_header).json()
    assert (seen["path"], seen["headers"]["authorization"]) == (
        "/health?a=%20",
        "Bearer the site's own",
    )
    for secret in (secrets["X-Access-Token"], secrets["X-API-KEY"]):
        assert secret not in str(seen)

    body = os.urandom(2 * MIB)
    seen = visit(region, sandbox, body=body).json()
    assert seen["sha256"] == hashlib.sha256(body).hexdigest()
    assert seen["headers"]["host"] == sandbox.get_host(PORT)
    assert visit(region, sandbox, port=IPV6_PORT).json()["sandbox"] == sandbox.sandbox_id
    assert_refused(visit(region, sandbox, port=8001), 502, "port is not open")
    assert_refused(visit(region, sandbox, "/files?path=/etc/hosts", 49983), 401, "X-Access-Token")

    forged = visit(region, sandbox, "/forge")
    assert forged.json() == {"from": "guest"}
    assert not [name for name in forged.headers if name.startswith("forkyard-")]

    with websocket(region, sandbox) as peer:
        for message in ("text", b"\0\xff"):
            peer.send(message)
            assert peer.recv(PATIENCE_SECONDS) == message
        sandbox.kill()
        with pytest.raises(ConnectionClosed):
            peer.recv(PATIENCE_SECONDS)


def test_a_private_preview_needs_its_token_and_only_that_wakes_it(site, region):
    lifecycle = {"on_timeout": "pause", "auto_resume": True}
    sandbox = serve(site, network={"allow_public_traffic": False}, lifecycle=lifecycle)
    token = {TRAFFIC_TOKEN: sandbox.traffic_access_token}
    assert sandbox.traffic_access_token not in visit(region, sandbox, headers=token).text
    with pytest.raises(InvalidStatus, match="403"), websocket(region, sandbox):
        pass
    with websocket(region, sandbox, token) as peer:
        peer.send("in")
        assert peer.recv(PATIENCE_SECONDS) == "in"
    as_access = {"X-Access-Token": sandbox.traffic_access_token}
    assert_refused(visit(region, sandbox, "/health", 49983, as_access), 401, "X-Access-Token")

    sandbox.pause(request_timeout=PATIENCE_SECONDS)
    for wrong in ({}, {TRAFFIC_TOKEN: "wrong"}):
        assert_refused(visit(region, sandbox, headers=wrong), 403, "private")
    assert sandbox.get_info().state == "paused"
    with ThreadPoolExecutor(4) as pool:
        crowd = pool.map(lambda _: visit(region, sandbox, headers=token), range(4))
        assert [response.status_code for response in crowd] == [200] * 4
    assert visit(region, sandbox, headers=token).json()["visits"] == 6
    assert sandbox.get_info().state == "running"


def test_a_url_outlives_pause_rollback_and_a_change_of_host(site, region, scratch):
    sandbox = serve(site)
    name, home = sandbox.sandbox_id, region.worker_of(sandbox.sandbox_id)
    body = os.urandom(MIB)
    with second_gateway(region, scratch) as on_its_host:
        visit_elsewhere = partial(on_its_host, visit, region, gateway=SECOND_URL)

        def visits():
            """Visits through both gateways, and returns the count. The second is told of no
            change.
            """
            for seen in (visit_elsewhere(sandbox, body=body), visit(region, sandbox, body=body)):
                seen = seen.raise_for_status().json()
                assert (seen["sandbox"], seen["sha256"]) == (name, hashlib.sha256(body).hexdigest())
            return seen["visits"]

        assert visits() == 2
        sandbox.pause(request_timeout=PATIENCE_SECONDS)
        assert_refused(visit(region, sandbox), 502, "was not found")
        away = {"Forkyard-Placement": "other-host"}
        sandbox.connect(
            timeout=LIFETIME_SECONDS, request_timeout=PATIENCE_SECONDS, api_headers=away
        )
        assert region.worker_of(name) != home
        assert visits() == 4
        to = {"snapshotID": site}
        region.api("POST", f"/sandboxes/{name}/rollback", json=to).raise_for_status()
        assert visits() == 2


def test_a_quiet_websocket_keeps_a_sandbox_from_being_idle(site, region):
    sandbox = serve(site)
    path = f"/v1/sandboxes/{sandbox.sandbox_id}/lifecycle"
    key = {"Authorization": f"Bearer {region.env['E2B_API_KEY']}"}

    def deadline():
        return sandbox.get_info().end_at

    region.api("PATCH", path, headers=key, json={"ttl_seconds": 20}).raise_for_status()
    with websocket(region, sandbox):
        for _ in range(2):
            was = deadline()
            wait_for("the deadline to move", lambda was=was: deadline() > was)


def test_a_killed_sandboxs_url_never_reaches_the_next_on_its_host(site, region, scratch):
    same_host = {"api_headers": {"Forkyard-Placement": "same-host"}}
    with second_gateway(region, scratch) as on_its_host:
        visit_elsewhere = partial(on_its_host, visit, region, gateway=SECOND_URL)
        dead = []
        for _ in range(3):
            sandbox = serve(site, **same_host)
            assert visit_elsewhere(sandbox).json()["sandbox"] == sandbox.sandbox_id
            for earlier in dead:
                assert_refused(visit_elsewhere(earlier), 502, "was not found")
            worker = region.worker_of(sandbox.sandbox_id)
            sandbox.kill()
            wait_for("its slot", lambda w=worker: region.metric(w, "forkyard_runs") == 0)
            dead.append(sandbox)


def test_a_signed_url_opens_one_file_of_one_sandbox(region):
    sandbox = create()
    sandbox.files.write("other", "secret")
    path, contents = "a b&c=+é%.bin", os.urandom(MIB)
    upload, download = sandbox.upload_url(path), sandbox.download_url(path, "user", 600)
    assert region.http.post(upload, files={"file": contents}).status_code == 200
    child = fork(sandbox, "same-host")
    child.files.write(path, "the child's")
    assert region.http.get(download).content == contents
    assert region.http.get(child.download_url(path)).text == "the child's"
    for extra in ("&path=other", "&username=root"):
        assert region.http.get(download + extra).content == contents

    for key, value in [("path", "other"), ("username", "root"), ("signature_expiration", "9" * 11)]:
        altered = httpx.URL(download).copy_set_param(key, value)
        assert_refused(region.http.get(altered), 401, "signature is not valid")
    assert_refused(region.http.post(download, content=b"x"), 401, "signature is not valid")
    assert_refused(region.http.get(sandbox.download_url(path, "user", -5)), 401, "expired")
    sandbox.kill()
    assert_refused(region.http.get(download), 502, "was not found")
