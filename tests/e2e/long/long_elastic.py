"""A sandbox costs what it uses, by the kernel's count, on a worker under a cgroup's limit."""

import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from builds import start
from limited_region import ON_DISK, WORKER, LimitedRegion
from region import MIB, wait_for
from sandboxes import Witness, create, fork, shell

LIMIT_MIB = 1536
GUEST_MIB = 512
DATA_MIB = 380
# A VMM's translated code, buffers and page tables.
VMM_MIB = 96
# What a guest's kernel and a few commands leave, in memory or in a snapshot.
TRACES_MIB = 48
# An idle sandbox that shrank would pass most of these tests for the wrong reason.
NEVER_IDLE = {"shrink_idle_seconds": 0}
BUDGET_MIB = 768
LITTLE_ROOM = NEVER_IDLE | {"memory_budget_mib": BUDGET_MIB, "spill_mib": 32, "spare_vmms": 1}


@pytest.fixture(scope="module")
def limited(binary):
    with (
        tempfile.TemporaryDirectory(prefix="forkyard-test-", dir=ON_DISK) as folder,
        LimitedRegion(binary, Path(folder, "region"), LIMIT_MIB, ["--accelerator=tcg"]) as region,
    ):
        yield region


@pytest.fixture
def region(limited, request):
    """The region with a new worker, whose `baseline` is its memory once a sandbox has come and
    gone. The worker must be back there when the test's sandboxes have ended.
    """
    limited.point_sdk_here()
    limited.replace_worker(**getattr(request, "param", NEVER_IDLE))
    log = limited.folder / f"{WORKER}.log"
    logged = log.stat().st_size
    new_guest().check()
    end_everything(limited)
    limited.baseline = limited.held_bytes()
    yield limited
    # pytest shows this when the test has failed.
    print(*log.read_bytes()[logged:].decode(errors="replace").splitlines()[-40:], sep="\n")
    end_everything(limited)
    limited.check_no_oom()
    falls_to(limited, TRACES_MIB)


def end_everything(region):
    for sandbox in region.api("GET", "/v2/sandboxes").raise_for_status().json():
        region.api("DELETE", f"/sandboxes/{sandbox['sandboxID']}")
    for snapshot in region.api("GET", "/snapshots").raise_for_status().json():
        region.api("DELETE", f"/templates/{snapshot['snapshotID']}")
    wait_for("the worker to empty", lambda: region.metric(WORKER, "forkyard_runs") == 0)


def new_guest():
    """A sandbox with a little memory and a file that must survive whatever else is given back."""
    guest = Witness.start(create())
    guest.write("kept", 4)
    guest.write_file("kept", 4)
    return guest


def falls_to(region, mib, **patience):
    region.wait_until_it_holds(region.baseline + mib * MIB, **patience)


def stays_within_its_charge(region):
    falls_to(region, GUEST_MIB + VMM_MIB)


def snapshot_of(region, sandbox):
    """Takes a snapshot, and returns it with the MiB that it added to the store."""
    before = set(region.folder.glob("store/*/layers/*"))
    snapshot = sandbox.create_snapshot().snapshot_id
    added = set(region.folder.glob("store/*/layers/*")) - before
    assert added
    return snapshot, sum(layer.stat().st_size for layer in added) / MIB


@pytest.mark.parametrize("step", [0, 1], ids=["every page", "one page fewer each time"])
def test_checkpoints_take_no_more_memory_than_their_sandbox_is_charged_for(region, step):
    guest = new_guest()
    path = f"/sandboxes/{guest.sandbox.sandbox_id}"
    region.api("PUT", f"{path}/checkpoints", json={"keep": 64}).raise_for_status()
    states = []
    for number in range(4):
        states.append(guest.state())
        guest.write("data", DATA_MIB, skipped=number * step)
        stays_within_its_charge(region)
        states.append(guest.state())
        guest.write_file("note", 1)
    checkpoints = region.api("GET", f"{path}/checkpoints").raise_for_status().json()
    assert len(checkpoints) == len(states)
    guest.check()
    for index in (5, 2):
        body = {"snapshotID": checkpoints[index]["snapshotID"]}
        region.api("POST", f"{path}/rollback", json=body).raise_for_status()
        guest.check(state=states[index])
        stays_within_its_charge(region)


def test_forks_that_each_leave_a_page_of_every_chunk_in_use_leave_no_more_than_that(region):
    guest = new_guest()
    # Whole chunks of these layers would come to over 1 GiB.
    for skipped in range(15):
        guest.write("data", 128, skipped)
        child = fork(guest.sandbox, "same-host")
        if skipped % 7 == 0:
            guest.check(child)
        child.kill()
    stays_within_its_charge(region)
    guest.check()
    stays_within_its_charge(region)


def test_a_resumed_sandbox_that_rewrites_its_memory_does_not_keep_the_old_pages(region):
    guest = new_guest()
    guest.write("data", DATA_MIB)
    guest.sandbox.pause()
    guest.sandbox.connect()
    guest.check()
    guest.write("data", DATA_MIB)
    stays_within_its_charge(region)
    guest.check()


