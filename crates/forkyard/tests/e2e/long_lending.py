"""A source that falls silent for good, as a host that has lost its power does."""

import time

from region import wait_for
from sandboxes import create, fork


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
