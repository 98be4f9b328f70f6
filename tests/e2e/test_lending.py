"""Children that run on another host before their snapshot is in the store."""

import os
import signal

from region import Region
from sandboxes import ask_keeper, create, fork, shell, start_keeper


def test_a_child_fails_with_the_reason_only_if_its_source_dies_first(binary, scratch, garage):
    options = [f"--store={garage.store}", "--accelerator=tcg"]
    with Region(binary, scratch / "region", options, garage.env) as region:
        parent = create()
        source = region.worker_of(parent.sandbox_id)
        start_keeper(parent, 16)
        checksum = ask_keeper(parent, "checksum")
        safe = fork(parent, "other-host")
        region.wait_until_durable(safe.sandbox_id)
        with garage.refusing_writes():
            path, elsewhere = f"/sandboxes/{parent.sandbox_id}/fork", "other-host"
            [early] = region.api(
                "POST", path, json={}, headers={"Forkyard-Placement": elsewhere}
            ).json()
            assert early["sandbox"]["durable"] is False
            os.kill(region.pager_of(source).pid, signal.SIGKILL)
            reason = region.why_it_ends(early["sandbox"]["sandboxID"])
        assert f"its source, worker {source}, lost snapshot" in reason
        assert "before it was durable" in reason
        assert ask_keeper(safe, "checksum") == checksum
        assert shell(fork(safe, "same-host"), "echo on") == "on"
