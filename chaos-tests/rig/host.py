"""One node's machine: its own processes, mounts, network and disk.

The disk and the network outlast a crash of the host. A supervisor starts the node whenever it is
not running, unless a fault keeps it down.
"""

import fcntl
import os
import re
import signal
import subprocess
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from region import Process, processes, wait_for
from rig import network
from rig.network import run

# A tmpfs takes only what is written to it.
DISK_BYTES = 64 << 30
RESTART_AFTER_SECONDS = 0.5
LOG_TAIL_BYTES = 1000
NS_GET_PARENT = 0xB702


def pid_namespace(process: Process) -> int:
    """The inode of a process's PID namespace. A VMM has a namespace to itself, so for a VMM this
    gives the one that it was started from.
    """
    with open(f"/proc/{process.pid}/ns/pid") as own:
        if not process.is_vmm():
            return os.fstat(own.fileno()).st_ino
        with open(fcntl.ioctl(own, NS_GET_PARENT)) as parent:
            return os.fstat(parent.fileno()).st_ino


class Host:
    def __init__(self, role: str, number: int, address: str, folder: Path, logs: Path) -> None:
        self.role = role
        self.number = number
        self.address = address
        self.name = f"{role}-{number}"
        self.disk = folder / self.name
        self.config = logs / f"{self.name}.toml"
        self.log = logs / f"{self.name}.log"
        self.namespace = folder / f"{self.name}.net"
        # Each time that the node ended without being killed, with the end of its log.
        self.exits: list[tuple[float, str]] = []
        self._may_start = threading.Lock()
        self.disk.mkdir()
        self.log.touch()
        run("mount", "-t", "tmpfs", "-o", f"size={DISK_BYTES}", self.name, self.disk)
        network.attach(self.name, address, self.namespace)
        self.boot()

    def boot(self) -> None:
        isolate = ["unshare", "--mount", "--pid", "--fork", "--mount-proc", "--kill-child"]
        # With that signal ignored, the kernel reaps the orphans that this process inherits.
        init = ["env", "--ignore-signal=CHLD", "sleep", "infinity"]
        command = ["nsenter", f"--net={self.namespace}", *isolate, *init]
        self._machine = subprocess.Popen(command, stderr=subprocess.DEVNULL)
        [self.init] = wait_for(
            f"{self.name} to boot",
            lambda: [
                p.pid for p in processes() if (p.parent, p.name) == (self._machine.pid, "sleep")
            ],
        )
        self._pids = os.stat(f"/proc/{self.init}/ns/pid").st_ino
        self._booted_at_byte = self.log.stat().st_size

    def crash(self) -> None:
        """Ends every process at once. Keep the node down until the next `boot`."""
        os.kill(self.init, signal.SIGKILL)
        self._machine.wait(120)

    def supervise(self, binary: Path, env: dict[str, str]) -> None:
        # The shell is there because nsenter stops itself when its own child is stopped.
        shell = ["--mount", "--pid", "--net", "sh", "-c", '"$@"; exit', "sh"]
        node = [str(binary), self.role, "--config", str(self.config)]
        with self.log.open("ab") as log:
            while True:
                with self._may_start:
                    command = ["nsenter", f"--target={self.init}", *shell, *node]
                    started = subprocess.Popen(command, env=env, stdout=log, stderr=log)
                    while started.poll() is None and not self.find(self.role):
                        time.sleep(0.05)
                if started.wait() not in (-signal.SIGKILL, 128 + signal.SIGKILL):
                    words = self.log_from(max(0, self.log.stat().st_size - LOG_TAIL_BYTES))
                    self.exits.append((time.time(), words))
                time.sleep(RESTART_AFTER_SECONDS)

    @contextmanager
    def kept_down(self) -> Iterator[None]:
        with self._may_start:
            yield

    def processes(self) -> list[tuple[Process, str]]:
        """The host's processes, each with its kind: a role, `pager`, `vmm`, or its
        program's name.
        """
        found = []
        for process in processes():
            with suppress(OSError):
                if process.state != "Z" and pid_namespace(process) == self._pids:
                    words = Path(f"/proc/{process.pid}/cmdline").read_text().split("\0")
                    kind = "vmm" if process.is_vmm() else process.name
                    found.append((process, words[1] if words[0].endswith("forkyard") else kind))
        return found

    def find(self, kind: str) -> list[Process]:
        return [process for process, its in self.processes() if its == kind]

    def vmms_in_use(self) -> dict[int, str]:
        """The sandbox of each VMM that has been given one, by the VMM's pid."""
        logged = re.findall(r"sandbox=(\w+).*vmm_pid=(\d+)", self.log_from(self._booted_at_byte))
        sandboxes = {pid: sandbox for sandbox, pid in logged}
        found = {}
        for vmm in self.find("vmm"):
            with suppress(OSError):
                status = Path(f"/proc/{vmm.pid}/status").read_text()
                [own_pid] = re.findall(r"NSpid:.*\t(\d+)\t1\n", status)
                if own_pid in sandboxes:
                    found[vmm.pid] = sandboxes[own_pid]
        return found

    def log_from(self, byte: int) -> str:
        with self.log.open("rb") as log:
            log.seek(byte)
            return log.read().decode(errors="replace")

    def used_bytes(self) -> int:
        disk = os.statvfs(self.disk)
        return (disk.f_blocks - disk.f_bfree) * disk.f_frsize

    def resize_disk(self, size_bytes: int) -> None:
        run("mount", "-o", f"remount,size={size_bytes}", self.disk)
