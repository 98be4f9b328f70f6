"""PandaStack's Python SDK, unmodified."""

import os
import time
from urllib.parse import urlsplit

import pytest
from pandastack import Client, Sandbox, get_default_client, set_default_client
from pandastack.exceptions import (
    AuthError,
    BadRequestError,
    CommandFailed,
    NotFoundError,
    SandboxTimeout,
    ServerError,
)

from region import wait_for
from sandboxes import PATIENCE_SECONDS


@pytest.fixture
def client(region):
    url, key = region.env["PANDASTACK_API"], region.env["PANDASTACK_API_KEY"]
    return Client(api_url=url, api_key=key, timeout=PATIENCE_SECONDS)


@pytest.fixture
def sandbox(client):
    return client.sandboxes.create(metadata={"job": "é"})


def ids(client):
    return {sandbox.id for sandbox in client.sandboxes.list()}


def test_refusals_name_their_cause(region, client):
    with pytest.raises(AuthError, match="not one of this region's"):
        Client(api_url=client.api_url, api_key="wrong").sandboxes.list()
    with pytest.raises(NotFoundError, match=r"browser was not found.*base"):
        client.sandboxes.create("browser")
    with pytest.raises(BadRequestError, match="volumes"):
        client.sandboxes.create("base", volumes=[{"name": "data"}])
    with pytest.raises(BadRequestError, match="ttl_seconds"):
        client.sandboxes.create("base", ttl_seconds=-1)
    with pytest.raises(NotFoundError, match="not found"):
        client.sandboxes.get("278a4f42-3467-4424-98e6-a547646dd0fd")
    for name in ["apps", "databases", "functions", "schedules", "templates", "tokens", "volumes"]:
        with pytest.raises(ServerError, match=f"{name} are not supported"):
            getattr(client, name).list()
    assert ids(client) == set()
    bearer = {"Authorization": f"Bearer {client.api_key}"}
    refusal = region.api("POST", "/v1/sandboxes", json={"gpu": 1}, headers=bearer)
    assert "`gpu`" in refusal.json()["error"]
    paths = region.api("GET", "/openapi.json").json()["paths"]
    assert paths["/v1/sandboxes/{id}/exec"]["post"]["security"] == [{"bearer": []}]


def test_commands(sandbox):
    result = sandbox.exec("whoami; cat; printf 'é\\377' >&2; exit 3")
    assert (result.stdout, result.stderr, result.exit_code) == ("root\n", "é\ufffd", 3)
    killed = sandbox.exec("kill -9 $$")
    assert (killed.exit_code, killed.stderr) == (-1, "signal: killed\n")
    with pytest.raises(CommandFailed):
        sandbox.exec("false", check=True)
    with pytest.raises(SandboxTimeout):
        sandbox.exec("sleep 600", timeout_seconds=1)
    with pytest.raises(SandboxTimeout):
        sandbox.exec_stream("sleep 600", timeout_seconds=1)
    with pytest.raises(ServerError, match="template build code-interpreter"):
        sandbox.create_code_context()

    # The output has a character that is cut in two, and two that Python takes for line ends.
    out, err = [], []
    command = (
        r"printf '\303'; sleep 0.3; printf '\251 \302\205\342\200\250🐼\n'; echo e >&2; exit 4"
    )
    assert sandbox.exec_stream(command, out.append, err.append) == 4
    assert ("".join(out), "".join(err)) == ("é \x85\u2028🐼\n", "e\n")

    sandbox.exec("echo out-é; echo err-$((6 * 7)) >&2")
    assert "err-42" in list(sandbox.logs(stream="stderr"))
    assert "out-é" not in list(sandbox.logs(stream="stderr"))
    assert "out-é" in sandbox.logs(follow=True)

    with pytest.raises(BadRequestError, match=r"over 16 MiB.*stream"):
        sandbox.exec("echo $$ > pid; exec base64 /dev/zero")
    wait_for("its end", lambda: sandbox.exec("kill -0 $(cat pid)").exit_code != 0)


def test_filesystem(sandbox):
    files, path, content = sandbox.filesystem, "/workspace/a b/é&+%.bin", os.urandom(3 << 20)
    assert files.write(path, content) == {"path": path, "bytes": len(content)}
    assert files.read(path) == content
    assert files.write("empty", "") == {"path": "/root/empty", "bytes": 0}
    info = files.stat(path)
    assert (info.size, info.is_dir, info.mode) == (len(content), False, "f")
    assert abs(info.mtime - time.time()) < PATIENCE_SECONDS
    assert [[file.path for file in found] for _, _, found in files.walk("/workspace")] == [
        [],
        [path],
    ]
    sandbox.exec("ln -s . /workspace/loop")
    assert len(list(files.walk("/workspace"))) == 2
    assert not files.exists("/workspace/none")
    with pytest.raises(NotFoundError, match="/workspace/none"):
        files.read("/workspace/none")
    with pytest.raises(BadRequestError, match="directory"):
        files.write("/workspace", "text")


