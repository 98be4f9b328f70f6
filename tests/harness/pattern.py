"""Data that is cheap to make under emulation, does not compress, and has no two pages alike.

In a guest, this is a process that goes into the background and answers one request a connection,
on port 7000. A request is a method of `Contents` with its arguments. The host gives the same
requests to a `Contents` of its own, and so knows every checksum without trusting the guest's.
"""

import mmap
import os
import random
import socket
import zlib
from array import array
from collections.abc import Iterator

MIB = 1 << 20
PAGE = 4096
CHUNK = 16 * PAGE


def blocks(mib: int, seed: int) -> Iterator[memoryview]:
    """The same random MiB again and again, with each page's number in the page's first word."""
    block = memoryview(bytearray(random.Random(seed).randbytes(MIB)))
    pages = MIB // PAGE
    for first in range(0, mib * pages, pages):
        block.cast("Q")[:: PAGE // 8] = array("Q", range(first, first + pages))
        yield block


class Contents:
    """Areas of memory, and files in the current folder, each by its name."""

    def __init__(self) -> None:
        self.areas: dict[str, mmap.mmap] = {}

    def write(self, name: str, mib: int, seed: int, skipped: int) -> None:
        """Writes an area, but for the first `skipped` pages of each 64 KiB."""
        if name not in self.areas:
            self.areas[name] = mmap.mmap(-1, mib * MIB, mmap.MAP_PRIVATE)
        area = self.areas[name]
        step = CHUNK if skipped else MIB
        for number, block in enumerate(blocks(mib, seed)):
            for at in range(0, MIB, step):
                part = block[at + skipped * PAGE : at + step]
                area.seek(number * MIB + at + skipped * PAGE)
                area.write(part)

    def free(self, name: str) -> None:
        self.areas.pop(name).close()

    def checksum(self) -> int:
        checksum = 0
        for area in self.areas.values():
            checksum = zlib.crc32(area, checksum)
        return checksum

    def write_file(self, name: str, mib: int, seed: int) -> None:
        with open(name, "wb") as file:
            file.writelines(blocks(mib, seed))
            file.flush()
            os.fsync(file)

    def file_checksum(self, name: str) -> int:
        """Reads the disk itself, and not the guest's page cache."""
        checksum = 0
        with open(os.open(name, os.O_DIRECT), "rb", 0) as file, mmap.mmap(-1, MIB) as aligned:
            while file.readinto(aligned):
                checksum = zlib.crc32(aligned, checksum)
        return checksum


def main() -> None:
    server = socket.create_server(("127.0.0.1", 7000))
    if os.fork():
        os._exit(0)
    log = os.open("pattern.log", os.O_WRONLY | os.O_CREAT)
    os.dup2(log, 1)
    os.dup2(log, 2)

    contents = Contents()
    while True:
        with server.accept()[0] as client, client.makefile() as lines:
            method, *words = lines.readline().split()
            answer = getattr(contents, method)(*(int(it) if it.isdigit() else it for it in words))
            client.sendall(f"{answer}\n".encode())


if __name__ == "__main__":
    main()
