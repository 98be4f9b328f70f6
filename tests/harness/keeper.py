"""Runs in a guest: a long-lived process whose state is in memory that nothing could recreate.

`keeper.py MIB` fills that much with random bytes and goes into the background. It answers one
word a connection, on port 7000:

checksum   reads all of the memory
scribble   overwrites a part of it with new random bytes
churn      starts writing numbered records to memory and disk, without end
storm      starts numbering each page of 32 MiB, lap after lap, as fast as it can
audit      waits until each record has been checked, and counts those that were wrong
"""

import mmap
import os
import socket
import sys
import threading
import time
import zlib

MIB = 1 << 20
PAGE = 4096
SLOTS = 128


class Writer(threading.Thread):
    """Goes round a ring of numbered records, and checks each before overwriting it.

    A fork that was not of one instant finds a record from another lap.
    """

    def __init__(self, slots: int) -> None:
        super().__init__()
        self.slots = slots
        self.written = 0
        self.wrong = 0

    def audit(self) -> str:
        goal = max(self.written, self.slots) + self.slots
        while self.is_alive() and self.written < goal:
            time.sleep(0.05)
        return f"{self.wrong} wrong" if self.is_alive() else "the writer died"


class Storm(Writer):
    def run(self) -> None:
        ring = memoryview(bytearray(self.slots * PAGE)).cast("Q")[:: PAGE // 8]
        while True:
            lap, slot = divmod(self.written, self.slots)
            self.wrong += ring[slot] != lap
            ring[slot] = lap + 1
            self.written += 1


class Churn(Writer):
    """A writer whose ring is in memory and on disk alike."""

    def run(self) -> None:
        ring = bytearray(SLOTS * PAGE)
        # O_DIRECT bypasses the guest's page cache, which is memory too.
        disk = os.open("churn.dat", os.O_RDWR | os.O_CREAT | os.O_DIRECT)
        aligned = mmap.mmap(-1, PAGE)
        while True:
            at = self.written % SLOTS * PAGE
            if self.written >= SLOTS:
                os.preadv(disk, [aligned], at)
                expected = record(self.written - SLOTS)
                self.wrong += aligned[:] != expected or ring[at : at + PAGE] != expected
            ring[at : at + PAGE] = aligned[:] = record(self.written)
            os.pwrite(disk, aligned, at)
            self.written += 1
            time.sleep(0.002)


def record(number: int) -> bytes:
    return (number + 1).to_bytes(8) * (PAGE // 8)


def main() -> None:
    memory = [os.urandom(MIB) for _ in range(int(sys.argv[1]))]
    server = socket.create_server(("127.0.0.1", 7000))
    if os.fork():
        os._exit(0)
    log = os.open("keeper.log", os.O_WRONLY | os.O_CREAT)
    os.dup2(log, 1)
    os.dup2(log, 2)

    writer: Writer = Churn(SLOTS)
    while True:
        with server.accept()[0] as client, client.makefile() as lines:
            answer = "done"
            match lines.readline().strip():
                case "checksum":
                    checksum = 0
                    for part in memory:
                        checksum = zlib.crc32(part, checksum)
                    answer = f"{checksum:08x}"
                case "scribble":
                    memory[0] = os.urandom(MIB)
                case "churn":
                    writer.start()
                case "storm":
                    writer = Storm(32 * MIB // PAGE)
                    writer.start()
                case "audit":
                    answer = writer.audit()
                case other:
                    answer = f"no such word: {other}"
            client.sendall(f"{answer}\n".encode())


if __name__ == "__main__":
    main()
