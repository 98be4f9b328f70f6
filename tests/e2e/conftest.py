"""One region on S3 that most tests share, and a way to start others.

`cargo xtask test` runs these as root, with FORKYARD_BINARY set and Garage on PATH.
"""

import os
import tempfile
from pathlib import Path

import pytest

from command_line import CommandLine
from garage import Garage
from images import running_registry
from region import Region, wait_for
from vmms import Vmm

WORKERS = ["worker-1", "worker-2"]


def pytest_addoption(parser):
    what = "a QEMU or a Firecracker to run the conformance tests under; it may be repeated"
    parser.addoption("--vmm", action="append", metavar="kvm|tcg:PATH", help=what)


def pytest_generate_tests(metafunc):
    if "vmm" in metafunc.fixturenames:
        vmms = metafunc.config.getoption("vmm") or ["tcg:/usr/bin/qemu-system-x86_64"]
        metafunc.parametrize("vmm", list(map(Vmm.parse, vmms)), ids=str, scope="module")


@pytest.fixture(scope="session")
def binary() -> Path:
    return Path(os.environ["FORKYARD_BINARY"]).resolve()


@pytest.fixture
def scratch():
    with tempfile.TemporaryDirectory(prefix="forkyard-test-") as folder:
        yield Path(folder)


@pytest.fixture
def registry(scratch):
    (scratch / "registry").mkdir()
    with running_registry(scratch / "registry") as registry:
        yield registry


@pytest.fixture
def command_line(binary, region, scratch):
    with CommandLine(binary, scratch) as cli:
        yield cli


@pytest.fixture(scope="session")
def garage():
    with tempfile.TemporaryDirectory(prefix="forkyard-") as folder, Garage(Path(folder)) as server:
        yield server


@pytest.fixture(scope="session")
def shared_region(binary, garage):
    options = ["--controls=3", "--workers=2", f"--store={garage.store}", "--accelerator=tcg"]
    # Guests touch little of what they reserve.
    options.append("--worker-memory-mib=16384")
    with tempfile.TemporaryDirectory(prefix="forkyard-test-") as folder:
        with Region(binary, Path(folder, "region"), options, garage.env) as region:
            yield region
        assert region.processes() == []


@pytest.fixture
def region(shared_region):
    """The shared region, with no sandbox, template or volume in it."""
    region = shared_region
    region.point_sdk_here()
    logs = {log: log.stat().st_size for log in sorted(region.folder.glob("*.log"))}
    yield region
    # pytest shows this when the test has failed.
    for log, start in logs.items():
        lines = log.read_bytes()[start:].decode(errors="replace").splitlines()
        print(*lines[-30:], sep="\n")
    for sandbox in region.api("GET", "/v2/sandboxes").raise_for_status().json():
        region.api("DELETE", f"/sandboxes/{sandbox['sandboxID']}")
    for template in region.api("GET", "/v2/templates").raise_for_status().json():
        region.api("DELETE", f"/templates/{template['templateID']}")
    for volume in region.api("GET", "/volumes").raise_for_status().json():
        region.api("DELETE", f"/volumes/{volume['volumeID']}")
    region.api("DELETE", "/build-cache")
    for worker in WORKERS:
        wait_for(f"{worker} to empty", lambda w=worker: region.metric(w, "forkyard_runs") == 0)
