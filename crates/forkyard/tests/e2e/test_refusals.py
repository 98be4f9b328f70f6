"""`forkyard dev` names the cause and the cure of what stops it, and leaves nothing behind."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from garage import free_ports
from region import processes

NOBODY = 65534


@pytest.fixture
def refusal(binary, scratch):
    """Runs `dev`, which must fail and leave nothing, and returns what it said."""

    def run(*options, folder=None, wrapper=(), env=None, user=None, leaves_folder=False):
        folder = folder or scratch / "new" / "region"
        before = sorted(scratch.rglob("*"))
        # By descriptor, since another user may not be able to enter the checkout.
        with binary.open("rb") as program:
            command = [f"/proc/self/fd/{program.fileno()}", "dev", "--offline", f"--dir={folder}"]
            if not any(option.startswith("--port") for option in options):
                command.append("--port=0")
            dev = subprocess.Popen(
                [*wrapper, *command, *options],
                env=os.environ | (env or {}),
                user=user,
                pass_fds=[program.fileno()],
                stderr=subprocess.PIPE,
                text=True,
                start_new_session=True,
            )
        try:
            said = dev.communicate(timeout=300)[1]
        finally:
            dev.kill()
        assert dev.returncode > 0 and "panicked" not in said and "backtrace" not in said
        assert [process for process in processes() if process.session == dev.pid] == []
        assert leaves_folder or sorted(scratch.rglob("*")) == before
        return said

    return run


@pytest.mark.parametrize(
    "option", ["--controls=2", "--workers=0", "--port=65536", "--store=ftp://b", "--accelerator=x"]
)
def test_a_bad_argument(refusal, option):
    assert option.partition("=")[0] in refusal(option)


def test_not_root(refusal):
    said = refusal(user=NOBODY)
    assert "needs root" in said and "sudo" in said


def test_a_port_that_is_taken(refusal):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        said = refusal(f"--port={port}")
    assert f"127.0.0.1:{port}" in said and "--port" in said


def test_a_folder_that_is_in_use(refusal, region):
    assert "in use by another" in refusal(folder=region.folder)
    assert (region.folder / "env").exists()


def test_a_store_that_is_unreachable(refusal, garage):
    [port] = free_ports(1)
    said = refusal(f"--store=s3://b?endpoint=http://127.0.0.1:{port}&region=r", env=garage.env)
    assert f"127.0.0.1:{port}" in said and "check that it is running" in said


def test_a_store_that_refuses_the_key(refusal, garage):
    env = garage.env | {"AWS_SECRET_ACCESS_KEY": "0" * 64}
    assert "credentials" in refusal(f"--store={garage.store}", env=env)


def test_a_remote_store_while_offline(refusal, garage):
    wrapper = ["unshare", "--net"]
    said = refusal("--store=s3://b?endpoint=http://store.test", env=garage.env, wrapper=wrapper)
    assert "--offline" in said


def test_no_qemu(refusal, scratch):
    said = refusal(env={"PATH": str(scratch)})
    assert "install QEMU" in said and "qemu-system-x86" in said


def test_no_userfaultfd(refusal):
    wrapper = [sys.executable, Path(__file__).with_name("without_userfaultfd.py")]
    assert "userfaultfd" in refusal(wrapper=wrapper)


def test_a_node_that_cannot_start_is_quoted(refusal, scratch):
    (scratch / "control-1").write_text("a file where its folder should be")
    said = refusal("--accelerator=tcg", folder=scratch, leaves_folder=True)
    assert "control-1 ended" in said and str(scratch / "control-1") in said
    assert not (scratch / "env").exists()

    assert "--controls 1" in refusal("--controls=3", folder=scratch)
