"""The SDK's verbs, the command line's, and what each says to bad input."""

import json
import os

import pytest
from e2b import (
    AuthenticationException,
    CommandExitException,
    Sandbox,
    SandboxException,
    SandboxNotFoundException,
)

from command_line import CommandLine
from region import wait_for
from sandboxes import create, fork, shell


def listed() -> set[str]:
    return {info.sandbox_id for info in Sandbox.list().next_items()}


def test_create_get_list_and_kill(region):
    sandbox = Sandbox.create(metadata={"job": "a=b&c"}, envs={"GREETING": "héllo"})
    info = sandbox.get_info()
    assert (info.metadata, info.memory_mb) == ({"job": "a=b&c"}, 512)
    assert listed() == {sandbox.sandbox_id}
    assert shell(sandbox, "echo $GREETING $(whoami) $(sudo whoami)") == "héllo user root"
    assert sandbox.kill()
    assert not sandbox.kill()
    assert not sandbox.is_running()
    assert listed() == set()


def test_commands_stream_and_files_keep_their_bytes(region):
    sandbox = create()
    data = os.urandom(3 << 20)
    sandbox.files.write("a folder/data", data)
    shell(sandbox, "cp 'a folder/data' copy")
    assert sandbox.files.read("/home/user/copy", format="bytes") == data

    # The command ends only if its first line arrives while it still runs.
    script = "echo first; until [ -e seen ]; do sleep 0.1; done; echo last >&2; exit 3"
    with pytest.raises(CommandExitException) as ended:
        sandbox.commands.run(script, on_stdout=lambda _: sandbox.files.write("seen", ""))
    assert (ended.value.stdout, ended.value.stderr) == ("first\n", "last\n")
    assert ended.value.exit_code == 3


def test_a_timeout_ends_a_sandbox_and_its_vmm(region):
    sandbox = create()
    worker = region.worker_of(sandbox.sandbox_id)
    assert region.metric(worker, "forkyard_runs") == 1
    sandbox.set_timeout(1)
    wait_for("the timeout", lambda: region.metric(worker, "forkyard_runs") == 0)
    with pytest.raises(SandboxNotFoundException):
        sandbox.get_info()
    assert "timeout" in region.api("GET", f"/sandboxes/{sandbox.sandbox_id}").json()["message"]


def test_bad_requests_name_their_cause_and_start_nothing(region):
    with pytest.raises(AuthenticationException):
        Sandbox.create(api_key="e2b_" + "0" * 40)
    with pytest.raises(SandboxException, match=r"template nothing was not found.*base"):
        Sandbox.create("nothing")
    with pytest.raises(SandboxNotFoundException, match="nobody was not found"):
        Sandbox.fork("nobody")

    parent = create()
    with pytest.raises(SandboxException, match=r"sideways.*same-host"):
        fork(parent, "sideways")
    refusal = region.api("POST", f"/sandboxes/{parent.sandbox_id}/fork", json={"count": 500})
    assert refusal.status_code == 503
    assert "no capacity" in refusal.text and "add a worker" in refusal.text
    assert listed() == {parent.sandbox_id}


def test_the_command_line_has_the_same_verbs(region, scratch):
    forkyard = CommandLine(region.binary, scratch).attempt

    def answer(verb, *arguments):
        done = forkyard(verb, "--json", *arguments)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    parent = answer("create")["sandboxID"]
    (scratch / "note").write_text("from the host")
    answer("cp", "note", f"{parent}:note")
    child = answer("fork", parent)["sandbox"]["sandboxID"]
    assert {entry["sandboxID"] for entry in answer("ls")} == {parent, child}
    assert answer("exec", child, "--", "cat", "note")["stdout"] == "from the host"
    assert forkyard("exec", child, "--", "sh", "-c", "echo x >>note; exit 7").returncode == 7
    answer("cp", f"{child}:note", "back")
    assert (scratch / "back").read_text() == "from the hostx\n"
    answer("kill", parent, child)
    assert answer("ls") == []

    refusal = forkyard("exec", child, "--", "true")
    assert refusal.returncode != 0 and "was not found" in refusal.stderr


def test_every_node_serves_metrics_and_logs_under_its_name(region):
    child = fork(create(), "same-host")
    worker = region.worker_of(child.sandbox_id)
    assert len(region.nodes) == 6
    for node in region.nodes:
        assert region.metric(node, "forkyard_build_info") == 1
        assert all(key.startswith("forkyard_") for key in region.samples(node))
        assert "\x1b" not in (region.folder / f"{node}.log").read_text()
    assert region.metric("gateway-1", "forkyard_fork_duration_seconds_bucket", 'le="+Inf"') >= 1
    assert region.metric(worker, "forkyard_capture_pause_seconds_count") >= 1
    assert region.metric(worker, "forkyard_layer_memory_bytes") > 0
    lines = (region.folder / f"{worker}.log").read_text().splitlines()
    assert any(f" {worker} " in line and child.sandbox_id in line for line in lines)
