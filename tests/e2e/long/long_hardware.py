"""A guest keeps the processor and the machine that it booted with, whatever its host becomes."""

from region import Region, wait_for
from sandboxes import PATIENCE_SECONDS, ask_keeper, create, fork, shell, start_keeper
from vmms import Vmm

WORKER = "worker-1"
SSE4_2 = 1 << 20

# /proc/cpuinfo has only what the guest's kernel saw when it booted. This runs the instruction, and
# prints the signature and the features in ECX.
CPUID = """python3 -c '
import ctypes, mmap
code = mmap.mmap(-1, 4096, prot=7)
code.write(bytes.fromhex("53 b801000000 0fa2 48c1e020 4809c8 5b c3"))
words = ctypes.CFUNCTYPE(ctypes.c_uint64)(ctypes.addressof(ctypes.c_char.from_buffer(code)))()
print(words >> 32, words & 0xffffffff)'"""


def processor(sandbox):
    return tuple(map(int, shell(sandbox, CPUID).split()))


def test_saved_memory_outlives_its_hosts_qemu_and_baseline(binary, scratch, pytestconfig):
    given = pytestconfig.getoption("vmm") or ["tcg:/usr/bin/qemu-system-x86_64"]
    qemus = sorted(map(Vmm.parse, given), key=lambda vmm: tuple(map(int, vmm.version.split("."))))
    oldest, newest = qemus[0], qemus[-1]
    options = ["--workers=1", *oldest.options(), "--cpu-baseline=nehalem-v1"]
    with Region(binary, scratch / "region", options) as region:

        def pause(sandbox):
            region.api("POST", f"/sandboxes/{sandbox.sandbox_id}/pause").raise_for_status()

        def bases():
            return (region.folder / f"{WORKER}.log").read_text().count("base template is ready")

        sandbox = create()
        start_keeper(sandbox, 8)
        checksum, nehalem = ask_keeper(sandbox, "checksum"), processor(sandbox)
        assert nehalem[0] == 0x106A3 and nehalem[1] & SSE4_2
        pause(sandbox)

        with region.down(WORKER, qemu=newest.path, cpu_baseline="Nehalem-v1,-sse4.2"):
            pass
        wait_for("a base with the new baseline", lambda: bases() == 2, PATIENCE_SECONDS)
        assert not processor(create())[1] & SSE4_2

        # The spares now have the new hardware, and the old guest must be given none of them.
        sandbox.connect(request_timeout=PATIENCE_SECONDS)
        child = fork(sandbox, "same-host")
        pause(child)
        child.connect(request_timeout=PATIENCE_SECONDS)
        for each in (sandbox, child):
            assert (ask_keeper(each, "checksum"), processor(each)) == (checksum, nehalem)
        assert not processor(create())[1] & SSE4_2
