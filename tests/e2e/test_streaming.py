"""Forks to another host, through the object store."""

import pytest
from e2b import Sandbox, SandboxException

from conftest import WORKERS
from region import MIB
from sandboxes import ask_keeper, create, fork, shell, start_keeper

ELSEWHERE = {"Forkyard-Placement": "other-host"}


def test_a_child_elsewhere_runs_before_most_of_its_snapshot_is_fetched(region, garage):
    parent = create()
    [away] = set(WORKERS) - {region.worker_of(parent.sandbox_id)}
    start_keeper(parent, 128)
    shell(parent, "dd if=/dev/urandom of=data bs=1M count=32 iflag=fullblock oflag=direct")
    shell(parent, "dd if=/dev/zero of=zeros bs=1M count=128 oflag=direct")
    checksum = ask_keeper(parent, "checksum")

    def stored():
        return sum(garage.layers().values())

    def fetched():
        return region.fetched_bytes(away)

    stored_before, fetched_before = stored(), fetched()
    child = fork(parent, "other-host")
    assert region.worker_of(child.sandbox_id) == away
    assert shell(child, "echo hello") == "hello"
    region.wait_until_durable(child.sandbox_id)
    uploaded = stored() - stored_before
    assert 160 * MIB < uploaded < 200 * MIB
    assert 0 < fetched() - fetched_before < uploaded / 3

    assert ask_keeper(child, "checksum") == checksum
    before_the_disk = fetched()
    assert before_the_disk - fetched_before >= 128 * MIB
    read_disk = "dd if=data bs=1M iflag=direct status=none | cksum"
    assert shell(child, read_disk) == shell(parent, read_disk)
    assert fetched() - before_the_disk > 24 * MIB
    assert region.metric(away, "forkyard_cache_bytes") >= 160 * MIB

    # A later sibling needs only the changes: the rest is in the store, and on its host.
    stored_before, fetched_before = stored(), fetched()
    sibling = fork(parent, "other-host")
    assert ask_keeper(sibling, "checksum") == checksum
    region.wait_until_durable(sibling.sandbox_id)
    assert stored() - stored_before < 16 * MIB
    assert fetched() - fetched_before < 32 * MIB


def test_a_damaged_object_fails_the_run_with_a_reason(region, garage):
    parent = create()
    start_keeper(parent, 96)
    checksum = ask_keeper(parent, "checksum")
    older = garage.layers()
    # The snapshot's child does not touch the keeper's memory, so that stays unread.
    snapshot = parent.create_snapshot().snapshot_id
    child = Sandbox.create(snapshot, api_headers=ELSEWHERE)
    Sandbox.delete_snapshot(snapshot)
    layers = garage.layers().keys() - older.keys()
    for key in layers:
        garage.damage(key)

    with pytest.raises(SandboxException):
        ask_keeper(child, "checksum")

    message = region.why_it_ends(child.sandbox_id)
    assert "damaged" in message and any(key in message for key in layers)
    assert ask_keeper(parent, "checksum") == checksum
