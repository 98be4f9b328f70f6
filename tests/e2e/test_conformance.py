"""What every VMM must do, under each accelerator. `--vmm` says which are run.

The lines that it prints are the figures in docs/internals/vmms.md.
"""

import os
import shlex
import signal
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import pytest
from e2b import Sandbox, SandboxException

from command_line import CommandLine
from region import MIB, Region, wait_for
from sandboxes import (
    LIFETIME_SECONDS,
    PATIENCE_SECONDS,
    ask_keeper,
    create,
    fork,
    shell,
    start_keeper,
)
from vmms import cgroups, limit, status, within_reach

INHERITED = 48 * MIB
FREED = 64 * MIB
# A snapshot does not wait for the guest to report less free memory than this.
UNREPORTED = 32 * MIB
OWN_CHANGES = 16 * MIB
PATIENT = {"request_timeout": PATIENCE_SECONDS}

# These run in a guest. Chunks are compressed one by one, so a repeated MiB stays as large.
FILL = """
import os, sys
block = os.urandom(1 << 20)
for path in sys.argv[2:]:
    with open(path, "wb") as file:
        file.writelines([block] * (int(sys.argv[1]) >> 20))
os.sync()
"""
FIBMAP = """
import fcntl, struct, sys
with open(sys.argv[1]) as file:
    print(*struct.unpack("i", fcntl.ioctl(file, 1, struct.pack("i", 1000))))
"""


@pytest.fixture(scope="module")
def shared_region(binary, vmm):
    options = [*vmm.options(), "--worker-memory-mib=8192"]
    with tempfile.TemporaryDirectory(prefix="forkyard-test-") as folder:
        with Region(binary, Path(folder, "region"), options) as region:
            yield region
            # A worker that a test has started again outlives `dev`, and keeps its own jails.
            vmms = [p for p in region.processes() if p.is_vmm() and p.session == region.dev.pid]
            jails = [it for vmm in vmms for it in cgroups(vmm.pid)]
        assert region.processes() == []
        assert jails and not any(jail.exists() for jail in jails)


