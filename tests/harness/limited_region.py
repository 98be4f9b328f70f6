"""A region whose one worker has a memory cgroup to itself, with its pager and its VMMs.

Every figure here is the kernel's, so that a worker which miscounts cannot pass a test.
"""

import os
import secrets
import signal
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Self

from cgroup import IS_V2, Cgroup
from region import MIB, Process, Region, wait_for

WORKER = "worker-1"
# Regions' folders belong here, since /tmp may be a tmpfs, to which nothing can be spilled.
ON_DISK = "/var/tmp"


class LimitedRegion(Region):
    """As a context, it fails at the end if the OOM killer has acted. With no `limit_mib`, the
    cgroup only measures. `settings` are laid over the worker's config.
    """

    def __init__(
        self,
        binary: Path,
        folder: Path,
        limit_mib: int | None,
        options: Sequence[str] = (),
        env: dict[str, str] | None = None,
        output: IO[bytes] | None = None,
        settings: dict[str, object] | None = None,
    ) -> None:
        self.settings = settings or {}
        self._root = Cgroup.under_own(f"limited-region-{secrets.token_hex(4)}")
        self._others = self._root.child("others")
        self.cgroup = self._root.child("limited")
        # In version 2, a worker makes its VMMs' cgroups beside its own.
        self._worker = self.cgroup.child("worker")
        if limit_mib:
            self.cgroup.limit(limit_mib * MIB)
        # A worker finds other workers' jails in its processor cgroup, and would half clear them if
        # it shared that one but not its memory cgroup.
        self._apart = [] if IS_V2 else [Cgroup.under_own(self._root.folder.name, "cpu")]
        self._enter = [word for cgroup in self._apart for word in cgroup.enter]
        enter = [*self._enter, *self._others.enter]
        super().__init__(binary, folder, ["--workers=1", *options], env, output, enter)

    def __enter__(self) -> Self:
        # The worker starts outside the limit, under which the template might not build.
        super().__enter__()
        try:
            self.replace_worker(**self.settings)
        except BaseException:
            self.stop()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self.check_no_oom()
        finally:
            self.stop()

    def stop(self, how: signal.Signals = signal.SIGTERM) -> int:
        try:
            # The worker ends first, so that `dev` clears its jails.
            self.cgroup.kill()
            return super().stop(how)
        finally:
            for cgroup in [self.cgroup, self._root, *self._apart]:
                cgroup.remove()

    def start_worker(
        self, worker: str, enter: list[str], **settings: object
    ) -> subprocess.Popen[bytes]:
        return super().start_worker(
            worker, [*self._enter, *self._worker.enter, *enter], **self.settings | settings
        )

    def replace_worker(self, **settings: object) -> None:
        """Ends the worker, its pager and its VMMs, and starts a worker with `settings`."""
        self.settings = settings
        pager = self.pager_of(WORKER)
        with self.down(WORKER):
            for process in [pager, *self.vmms(WORKER)]:
                with suppress(ProcessLookupError):
                    os.kill(process.pid, signal.SIGKILL)
            self.cgroup.kill()
            # A cached page stays charged to the cgroup that first read it.
            for file in (self.folder / WORKER / "cache").iterdir():
                with file.open("rb") as cached:
                    os.fsync(cached)
                    os.posix_fadvise(cached.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        readiness = self.nodes[WORKER]["metrics"].replace("/metrics", "/readyz")
        wait_for("the worker to be ready", lambda: self.http.get(readiness).is_success)

    def check_no_oom(self) -> None:
        if self.cgroup.ran_out():
            raise AssertionError("the kernel's OOM killer acted in the worker's cgroup")

    def held_bytes(self) -> int:
        """The worker's memory, apart from page cache that the kernel could drop."""
        return self.cgroup.charged_bytes() - self.cgroup.cache_bytes()

    def wait_until_it_holds(self, most_bytes: int, seconds: float = 15) -> None:
        try:
            wait_for("memory", lambda: self.held_bytes() <= most_bytes, seconds)
        except TimeoutError:
            parts = [f"tmpfs {self.cgroup.stat()['shmem'] // MIB}"]
            for process in map(Process.of, self.cgroup.pids()):
                parts.append(f"{process.name} {process.own_bytes() // MIB}")
            held = f"{self.held_bytes() // MIB} MiB ({', '.join(parts)})"
            raise AssertionError(f"the worker holds {held}, over {most_bytes // MIB}") from None

    def disk_bytes(self) -> int:
        """What the worker takes of its disk, with the files that have no name."""
        folder = self.folder / WORKER
        files = [Path(parent, name) for parent, _, names in os.walk(folder) for name in names]
        sizes = {}
        for file in [*files, *Path(f"/proc/{self.pager_of(WORKER).pid}/fd").iterdir()]:
            with suppress(OSError):
                if file.resolve().is_relative_to(folder):
                    stat = file.stat()
                    sizes[stat.st_ino] = stat.st_blocks * 512
        return sum(sizes.values())
