"""Losing a node, and stopping and starting a region. Each test has a region of its own."""

import os
import signal
from pathlib import Path

import pytest
from e2b import Sandbox

from region import Region, wait_for
from sandboxes import create, fork, shell

TCG = "--accelerator=tcg"


def host_state() -> tuple[str, list[str]]:
    return Path("/proc/self/mounts").read_text(), sorted(os.listdir("/sys/class/net"))


def test_forks_go_on_after_the_raft_leader_is_killed(binary, garage, scratch):
    options = ["--controls=3", f"--store={garage.store}", TCG]
    with Region(binary, scratch / "region", options, garage.env) as region:
        controls = {node for node in region.nodes if node.startswith("control")}

        def leaders():
            return [node for node in controls if region.metric(node, "forkyard_raft_leader")]

        parent = create()
        shell(parent, "echo before >note")
        leader = wait_for("a leader", leaders)[0]
        os.kill(region.nodes[leader]["pid"], signal.SIGKILL)
        controls.remove(leader)
        for placement in ("same-host", "other-host"):
            assert shell(fork(parent, placement), "cat note") == "before"
        assert wait_for("a new leader", leaders)
        assert region.nodes[leader]["pid"] not in {process.pid for process in region.processes()}


def test_a_region_stops_without_a_trace_and_starts_with_its_keys_and_catalog(binary, scratch):
    folder, before = scratch / "region", host_state()
    with Region(binary, folder, [TCG]) as first:
        parent = create()
        killed = fork(parent, "other-host")
        killed.kill()
        paused = create()
        shell(paused, "echo asleep >/dev/shm/note")
        paused.pause()
        assert first.stop(signal.SIGTERM) == 0
    assert first.processes() == []
    assert host_state() == before
    assert not (folder / "env").exists() and not (folder / "nodes.json").exists()
    assert (folder / "region.json").stat().st_mode & 0o777 == 0o600
    assert (folder / "store").stat().st_mode & 0o777 == 0o700

    with Region(binary, folder, [TCG]) as second:
        assert second.env["E2B_API_KEY"] == first.env["E2B_API_KEY"]
        assert "was killed" in second.api("GET", f"/sandboxes/{killed.sandbox_id}").text
        assert "was restarted" in second.api("GET", f"/sandboxes/{parent.sandbox_id}").text
        assert shell(fork(create(), "other-host"), "echo again") == "again"
        assert shell(Sandbox.connect(paused.sandbox_id), "cat /dev/shm/note") == "asleep"
        assert len({it.name for it in (folder / "store").iterdir()} - {"stories"}) == 1

        second.stop(signal.SIGKILL)
        wait_for("the nodes to die", lambda: all(p.state == "Z" for p in second.processes()))
    assert host_state() == before


@pytest.mark.parametrize(
    ("how", "processes"), [(signal.SIGINT, 2), (signal.SIGHUP, 4), (signal.SIGTERM, 7)]
)
def test_a_signal_during_start_up_leaves_no_process(binary, scratch, how, processes):
    region = Region(binary, scratch / "region", [TCG])
    try:
        wait_for("start-up to get that far", lambda: len(region.processes()) >= processes)
    finally:
        status = region.stop(how)
    assert status == 0
    assert region.processes() == []
    assert not (region.folder / "env").exists()
