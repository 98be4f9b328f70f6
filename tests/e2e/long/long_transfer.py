"""A file that is larger than the guest's memory, in and out."""

import hashlib
import io
import os
import time

from region import MIB, Region
from sandboxes import create

SIZE_MIB = 1024
MAX_GROWTH_BYTES = 32 * MIB
PATIENCE_SECONDS = 1800


class Source(io.RawIOBase):
    """Random bytes that are never all in memory."""

    def __init__(self):
        self.left, self.digest = SIZE_MIB * MIB, hashlib.sha256()

    def readable(self):
        return True

    def readinto(self, buffer):
        chunk = os.urandom(min(len(buffer), self.left))
        buffer[: len(chunk)] = chunk
        self.left -= len(chunk)
        self.digest.update(chunk)
        return len(chunk)


def test_a_gibibyte_streams_in_and_out_in_bounded_memory(binary, scratch):
    # The test has a region of its own, so that the peaks of memory are its own.
    with Region(binary, scratch / "region", ["--workers=1", "--accelerator=tcg"]) as region:
        sandbox = create()
        processes = {process.pid: process for process in region.processes()}
        nodes = {name: processes[region.nodes[name]["pid"]] for name in ("gateway-1", "worker-1")}
        before = {name: node.memory("VmHWM") for name, node in nodes.items()}

        source, copy, began = Source(), hashlib.sha256(), time.monotonic()
        sandbox.files.write("big", source, use_octet_stream=True, request_timeout=PATIENCE_SECONDS)
        written = time.monotonic()
        for chunk in sandbox.files.read("big", format="stream", request_timeout=PATIENCE_SECONDS):
            copy.update(chunk)
        print(f"in: {written - began:.0f} s, out: {time.monotonic() - written:.0f} s")
        assert sandbox.files.get_info("big").size == SIZE_MIB * MIB
        assert copy.digest() == source.digest.digest()

        for name, node in nodes.items():
            peak = node.memory("VmHWM")
            print(f"{name}: peak RSS {before[name] / MIB:.0f} MiB before, {peak / MIB:.0f} after")
            assert peak - before[name] < MAX_GROWTH_BYTES