@pytest.fixture(scope="module")
def keeper(shared_region):
    """A snapshot of a guest that has random memory, and the checksum of that memory."""
    sandbox = create()
    start_keeper(sandbox, INHERITED // MIB)
    checksum = ask_keeper(sandbox, "checksum")
    snapshot = sandbox.create_snapshot(**PATIENT).snapshot_id
    sandbox.kill()
    return snapshot, checksum


@pytest.fixture
def parent(region, keeper):
    return Sandbox.create(keeper[0], timeout=LIFETIME_SECONDS, **PATIENT)


@pytest.fixture
def checksum(keeper):
    return keeper[1]


@pytest.fixture
def say(capsys):
    def say(figure):
        with capsys.disabled():
            print(f"\n    {figure}", end=" ")

    return say


def process_of(region, sandbox):
    return region.vmm_of(region.worker_of(sandbox.sandbox_id), sandbox.sandbox_id)


def test_each_vmm_is_jailed(region, vmm, parent):
    child = fork(parent, "same-host")
    worker = region.nodes[region.worker_of(parent.sandbox_id)]["pid"]
    pids = [process_of(region, each).pid for each in (parent, child)]
    users = set()
    for pid in pids:
        [user] = set(status(Path(f"/proc/{pid}"))["Uid"])
        users.add(user)
        for thread in Path(f"/proc/{pid}/task").iterdir():
            with suppress(FileNotFoundError, ProcessLookupError):
                it = status(thread)
                assert it["Uid"] == it["Gid"] == [user] * 4 and it["Groups"] == []
                assert not any(
                    int(it[f"Cap{kind}"][0], 16) for kind in ("Prm", "Eff", "Inh", "Amb")
                )
                assert (it["NoNewPrivs"], it["Seccomp"], it["NStgid"][-1]) == (["1"], ["2"], "1")
        assert 512 * MIB < limit(pid, "memory.max", "memory.limit_in_bytes") < 1536 * MIB
        assert limit(pid, "cpu.max", "cpu.cfs_quota_us") == 150_000
        assert limit(pid, "pids.max") < 128
        assert b"E2B" not in Path(f"/proc/{pid}/environ").read_bytes()
    assert len(users) == 2 and "0" not in users
    for kind in ("mnt", "pid", "net", "ipc", "uts"):
        assert len({os.readlink(f"/proc/{pid}/ns/{kind}") for pid in (*pids, worker)}) == 3

    readable, writable = (within_reach(pids[1], flags) for flags in (os.O_RDONLY, os.O_RDWR))
    devices = {"dev/kvm", "dev/net/tun", "dev/urandom", "dev/userfaultfd"}
    programs = {"preload.so", "etc/ld.so.cache", vmm.path[1:], Path(vmm.path).name}
    programs.add(f"{Path(vmm.path).name}.pid")
    own = {"files/disk", "files/discards"} if vmm.name == "firecracker" else {"guest-memory"}
    assert writable - devices - programs == own
    assert readable - devices - programs - {"files/memory"} == own

    # The VMM has only ever had the files that it shares with others open for reading.
    maps = [line.split() for line in Path(f"/proc/{pids[1]}/maps").read_text().splitlines()]
    shared = [it for it in maps if it[5:6] in (["/memfd:forkyard-layer"], ["/files/memory"])]
    assert shared
    for addresses, permissions, *_ in shared:
        file = Path(f"/proc/{pids[1]}/map_files/{addresses}")
        assert (
            permissions.endswith("p") and not (file.lstat().st_mode | file.stat().st_mode) & 0o222
        )


def test_the_guest_kernel_is_hardened_under_kvm(region, vmm, parent):
    arguments, weaknesses = shell(
        parent, "cat /proc/cmdline /sys/devices/system/cpu/vulnerabilities/spectre_v1"
    ).splitlines()
    assert ("mitigations=off" in arguments) == (vmm.accelerator == "tcg")
    assert vmm.accelerator == "tcg" or not weaknesses.startswith("Vulnerable")


def test_siblings_share_clean_pages_and_captures_hold_only_changes(region, parent, checksum, say):
    worker = region.worker_of(parent.sandbox_id)

    def capture(count):
        names = [
            ("forkyard_captured_bytes_total", "memory"),
            ("forkyard_capture_pause_seconds_sum",),
        ]
        before = [region.metric(worker, *name) for name in names]
        children = parent.fork(count=count, timeout=LIFETIME_SECONDS, **PATIENT)
        size, pause = (region.metric(worker, *n) - b for n, b in zip(names, before, strict=True))
        say(f"a capture of {size / MIB:.1f} MiB paused its parent {pause * 1000:.0f} ms")
        return children, size

    assert ask_keeper(parent, "checksum") == checksum
    siblings, size = capture(2)
    assert size < INHERITED / 2, "pages that were only read are not changes"
    vmms = [process_of(region, sibling) for sibling in siblings]
    before = [process.memory("RssAnon") for process in vmms]
    assert [ask_keeper(sibling, "checksum") for sibling in siblings] == [checksum] * 2
    for process, private in zip(vmms, before, strict=True):
        assert process.memory("Shared_Clean") + process.memory("Shared_Dirty") >= INHERITED
        assert process.memory("RssAnon") - private < INHERITED * 0.8

    family = [process_of(region, parent), *vmms]
    grandchild = fork(siblings[0], "same-host")
    assert ask_keeper(grandchild, "checksum") == checksum
    family.append(process_of(region, grandchild))
    shares = [sum(it.memory(f"Pss_{kind}") for it in family) for kind in ("Anon", "File", "Shmem")]
    say(f"four of a family hold {[n // MIB for n in shares]} MiB: anonymous, file, tmpfs")

    shell(parent, "head -c 128M /dev/zero | tr '\\0' x >/dev/shm/filler")
    [child], size = capture(1)
    assert size >= 128 * MIB and shell(child, "tail -c 3 /dev/shm/filler") == "xxx"


def test_memory_and_disk_are_of_one_instant_through_generations_and_hosts(region, parent, checksum):
    sandbox, home = parent, region.worker_of(parent.sandbox_id)
    ask_keeper(sandbox, "churn")
    randoms = set()
    for placement in ("other-host", "same-host"):
        shell(sandbox, f"echo {placement} >>lineage")
        parent, sandbox = sandbox, fork(sandbox, placement)
        ask_keeper(parent, "scribble")
        randoms |= {shell(it, "od -An -N16 -tx8 /dev/urandom") for it in (parent, sandbox)}
        assert parent.kill()
        assert ask_keeper(sandbox, "audit") == "0 wrong"
    away = region.worker_of(sandbox.sandbox_id)
    assert away != home and len(randoms) == 4
    assert region.metric(away, "forkyard_page_faults_total", 'source="store"') > 0
    assert ask_keeper(sandbox, "checksum") == checksum
    expected = ["other-host", "same-host", sandbox.sandbox_id]
    assert shell(sandbox, "cat lineage; hostname").split() == expected


def test_what_a_guest_frees_leaves_the_host_and_its_snapshots(region, parent, checksum, say):
    def python(sandbox, program, arguments):
        return shell(sandbox, f"sudo python3 -c {shlex.quote(program)} {arguments}")

    def is_discarded(sandbox):
        read = f"sudo dd if=/dev/vda bs=4096 skip={block} count=1 iflag=direct"
        return shell(sandbox, f"{read} | tr -d '\\0' | wc -c") == "0"

    def free(sandbox):
        worker, vmm = region.worker_of(sandbox.sandbox_id), process_of(region, sandbox)
        python(sandbox, FILL, f"{FREED} /dev/shm/new")
        assert not is_discarded(sandbox)
        full = vmm.memory("RssAnon")
        freed = region.metric(worker, "forkyard_freed_bytes_total", 'kind="memory"')
        shell(sandbox, "sudo rm old /dev/shm/old /dev/shm/new; sync")
        wait_for("the memory to go", lambda: vmm.memory("RssAnon") < full - FREED / 2)
        wait_for("the file to go", lambda: is_discarded(sandbox))
        given_back = full - vmm.memory("RssAnon")

        snapshot = region.api("POST", f"/sandboxes/{sandbox.sandbox_id}/snapshots", json={})
        snapshot = snapshot.raise_for_status().json()
        size = snapshot["exclusiveBytes"]
        freed = region.metric(worker, "forkyard_freed_bytes_total", 'kind="memory"') - freed
        say(f"{given_back // MIB} MiB went back, and the snapshot added {size / MIB:.1f} MiB")
        assert size < UNREPORTED + OWN_CHANGES < FREED and freed > FREED / 2

        restored = Sandbox.create(snapshot["snapshotID"], timeout=LIFETIME_SECONDS, **PATIENT)
        assert is_discarded(restored) and ask_keeper(restored, "checksum") == checksum

    python(parent, FILL, f"{FREED} old /dev/shm/old")
    block = python(parent, FIBMAP, "old")
    # Firecracker gives a child on another host its memory in another way than its parent.
    child = fork(parent, "other-host")
    region.wait_until_durable(child.sandbox_id)
    free(child)
    free(parent)


def test_pause_rollback_and_drain_keep_the_sandbox(binary, region, scratch, parent, checksum):
    path = f"/sandboxes/{parent.sandbox_id}"
    shell(parent, "echo first >note")
    snapshot = parent.create_snapshot(**PATIENT).snapshot_id
    ask_keeper(parent, "scribble")
    shell(parent, "echo second >note")
    scribbled = ask_keeper(parent, "checksum")

    region.api("POST", f"{path}/pause").raise_for_status()
    parent.connect(**PATIENT)
    assert (ask_keeper(parent, "checksum"), shell(parent, "cat note")) == (scribbled, "second")

    region.api("POST", f"{path}/rollback", json={"snapshotID": snapshot}).raise_for_status()
    home = region.worker_of(parent.sandbox_id)
    with CommandLine(binary, scratch) as cli:
        cli.attempt("worker", "drain", home).check_returncode()
        cli.attempt("worker", "undrain", home).check_returncode()
    assert region.worker_of(parent.sandbox_id) != home
    assert (ask_keeper(parent, "checksum"), shell(parent, "cat note")) == (checksum, "first")

    # A sandbox that was paused with only its disk boots afresh.
    region.api("POST", f"{path}/pause", json={"memory": False}).raise_for_status()
    parent.connect(**PATIENT)
    assert shell(parent, "cat note; pgrep -c python3 || true").split() == ["first", "0"]


def test_a_vmm_outlives_its_worker_but_not_its_guest_or_its_pager(region, parent, checksum):
    worker = region.worker_of(parent.sandbox_id)
    spares = {it.pid for it in region.vmms(worker)} - {process_of(region, parent).pid}
    # The guest prints to its console while nothing reads that.
    report = "sleep 1; echo '<0>alone' >/dev/kmsg"
    parent.commands.run(f"while :; do {report}; done", user="root", background=True)
    with region.down(worker):
        time.sleep(2)
    child = fork(parent, "same-host")
    assert ask_keeper(child, "checksum") == checksum
    wait_for("the old spares to end", lambda: not spares & {it.pid for it in region.vmms(worker)})

    with suppress(SandboxException):
        child.commands.run("echo c >/proc/sysrq-trigger", user="root", timeout=PATIENCE_SECONDS)
    assert "the VMM ended" in region.why_it_ends(child.sandbox_id)

    pid = process_of(region, parent).pid
    jail = cgroups(pid)
    with region.down(worker):
        os.kill(region.pager_of(worker).pid, signal.SIGKILL)
        wait_for("its VMMs to end", lambda: not region.vmms(worker))
    wait_for("its jail to go", lambda: not any(folder.exists() for folder in jail))
    assert region.why_it_ends(parent.sandbox_id)
