"""Forks as they are made without Forkyard: QEMU saves all of a guest, and another loads it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO

from harness.bare import BareVm, Image
from harness.bench import Bench
from harness.client import Client


def state_file() -> BinaryIO:
    """A file for a VM's saved state. It is in memory, so that no copy waits for a disk."""
    return open(os.memfd_create("saved-state"), "r+b", buffering=0)


@contextmanager
def bare_parent(bench: Bench, client: Client) -> Iterator[tuple[Image, BareVm]]:
    """A guest of the region that runs the probe, moved into a QEMU with ordinary memory."""
    sandbox = bench.parent(client)
    snapshot = sandbox.snapshot()
    sandbox.kill()
    with bench.image(client, snapshot) as image, BareVm(image, mapped=False) as parent:
        with BareVm(image, mapped=True) as first, state_file() as state:
            first.load()
            first.save(state.fileno())
            parent.set_state_file(state.fileno())
            parent.load()
        yield image, parent
