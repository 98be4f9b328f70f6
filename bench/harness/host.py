"""The machine that the benchmarks run on."""

import ctypes
import os
import platform
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

LIBC = ctypes.CDLL(None, use_errno=True)
NETWORK_NAMESPACE = 0x4000_0000
PR_SET_THP_DISABLE = 41
QUIET_SECONDS = 0.1
QUIET_WITHIN_SECONDS = 60


def describe() -> dict[str, object]:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    model = next(line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    kernel = platform.release().partition("-")[0]
    return {"processor": model, "cores": cores(), "memory_gib": memory >> 30, "kernel": kernel}


def cores() -> int:
    return len(os.sched_getaffinity(0))


def busy_seconds() -> float:
    user, nice, system = Path("/proc/stat").read_text().split()[1:4]
    return (int(user) + int(nice) + int(system)) / os.sysconf("SC_CLK_TCK")


def wait_for_quiet() -> None:
    """Waits out what the last sample left running, so that the next does not pay for it."""
    allowed = QUIET_SECONDS * max(0.25, cores() / 20)
    deadline = time.monotonic() + QUIET_WITHIN_SECONDS
    while time.monotonic() < deadline:
        before = busy_seconds()
        time.sleep(QUIET_SECONDS)
        if busy_seconds() - before <= allowed:
            return
    raise TimeoutError("the machine stays busy; stop whatever else runs on it")


class Stopwatch:
    def __init__(self) -> None:
        self.began = self.lapped = time.perf_counter()

    def total(self) -> float:
        """The time since the start, in milliseconds. A lap has the same unit."""
        return (time.perf_counter() - self.began) * 1000

    def lap(self) -> float:
        before = self.lapped
        self.lapped = time.perf_counter()
        return (self.lapped - before) * 1000


def _checked(result: int) -> None:
    if result != 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def disable_huge_pages() -> None:
    """Turns huge pages off for this process and its children, which then use no more memory than
    they touch.
    """
    _checked(LIBC.prctl(PR_SET_THP_DISABLE, *map(ctypes.c_ulong, (1, 0, 0, 0))))


def _current_network() -> int:
    return os.open("/proc/thread-self/ns/net", os.O_RDONLY)


def leave_network() -> None:
    """Moves this thread, and all that it starts from now on, into an empty network namespace."""
    _checked(LIBC.unshare(NETWORK_NAMESPACE))


class Network:
    """A network namespace, which lasts until it is closed."""

    def __init__(self) -> None:
        self.descriptor = _current_network()
        with self.entered():
            leave_network()
            os.close(self.descriptor)
            self.descriptor = _current_network()

    @contextmanager
    def entered(self) -> Iterator[None]:
        home = _current_network()
        try:
            _checked(LIBC.setns(self.descriptor, NETWORK_NAMESPACE))
            yield
        finally:
            _checked(LIBC.setns(home, NETWORK_NAMESPACE))
            os.close(home)

    def close(self) -> None:
        os.close(self.descriptor)