@pytest.mark.parametrize("captured", [False, True], ids=["private", "in a layer"])
def test_freed_memory_goes_back_to_the_host_and_is_in_no_later_snapshot(region, captured):
    guest = new_guest()
    guest.write("data", DATA_MIB)
    assert region.held_bytes() > region.baseline + DATA_MIB * MIB
    if captured:
        fork(guest.sandbox, "same-host").kill()
    guest.free("data")
    falls_to(region, VMM_MIB + TRACES_MIB, seconds=20)
    snapshot, stored_mib = snapshot_of(region, guest.sandbox)
    assert stored_mib < TRACES_MIB
    guest.check(start(snapshot))
    guest.write("data", DATA_MIB)
    guest.check()


def test_memory_that_a_parent_frees_stays_whole_in_its_child_and_its_snapshot(region):
    guest = new_guest()
    guest.write("data", 128)
    state = guest.state()
    snapshot, _ = snapshot_of(region, guest.sandbox)
    guest.write("data", 128)
    forked = guest.state()
    child = fork(guest.sandbox, "same-host")
    guest.free("data")
    sandbox_id = guest.sandbox.sandbox_id

    def has_given_back():
        memory = region.memory_of(sandbox_id)
        return memory["usedBytes"] is not None and memory["sharedBytes"] < 128 * MIB

    wait_for("the parent to give its pages back", has_given_back, 30)
    guest.check(child, forked)
    guest.check(start(snapshot), state)
    guest.check()


def test_a_deleted_file_leaves_the_host_and_later_snapshots_unasked(region):
    guest = new_guest()
    before = region.disk_bytes()
    guest.write_file("large", 1024)
    # What earlier tests left in the host cache may have gone meanwhile.
    empty = min(before, region.disk_bytes() - 1024 * MIB)
    assert empty > 0
    guest.delete_file("large")
    wait_for("the disk to empty", lambda: region.disk_bytes() < empty + TRACES_MIB * MIB, 90)
    falls_to(region, VMM_MIB + TRACES_MIB, seconds=20)
    snapshot, stored_mib = snapshot_of(region, guest.sandbox)
    assert stored_mib < TRACES_MIB
    guest.check(start(snapshot))
    guest.write_file("large", 64)
    guest.check()


def test_a_templates_files_are_not_stored_again_by_a_sandbox_that_reads_them(region):
    read = "find /usr -type f -size +16k | sort | xargs cat | cksum"
    sandbox = create()
    checksum = shell(sandbox, read)
    assert int(checksum.split()[1]) > 150 * MIB
    snapshot, stored_mib = snapshot_of(region, sandbox)
    # The files themselves would compress to over 60 MiB.
    assert stored_mib < 12
    assert shell(start(snapshot), read) == checksum


def test_a_worker_keeps_nothing_of_a_family_that_has_ended(region):
    guest = new_guest()
    guest.write("data", DATA_MIB)
    guest.write_file("file", 64)
    snapshot, _ = snapshot_of(region, guest.sandbox)
    for relative in (fork(guest.sandbox, "same-host"), start(snapshot)):
        guest.check(relative)
        relative.kill()
    guest.sandbox.kill()
    # The snapshot is still kept, in the store.
    falls_to(region, TRACES_MIB)
    guest.check(start(snapshot))


def test_guests_that_together_write_more_than_the_limit_all_finish(region):
    guests = [new_guest() for _ in range(LIMIT_MIB // DATA_MIB + 1)]
    with ThreadPoolExecutor(len(guests)) as pool:
        list(pool.map(lambda guest: guest.write("data", DATA_MIB), guests))
        list(pool.map(Witness.check, guests))


@pytest.mark.parametrize("region", [LITTLE_ROOM], ids=["little room"], indirect=True)
@pytest.mark.parametrize("paused", [False, True], ids=["goes on", "is paused"])
def test_with_nowhere_to_spill_the_one_over_its_share_waits_and_others_are_served(region, paused):
    greedy, bystander, *neighbours = (new_guest() for _ in range(4))
    for neighbour in neighbours:
        neighbour.write("data", 120)
    sandbox = greedy.sandbox
    pool = ThreadPoolExecutor()
    written = pool.submit(greedy.write, "data", DATA_MIB)
    pool.shutdown(wait=False)

    def reason():
        return region.memory_of(sandbox.sandbox_id)["waiting"] or ""

    # Its first waits may be short ones, while the worker frees what little it can.
    lasting = "short of memory: the space for spilling it to disk is full"
    wait_for("it to wait for lack of spill space", lambda: lasting in reason(), 60)

    bystander.write("kept", 4)
    bystander.check()
    assert not written.done()
    region.wait_until_it_holds((BUDGET_MIB + VMM_MIB) * MIB)
    if paused:
        sandbox.pause()
    for neighbour in neighbours:
        neighbour.sandbox.kill()
    if paused:
        sandbox.connect()
    else:
        written.result()
    greedy.check()
    wait_for("the reason to go", lambda: not reason(), 30)
