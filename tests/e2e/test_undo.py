"""Which commands `undo` takes back, and what it says when there is none."""

import pytest
from e2b import Sandbox, SandboxException
from e2b.exceptions import AuthenticationException

from sandboxes import create, fork, shell


def keep_checkpoints(region, sandbox: Sandbox, count: int) -> None:
    path = f"/sandboxes/{sandbox.sandbox_id}/checkpoints"
    region.api("PUT", path, json={"keep": count}).raise_for_status()


def undo(region, sandbox: Sandbox):
    return region.api("POST", f"/sandboxes/{sandbox.sandbox_id}/undo")


def test_a_command_that_never_started_is_not_undone_and_pushes_out_no_checkpoint(region):
    sandbox = create()
    keep_checkpoints(region, sandbox, 1)
    shell(sandbox, "touch first")
    shell(sandbox, "rm .bashrc")
    for options in ({"cwd": "/nope"}, {"user": "nobody-here"}, {"envs": {"A": "b" * 200_000}}):
        with pytest.raises((SandboxException, AuthenticationException)):
            sandbox.commands.run("true", **options)
    assert undo(region, sandbox).json()["undone"] == "rm .bashrc"
    assert sandbox.files.exists(".bashrc") and sandbox.files.exists("first")
    assert undo(region, sandbox).status_code == 409


def test_undo_says_to_turn_checkpoints_on_only_if_they_are_off(region):
    parent = create()
    assert "turned on" in undo(region, parent).text
    keep_checkpoints(region, parent, 4)
    shell(parent, "true")
    child = fork(parent, "same-host")
    parent.pause()
    parent.connect()
    for sandbox in (child, parent):
        refusal = undo(region, sandbox)
        assert refusal.status_code == 409
        assert "before each command" in refusal.text and "turned on" not in refusal.text
