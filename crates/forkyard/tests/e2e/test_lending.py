"""Children that run on another host before their snapshot is in the store."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

from region import MIB, Region, wait_for
from sandboxes import ask_keeper, create, fork, shell, start_keeper


def test_with_a_stalled_source_and_a_hot_writer_children_see_the_captured_instant(region, garage):
    parent = create()
    source = region.worker_of(parent.sandbox_id)
    start_keeper(parent, 64)
    checksum = ask_keeper(parent, "checksum")
    ask_keeper(parent, "storm")
    with garage.refusing_writes(), ThreadPoolExecutor() as pool:
        near, far = fork(parent, "same-host"), fork(parent, "other-host")
        ask_keeper(parent, "scribble")
        away = region.worker_of(far.sandbox_id)
        borrowed = region.metric(away, "forkyard_borrowed_bytes_total")
        # The parent and its pager go on, and the parent writes, but nothing is lent or renewed.
        with region.stalled(source):
            waiting = pool.submit(ask_keeper, far, "checksum")
            wait_for("its lease to lapse", lambda: region.detail(near.sandbox_id)["workerSilent"])
            assert not waiting.done()
        assert waiting.result() == ask_keeper(near, "checksum") == checksum
        assert [ask_keeper(each, "audit") for each in (near, far, parent)] == ["0 wrong"] * 3
        assert region.metric(away, "forkyard_borrowed_bytes_total") - borrowed > 56 * MIB
        assert region.detail(far.sandbox_id)["durable"] is False
        parent.kill()
        near.kill()

    # The upload was never given up, and what the child borrowed is in what it stores.
    region.wait_until_durable(far.sandbox_id)
    far.pause()
    far.connect(api_headers={"Forkyard-Placement": "other-host"})
    assert region.worker_of(far.sandbox_id) == source
    assert (ask_keeper(far, "checksum"), ask_keeper(far, "audit")) == (checksum, "0 wrong")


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
