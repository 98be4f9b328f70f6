"""The operators' verbs, on the shared region."""

import pytest

from command_line import FAILED, CommandLine
from region import wait_for


@pytest.fixture
def cli(region, scratch, garage, monkeypatch):
    for name, value in garage.env.items():
        monkeypatch.setenv(name, value)
    with CommandLine(region.binary, scratch) as cli:
        yield cli
        for worker in ("worker-1", "worker-2"):
            cli("worker", "undrain", worker)


def test_status_shows_the_nodes_and_unsafe_changes_are_refused(cli):
    def agreed():
        status = cli.json("cluster", "status")
        digests = {(node["digestIndex"], node["digest"]) for node in status["controls"]}
        return status["leader"] and len(digests) == 1 and status

    status = wait_for("the control nodes to agree", agreed)
    roles = {node["id"]: node["role"] for node in status["controls"] if node["reachable"]}
    assert roles == dict.fromkeys([1, 2, 3], "follower") | {status["leader"]: "leader"}
    assert [worker["state"] for worker in status["workers"]] == ["answering"] * 2
    shown = cli("cluster", "status")
    assert all(text in shown for text in (status["clusterID"], "worker-2", "LEASE AGE"))
    assert cli.json("cluster", "upgrade") == {"formatLevel": 2, "previousLevel": 2}

    first = status["controls"][0]["address"]
    cli("cluster", "add", "1", first)
    for arguments, words in [
        (["cluster", "add", "4", first], "has the id 1, not 4"),
        (["cluster", "add", "4", "127.0.0.1:1"], "cannot reach"),
        (["cluster", "add", "4", "nowhere"], "host:port"),
        (["cluster", "remove", "9"], "never had a control node 9"),
        (["cluster", "retire", status["clusterID"]], "not restored"),
        (["worker", "drain", "nobody"], "was not found"),
        (["worker", "remove", "nobody"], "was not found"),
    ]:
        assert words in cli.refusal(*arguments)
    assert "--config" in cli.attempt("worker").stderr

    backup = cli("cluster", "backup")
    [listed] = (it for it in cli.json("cluster", "backups") if not it["automatic"])
    assert backup == f"{status['clusterID']}/{listed['backupID']}"
    assert backup in cli("cluster", "backups")
    cli("cluster", "delete-backup", backup)
    assert "was not found" in cli.refusal("cluster", "delete-backup", backup)


def test_a_drain_reports_what_cannot_move_and_then_where_it_went(cli, region):
    sandbox = cli("create")
    cli.sh(sandbox, "echo kept >/dev/shm/note")
    home = region.worker_of(sandbox)
    [other] = {"worker-1", "worker-2"} - {home}
    assert "drain it first" in cli.refusal("worker", "remove", home)
    assert cli.json("worker", "drain", other) == {"worker": other, "empty": True, "sandboxes": []}
    stuck = cli.attempt("worker", "drain", home, "--patience=300ms")
    assert stuck.returncode == FAILED and stuck.stdout.startswith(f"{sandbox} stuck: ")

    cli("worker", "undrain", home)
    cli("worker", "undrain", other)
    [moved] = cli.json("worker", "drain", home)["sandboxes"]
    assert (moved["sandboxID"], moved["outcome"], moved["workerID"]) == (sandbox, "moved", other)
    assert 0 < moved["startMs"] <= moved["pausedMs"]
    assert cli.sh(sandbox, "cat /dev/shm/note") == "kept"
