"""`forkyard dev` names the cause and the cure of what stops it, and leaves nothing behind."""

import os
import socket
import subprocess
import sys
import tomllib

import pytest

from garage import free_ports
from paths import SUPPORT
from region import as_toml, processes
from vmms import WITHOUT_KVM

NOBODY = 65534


@pytest.fixture
def refusal(binary, scratch):
    """Runs `dev`, which must fail and leave nothing, and returns what it said."""

    def run(*options, folder=None, wrapper=(), env=None, user=None, leaves_folder=False):
        folder = folder or scratch / "new" / "region"
        before = sorted(scratch.rglob("*"))
        # The binary is run by descriptor, since another user may not be able to enter the checkout.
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
    wrapper = [sys.executable, SUPPORT / "without_userfaultfd.py"]
    assert "userfaultfd" in refusal(wrapper=wrapper)


def test_only_dev_falls_back_to_emulation_and_it_says_so(binary, refusal, scratch):
    said = refusal("--accelerator=KVM", wrapper=WITHOUT_KVM)
    assert "KVM does not work here" in said and "failed to initialize kvm" in said

    # This file stops `dev` once it has chosen an accelerator and written the worker's config.
    (scratch / "control-1").write_text("a file where its folder should be")
    said = refusal(folder=scratch, wrapper=WITHOUT_KVM, leaves_folder=True)
    assert "guests are emulated" in said and "control-1 ended" in said

    config = tomllib.loads((scratch / "worker-1.toml").read_text())
    assert config.pop("accelerator") == "tcg"
    config |= {key: "127.0.0.1:0" for key in ("listen", "proxy_listen", "metrics_listen")}
    (scratch / "default.toml").write_text(as_toml(config | {"controls": ["127.0.0.1:1"]}))
    command = [*WITHOUT_KVM, binary, "worker", f"--config={scratch / 'default.toml'}"]
    worker = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert worker.returncode > 0 and "KVM does not work here" in worker.stderr


def test_a_cpu_baseline_that_the_host_cannot_provide(refusal):
    said = refusal("--accelerator=tcg", "--cpu-baseline=Nehalem-v1,+avx512f")
    assert "cpu_baseline" in said and ",-avx512f" in said


def test_a_node_that_cannot_start_is_quoted(refusal, scratch):
    (scratch / "control-1").write_text("a file where its folder should be")
    said = refusal("--accelerator=tcg", folder=scratch, leaves_folder=True)
    assert "control-1 ended" in said and str(scratch / "control-1") in said
    assert not (scratch / "env").exists()

    assert "--controls 1" in refusal("--controls=3", folder=scratch)
