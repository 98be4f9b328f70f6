"""What a capture does inside its guest: to its processes, its clock and its disk."""

import time

from e2b import Sandbox

from random_draws import shared_after_a_fork
from sandboxes import LIFETIME_SECONDS, PATIENCE_SECONDS, create, fork, shell

HOUR = 3600

# One process waits for a FUSE server that never answers, and the user has frozen another.
STUCK = """
exec 3<>/dev/fuse >/dev/null 2>&1
python3 -c 'import ctypes
options = b"fd=3,rootmode=40000,user_id=0,group_id=0"
assert ctypes.CDLL(None).mount(b"stuck", b"/mnt", b"fuse", 0, options) == 0' || exit 1
ls /mnt &
until grep -q '^State:.D' /proc/$!/status; do sleep 0.1; done
mkdir /sys/fs/cgroup/mine
sleep 1000 &
echo $! >/sys/fs/cgroup/mine/cgroup.procs && echo 1 >/sys/fs/cgroup/mine/cgroup.freeze
"""


def test_no_process_runs_in_a_child_before_its_kernel_is_reseeded(region):
    assert shared_after_a_fork(create(), processes=1) == 0


def test_a_stuck_process_holds_up_no_capture_and_one_that_was_frozen_stays_so(region):
    parent = create()
    parent.commands.run(STUCK, user="root", timeout=PATIENCE_SECONDS)
    child = fork(parent, "same-host")
    for sandbox in (parent, child):
        states = shell(sandbox, "cat /sys/fs/cgroup/{commands,mine}/cgroup.freeze")
        assert states.split() == ["0", "1"]
    log = (region.folder / f"{region.worker_of(parent.sandbox_id)}.log").read_text()
    assert not [line for line in log.splitlines() if parent.sandbox_id in line and "WARN" in line]


def test_a_capture_brings_its_parents_clock_forward_and_never_back(region):
    parent = create()
    for error, left in ((-HOUR, 0), (HOUR, HOUR)):
        shell(parent, f"sudo date -s @{int(time.time()) + error}")
        fork(parent, "same-host").kill()
        earliest = time.time()
        guest = float(shell(parent, "date +%s.%N")) - left
        assert earliest - HOUR / 2 < guest < time.time() + HOUR / 2


def test_what_was_acknowledged_is_on_the_disk_of_a_pause_with_memory(region):
    sandbox = create()
    shell(sandbox, "mkdir d && cd d && echo old | tee overwritten moved removed && sync")
    # The kernel must not write anything back by itself.
    shell(sandbox, "echo 0 | sudo tee /proc/sys/vm/dirty_writeback_centisecs")
    sandbox.files.write("d/uploaded", "new")
    sandbox.files.write("d/overwritten", "new")
    sandbox.files.rename("d/moved", "d/arrived")
    sandbox.files.remove("d/removed")
    sandbox.files.make_dir("d/folder")
    shell(sandbox, "echo -n new >d/written")
    path = f"/sandboxes/{sandbox.sandbox_id}"
    region.api("POST", f"{path}/pause", json={}).raise_for_status()
    body = {"memory": False, "timeout": LIFETIME_SECONDS}
    region.api("POST", f"/v2{path}/connect", json=body).raise_for_status()
    found = shell(Sandbox.connect(sandbox.sandbox_id), "cd d && ls -d */ && grep -r . | sort")
    expected = ["folder/", "arrived:old", "overwritten:new", "uploaded:new", "written:new"]
    assert found.split() == expected


def test_what_was_acknowledged_is_on_the_disk_of_a_kept_snapshot(region):
    sandbox = create()
    shell(sandbox, "echo 0 | sudo tee /proc/sys/vm/dirty_writeback_centisecs")
    sandbox.files.write("uploaded", "new")
    snapshot = sandbox.create_snapshot().snapshot_id
    copy = Sandbox.create(snapshot, timeout=LIFETIME_SECONDS, request_timeout=PATIENCE_SECONDS)
    # Dropping the cache leaves only the pages that have yet to be written.
    drop = "echo 1 | sudo tee /proc/sys/vm/drop_caches >/dev/null"
    cached = shell(copy, f"{drop}; fincore -no PAGES uploaded; cat uploaded")
    region.api("DELETE", f"/templates/{snapshot}").raise_for_status()
    assert cached.split() == ["0", "new"]
