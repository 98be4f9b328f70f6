"""Forks a sandbox whose processes draw random bytes without a break, and compares what they got."""

import struct
from collections import Counter

from e2b import Sandbox

from sandboxes import LIFETIME_SECONDS, shell

# Each draw is written after its timestamp, so two machines' records are equal only up to their
# fork. A child goes on until its host name changes, and the parent until it is told to stop.
DRAW = """
import os, sys, time
name = os.uname().nodename
with open(f"draws-{sys.argv[1]}", "wb") as file:
    while os.uname().nodename == name and not os.path.exists("stop"):
        for _ in range(500):
            file.write(time.monotonic_ns().to_bytes(8) + os.urandom(8))
"""


def shared_after_a_fork(parent: Sandbox, processes: int) -> int:
    """How many values more than one of the parent and three children drew after the fork."""
    parent.files.write("draw.py", DRAW)
    files = [f"draws-{n}" for n in range(processes)]
    for n, file in enumerate(files):
        shell(parent, f"(python3 draw.py {n}; touch {file}.done) >/dev/null 2>&1 &")
    shell(parent, "; ".join(f"until [ -s {file} ]; do sleep 0.1; done" for file in files))
    family = [parent, *parent.fork(count=3, timeout=LIFETIME_SECONDS)]
    parent.files.write("stop", "")
    for member in family:
        shell(member, "; ".join(f"until [ -e {it}.done ]; do sleep 0.1; done" for it in files))

    values = Counter()
    for file in files:
        records = [list(struct.iter_unpack("QQ", it.files.read(file, "bytes"))) for it in family]
        inherited = sum(len(set(same_place)) == 1 for same_place in zip(*records, strict=False))
        assert len(records[0]) > inherited > 0
        values.update(value for drawn in records for _, value in drawn[inherited:])
    return sum(count > 1 for count in values.values())
