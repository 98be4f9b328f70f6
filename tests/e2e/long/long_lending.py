"""A source that falls silent while it lends: for a while, or for good."""

import time
from concurrent.futures import ThreadPoolExecutor

from region import MIB, wait_for
from sandboxes import ask_keeper, create, fork, start_keeper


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


def test_a_child_outlasts_its_sources_lease_but_not_a_minute_of_silence(region, garage):
    parent = create()
    source = region.worker_of(parent.sandbox_id)
    with garage.refusing_writes():
        child = fork(parent, "other-host")
        with region.stalled(source):
            began = time.monotonic()
            reason = region.why_it_ends(child.sandbox_id)
    assert time.monotonic() - began > 60
    assert f"worker {source}, lost snapshot" in reason and "has not answered" in reason
    wait_for("its lease", lambda: not region.detail(parent.sandbox_id)["workerSilent"])
