"""A client that overwrites a file, pauses at once, and resumes from the disk alone."""

import secrets
from collections.abc import Callable, Iterator

from load.api import Answer
from load.catalog import Catalog
from load.cleaner import Cleaner
from load.tracker import TrackedSandbox

# A boot is the most work that an emulated guest does, so the next one waits for this many steps.
REST_STEPS = 30


class Uploader:
    def __init__(self, catalog: Catalog, cleaner: Cleaner) -> None:
        self.catalog = catalog
        self.cleaner = cleaner
        self._steps = self._rounds()

    def step(self) -> None:
        next(self._steps)

    def _rounds(self) -> Iterator[None]:
        while True:
            if sandbox := self.catalog.create("base"):
                yield from self._round(sandbox)
                self.cleaner.kill(sandbox.id)
            yield

    def _round(self, sandbox: TrackedSandbox) -> Iterator[None]:
        catalog = self.catalog
        findings = self.catalog.api.findings
        last = secrets.token_hex(64)

        def file(operation: str, method: str, contents: bytes | None = None) -> Answer:
            headers = sandbox.headers() | {"Content-Type": "application/octet-stream"}
            return catalog.api.call(operation, method, "/files?path=note", contents, headers)

        def until(condition: Callable[[], bool]) -> Iterator[None]:
            while not (condition() or sandbox.ended):
                yield

        if not all(file("upload", "POST", it).ok for it in [b"old", last.encode()]):
            return
        yield from until(lambda: catalog.pause(sandbox.id).status in (204, 409))
        while not sandbox.ended:
            found = catalog.resume(sandbox.id, memory=False).ok and file("download", "GET")
            if found and (found.ok or (found.status == 404 and "note" in found.text)):
                if found.text != last:
                    findings.violation(f"sandbox {sandbox.id} lost an upload: {found.text!r}")
                findings.count("checked restores", "disk")
                self.cleaner.kill(sandbox.id)
                yield from [None] * REST_STEPS
                return
            yield