def test_forks_and_promotion(region, client, sandbox):
    sandbox.filesystem.write("/dev/shm/memory", "kept")
    with sandbox.fork(metadata={"branch": "a"}) as cousin:
        assert cousin.metadata.items() >= {"job": "é", "branch": "a"}.items()
        assert cousin.filesystem.read("/dev/shm/memory") == b"kept"
        winner, loser = sandbox.fork_tree(2)
        with pytest.raises(BadRequestError, match="tree_id"):
            winner.promote(cleanup_siblings=True, tree_id=cousin.metadata["fork_tree_id"])
        assert winner.promote()["deleted"] == []
        # This child inherits the tree's tag, but is no sibling.
        [heir] = region.api("POST", f"/sandboxes/{winner.id}/fork").raise_for_status().json()
        heir = client.sandboxes.get(heir["sandbox"]["sandboxID"])
        with pytest.raises(BadRequestError, match="in no tree"):
            heir.promote(cleanup_siblings=True)
        assert winner.promote(cleanup_siblings=True)["deleted"] == [loser.id]
        assert winner.promote(cleanup_siblings=True)["deleted"] == []
        assert ids(client) == {sandbox.id, cousin.id, winner.id, heir.id}
        heir.kill()
    with pytest.raises(BadRequestError, match="fork"):
        sandbox.promote()
    with pytest.raises(BadRequestError, match="metadata holds"):
        sandbox.fork_tree(1000, {"large": "x" * (1 << 20)})
    with pytest.raises(BadRequestError, match="1 to 1000"):
        sandbox.fork_tree(10**12)
    with sandbox:
        sandbox.kill()
    assert ids(client) == {winner.id}
    with pytest.raises(NotFoundError, match="killed"):
        sandbox.exec("true")
    assert winner.filesystem.read("/dev/shm/memory") == b"kept"


def test_explore(client, sandbox):
    sandbox.set_persistent(True)
    lifecycles = []

    def score(branch, outcome):
        lifecycles.append(branch.lifecycle())
        return float(outcome.stdout_tail or 0)

    candidates = ["echo 1", "echo 2 | tee /root/best"]
    result = sandbox.explore(candidates, score_fn=score, ttl_seconds=500)
    assert (result.errors, result.winner_outcome.files_changed) == ([], ["/root/best"])
    assert ids(client) == {sandbox.id, result.winner.id}
    assert [(one["ttl_seconds"], one["persistent"]) for one in lifecycles] == [(500, False)] * 2


def test_snapshots(client, sandbox):
    sandbox.filesystem.write("/dev/shm/memory", "kept")
    snapshot = sandbox.snapshot()
    [listed] = client.snapshots.list(sandbox_id=sandbox.id)
    assert listed == client.snapshots.get(snapshot)
    assert (listed["id"], listed["template"]) == (snapshot, "base")
    sandbox.kill()
    restored = client.sandboxes.create(from_snapshot=snapshot)
    client.snapshots.delete(snapshot)
    assert restored.filesystem.read("/dev/shm/memory") == b"kept"
    with pytest.raises(NotFoundError):
        client.snapshots.get(snapshot)


def test_use_wakes_a_hibernated_sandbox_but_not_a_paused_one(region, sandbox):
    sandbox.filesystem.write("/site/index.html", "page")
    sandbox.exec("python3 -m http.server 8000 --directory /site &")
    assert list(wait_for("the server", sandbox.preview_urls)) == [8000]
    host = {"Host": urlsplit(sandbox.preview_url(8000)).netloc}

    sandbox.pause()
    assert sandbox.refresh().status == "paused"
    with pytest.raises(BadRequestError, match="paused"):
        sandbox.exec("true")
    assert region.http.get(region.env["PANDASTACK_API"], headers=host).status_code == 502
    sandbox.resume()
    assert sandbox.refresh().status == "running"

    sandbox.hibernate()
    sandbox.hibernate()
    assert sandbox.set_ttl(900)["ttl_seconds"] == 900
    with sandbox.fork() as child:
        assert child.filesystem.read("/site/index.html") == b"page"
    assert sandbox.refresh().status == "hibernated"
    assert sandbox.exec("echo awake").stdout == "awake\n"
    sandbox.wake()
    assert region.http.get(region.env["PANDASTACK_API"], headers=host).text == "page"


def test_a_change_of_lifecycle_keeps_a_timeout_that_was_set_another_way(region, client):
    made = region.api("POST", "/v2/sandboxes", json={"timeout": 8 * 3600}).json()
    assert client.sandboxes.get(made["sandboxID"]).set_persistent(False)["ttl_seconds"] > 7 * 3600


def test_an_idle_sandbox_ends_unless_it_is_persistent(client, sandbox):
    # The default client takes the region's address from the environment.
    set_default_client(Client(timeout=PATIENCE_SECONDS))
    assert get_default_client().api_url == client.api_url
    # The sandbox's start and its waking may each take longer than this TTL.
    with Sandbox.create(ttl_seconds=1, persistent=True) as persistent:
        persistent.filesystem.write("/dev/shm/memory", "kept")
    assert sandbox.set_ttl(3)["ttl_seconds"] == 3
    assert sandbox.exec("sleep 6; echo in use").stdout == "in use\n"
    wait_for("the idle one to end", lambda: ids(client) == {persistent.id})
    for _ in range(2):
        wait_for("it to hibernate", lambda: persistent.refresh().status == "hibernated")
        assert persistent.filesystem.read("/dev/shm/memory") == b"kept"
