"""A memory cgroup of either version, and what the kernel says of the memory in it."""

import os
import select
import signal
from array import array
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Self

from region import wait_for

IS_V2 = Path("/sys/fs/cgroup/cgroup.controllers").exists()
MOUNT = Path("/sys/fs/cgroup")
PAGE = 4096
# The parts of an entry in `pagemap`.
PRESENT_FILE_PAGE = 1 << 63 | 1 << 61
FRAME = (1 << 55) - 1


class Cgroup:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        folder.mkdir()
        self._oom_events: int | None = None
        # The prefix that runs a command in this cgroup.
        self.enter = ["sh", "-ec", 'echo $$ >"$0"; exec "$@"', str(folder / "cgroup.procs")]

    @classmethod
    def under_own(cls, name: str, controller: str = "memory") -> Self:
        """Makes a cgroup beneath this process's. In version 2 it is made beside that one, because a
        cgroup that has processes cannot have limited children.
        """
        rows = (line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines())
        wanted = "" if IS_V2 else controller
        [own] = (MOUNT / wanted / path[1:] for _, names, path in rows if wanted in names.split(","))
        return cls._under(own.parent if IS_V2 and own != MOUNT else own, name)

    @classmethod
    def _under(cls, parent: Path, name: str) -> Self:
        for folder in [*reversed(parent.parents), parent]:
            if IS_V2 and folder.is_relative_to(MOUNT):
                (folder / "cgroup.subtree_control").write_text("+memory")
        return cls(parent / name)

    def child(self, name: str) -> Self:
        return self._under(self.folder, name)

    def limit(self, limit_bytes: int) -> None:
        """Limits the cgroup's memory, and lets none of it go to swap."""
        ram = "memory.max" if IS_V2 else "memory.limit_in_bytes"
        (self.folder / ram).write_text(str(limit_bytes))
        swap = self.folder / ("memory.swap.max" if IS_V2 else "memory.memsw.limit_in_bytes")
        if swap.exists():
            swap.write_text("0" if IS_V2 else str(limit_bytes))
        if not IS_V2:
            # Version 1 counts a kill in the victim's cgroup alone, and a VMM's goes with the VMM.
            self._oom_events = os.eventfd(0)
            with (self.folder / "memory.oom_control").open() as control:
                request = f"{self._oom_events} {control.fileno()}"
                (self.folder / "cgroup.event_control").write_text(request)

    def ran_out(self) -> bool:
        """Whether the OOM killer has ever acted here."""
        if self._oom_events is not None and select.select([self._oom_events], [], [], 0)[0]:
            return True
        files = self._read_all("memory.events" if IS_V2 else "memory.oom_control")
        return any(_fields(text)["oom_kill"] for text in files)

    def charged_bytes(self) -> int:
        """All that is charged here, with page cache and the kernel's own memory."""
        return int(
            (self.folder / ("memory.current" if IS_V2 else "memory.usage_in_bytes")).read_text()
        )

    def stat(self) -> dict[str, int]:
        """The fields of `memory.stat`, each of which counts the cgroups below too."""
        fields = _fields((self.folder / "memory.stat").read_text())
        return {name: fields.get(f"total_{name}", n) for name, n in fields.items()}

    def cache_bytes(self) -> int:
        """The page cache that the kernel could drop. A tmpfs's pages are no part of it."""
        stat = self.stat()
        return stat["active_file"] + stat["inactive_file"]

    def mapped_from_elsewhere_bytes(self) -> int:
        """The pages of files, such as programs, that are mapped here and charged to another cgroup.
        Each page counts once.
        """
        frames: set[int] = set()
        for pid in self.pids():
            with suppress(FileNotFoundError, ProcessLookupError):
                frames.update(_file_frames(pid))
        own = {folder.stat().st_ino for folder in self._folders()}
        with open("/proc/kpagecgroup", "rb", buffering=0) as owners:
            entries = (os.pread(owners.fileno(), 8, frame * 8) for frame in frames)
            return PAGE * sum(int.from_bytes(entry, "little") not in own for entry in entries)

    def pids(self) -> list[int]:
        return [int(pid) for text in self._read_all("cgroup.procs") for pid in text.split()]

    def kill(self) -> None:
        """Ends every process in the cgroup and below it."""

        def is_empty() -> bool:
            for pid in (pids := self.pids()):
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            return not pids

        wait_for(f"{self.folder} to empty", is_empty)

    def remove(self) -> None:
        def is_gone() -> bool:
            for folder in self._folders():
                # A cgroup stays busy for a moment after its last process has left the list.
                with suppress(OSError):
                    folder.rmdir()
            return not self.folder.exists()

        self.kill()
        wait_for(f"{self.folder} to go", is_gone)
        if self._oom_events is not None:
            os.close(self._oom_events)

    def _folders(self) -> list[Path]:
        """This cgroup's folder and those below it, the deepest first."""
        return [Path(folder) for folder, _, _ in os.walk(self.folder, topdown=False)]

    def _read_all(self, name: str) -> Iterator[str]:
        for folder in self._folders():
            # A VMM's cgroup may be removed at any moment.
            with suppress(OSError):
                yield (folder / name).read_text()


def _fields(text: str) -> dict[str, int]:
    return {name: int(number) for name, number in map(str.split, text.splitlines())}


def _file_frames(pid: int) -> Iterator[int]:
    """The physical pages of files that a process has mapped."""
    with open(f"/proc/{pid}/pagemap", "rb", buffering=0) as pagemap:
        for line in Path(f"/proc/{pid}/maps").read_text().splitlines():
            span, _, _, _, inode, *_ = line.split()
            if inode != "0":
                start, end = (int(address, 16) // PAGE for address in span.split("-"))
                entries = array("Q", os.pread(pagemap.fileno(), (end - start) * 8, start * 8))
                yield from (
                    it & FRAME for it in entries if it & PRESENT_FILE_PAGE == PRESENT_FILE_PAGE
                )
