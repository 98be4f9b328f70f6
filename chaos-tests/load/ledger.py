"""Runs in a guest: an HTTP server whose state is a ring of records, in memory and on disk alike.

`POST /OLD/NEW` writes the record NEW if the last one is OLD, so a request that comes late or twice
does no harm. Every request is answered with the last record and the checksums of both rings.
"""

import mmap
import os
import select
import socket
import zlib

PORT = 7000
SLOTS = 16
SLOT_BYTES = 4096
# A record is a serial number and random digits.
RECORD_BYTES = 16
FIRST = "0" * RECORD_BYTES


def slot_of(record: str) -> int:
    return int(record, 16) % SLOTS


def contents(record: str) -> bytes:
    return record.encode() * (SLOT_BYTES // RECORD_BYTES)


class Rings:
    def __init__(self) -> None:
        self.last = FIRST
        self.memory = mmap.mmap(-1, SLOTS * SLOT_BYTES)
        self.memory[:] = contents(FIRST) * SLOTS
        self.read_back = mmap.mmap(-1, SLOTS * SLOT_BYTES)
        # O_DIRECT bypasses the guest's page cache, which is memory too.
        self.disk = os.open("ledger.dat", os.O_RDWR | os.O_CREAT | os.O_DIRECT)
        os.pwrite(self.disk, self.memory, 0)

    def answer(self, path: str) -> str:
        old, _, new = path.lstrip("/").partition("/")
        if old == self.last:
            at = slot_of(new) * SLOT_BYTES
            self.memory[at : at + SLOT_BYTES] = contents(new)
            os.pwrite(self.disk, memoryview(self.memory)[at : at + SLOT_BYTES], at)
            self.last = new
        os.preadv(self.disk, [self.read_back], 0)
        return f"{self.last} {zlib.crc32(self.memory)} {zlib.crc32(self.read_back)}"


def serve(client: socket.socket, unread: bytes, rings: Rings) -> bytes | None:
    """Reads once. Gives what there is of the next request, or `None` if the client has gone."""
    try:
        if not (received := client.recv(4096)):
            return None
        *requests, unread = (unread + received).split(b"\r\n\r\n")
        for request in requests:
            body = rings.answer(request.split()[1].decode())
            client.sendall(f"HTTP/1.1 200 OK\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
    except OSError:
        return None
    return unread


def main() -> None:
    rings = Rings()
    server = socket.create_server(("127.0.0.1", PORT))
    if os.fork():
        os._exit(0)
    log = os.open("ledger.log", os.O_WRONLY | os.O_CREAT)
    os.dup2(log, 1)
    os.dup2(log, 2)
    clients: dict[socket.socket, bytes] = {}
    while True:
        for ready in select.select([server, *clients], [], [])[0]:
            if ready is server:
                clients[server.accept()[0]] = b""
            elif (unread := serve(ready, clients.pop(ready), rings)) is None:
                ready.close()
            else:
                clients[ready] = unread


if __name__ == "__main__":
    main()
