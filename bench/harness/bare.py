"""QEMU with nothing of Forkyard's around it: no control plane, pager or handshake."""

import fcntl
import json
import os
import re
import shlex
import socket
import struct
import subprocess
from contextlib import ExitStack
from dataclasses import dataclass
from http.client import HTTPConnection
from pathlib import Path
from typing import Any, Self

from harness.guest import PATIENCE_SECONDS, Guest
from harness.host import Network, Stopwatch, disable_huge_pages
from harness.results import Start

# The agent's address, and the commands that set up the host's end of its link as a worker does.
AGENT = ("10.255.255.2", 49983)
LINK = """
link set tap0 address 02:46:59:00:00:01 up
address add 10.255.255.1/30 dev tap0
neighbour add 10.255.255.2 lladdr 02:46:59:00:00:02 dev tap0
"""
TUNSETIFF = 0x4004_54CA
# IFF_TAP, IFF_NO_PI and IFF_VNET_HDR.
TAP_FLAGS = 0x0002 | 0x1000 | 0x4000
PING = b"\n"
# A snapshot's processes are frozen until the agent gets a request that does not ask for that.
THAW = b'{"version":1,"nonce":1,"unix_nanos":0,"identity":null}\n'


@dataclass(frozen=True)
class Image:
    """A snapshot as plain files, and the command line of a VMM in the region that made it."""

    folder: Path
    command: list[str]


class BareVm(Guest):
    """A QEMU that is started and empty, as a worker's spare is.

    With `mapped`, its memory is a private mapping of the image's file, and a load brings only the
    devices. Otherwise its memory is anonymous, and a load brings all that another has saved.
    """

    def __init__(self, image: Image, mapped: bool, huge_pages: bool = True) -> None:
        super().__init__(self._connect, {})
        self.stack = ExitStack()
        self.network = Network()
        self.stack.callback(self.network.close)
        self.monitor, monitor = socket.socketpair()
        self.serial, serial = socket.socketpair()
        for end in (self.monitor, self.serial):
            self.stack.enter_context(end).settimeout(PATIENCE_SECONDS)
        with self.network.entered(), monitor, serial, open("/dev/net/tun", "r+b", 0) as tap:
            fcntl.ioctl(tap, TUNSETIFF, struct.pack("16sH22x", b"tap0", TAP_FLAGS))
            subprocess.run(["ip", "-batch", "-"], input=LINK, text=True, check=True)
            descriptors = {"monitor": monitor.fileno(), "agent": serial.fileno()}
            descriptors["net"] = tap.fileno()
            self.process = subprocess.Popen(
                ["setpriv", "--pdeathsig=KILL", *_command(image, mapped, descriptors)],
                cwd=image.folder,
                stdin=subprocess.DEVNULL,
                pass_fds=list(descriptors.values()),
                preexec_fn=None if huge_pages else disable_huge_pages,
            )
        self.stack.enter_context(self.process)
        self.stack.callback(self.process.kill)
        self.messages = map(json.loads, self.stack.enter_context(self.monitor.makefile("rb")))
        self.migration = ""
        self.devices = b""
        self.is_thawed = False
        self._ask("qmp_capabilities")
        self._ask("migrate-set-parameters", {"max-bandwidth": 1 << 50})
        self._leave_memory_out(mapped)
        if mapped:
            # QEMU already waits for the devices' state on a socket, so that the command to migrate
            # is not timed as part of a load.
            self.devices = (image.folder / "devices").read_bytes()
            self.incoming, theirs = map(self.stack.enter_context, socket.socketpair())
            self._ask("getfd", {"fdname": "state"}, theirs.fileno())
            self._migrate("migrate-incoming")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stack.close()

    def _connect(self) -> HTTPConnection:
        if not self.is_thawed:
            self.serial.sendall(THAW)
            with self.serial.makefile("rb") as replies:
                self.is_thawed = json.loads(replies.readline())["error"] is None
        connection = HTTPConnection(*AGENT, timeout=PATIENCE_SECONDS)
        with self.network.entered():
            connection.connect()
        return connection

    def _next(self) -> Any:
        message = next(self.messages)
        if message.get("event") == "MIGRATION":
            self.migration = message["data"]["status"]
        return message

    def _try(self, name: str, arguments: dict[str, object], descriptors: list[int]) -> Any:
        """Sends a monitor command, and returns QEMU's error, if it has one."""
        command = json.dumps({"execute": name, "arguments": arguments}).encode()
        socket.send_fds(self.monitor, [command], descriptors)
        while not (message := self._next()).keys() & {"return", "error"}:
            pass
        return message.get("error")

    def _ask(self, name: str, arguments: dict[str, object] | None = None, *fds: int) -> None:
        if error := self._try(name, arguments or {}, list(fds)):
            raise RuntimeError(f"QEMU refused {name}: {error}")

    def _leave_memory_out(self, state: bool) -> None:
        states = {"events": True, "x-ignore-shared": state}
        capabilities = [{"capability": name, "state": state} for name, state in states.items()]
        self._ask("migrate-set-capabilities", {"capabilities": capabilities})

    def _migrate(self, command: str) -> None:
        self.migration = ""
        self._ask(command, {"uri": "fd:state"})

    def _resume_once_migrated(self) -> None:
        while self.migration not in ("completed", "failed"):
            self._next()
        if self.migration == "failed":
            raise RuntimeError("QEMU's migration failed")
        # QEMU reports the end of a migration just before it will accept `cont`.
        while error := self._try("cont", {}, []):
            if "not finalized" not in error["desc"]:
                raise RuntimeError(f"QEMU refused to resume: {error}")

    def set_state_file(self, state: int) -> None:
        """Gives QEMU the file that it is to load or save, rewound to its start."""
        os.lseek(state, 0, os.SEEK_SET)
        self._ask("getfd", {"fdname": "state"}, state)

    def load(self, watch: Stopwatch | None = None, **phases: float) -> Start:
        """Loads the saved state, and returns once the guest has answered a ping."""
        watch = watch or Stopwatch()
        if self.devices:
            self.incoming.sendall(self.devices)
            self.incoming.shutdown(socket.SHUT_WR)
        else:
            self._migrate("migrate-incoming")
        self._resume_once_migrated()
        phases["restore"] = watch.lap()
        self.serial.sendall(PING)
        if self.serial.recv(1) != PING:
            raise RuntimeError("the guest did not answer its ping")
        return Start(watch, watch.total(), phases | {"guest": watch.lap()})

    def save(self, state: int) -> None:
        """Stops the guest, writes out all of its memory and devices, and lets it go on."""
        self._leave_memory_out(False)
        self.set_state_file(state)
        self._ask("stop")
        self._migrate("migrate")
        self._resume_once_migrated()


def _command(image: Image, mapped: bool, descriptors: dict[str, int]) -> list[str]:
    """A worker's command line for QEMU, with other sources of memory, disk and descriptors."""
    line = shlex.join(image.command[1:])
    backend = "file,mem-path=memory,share=off" if mapped else "ram"
    for pattern, replacement in [
        (r"-backend-file(,id=ram,size=\w+)\S+", rf"-backend-{backend}\1"),
        (r"-add-fd \S+ -blockdev \S+", "-drive file=disk,format=raw,if=none,id=disk,snapshot=on"),
        # A worker's VMM listens, so that it can be adopted. These sockets are connected already.
        *((rf"id={name},fd=\S+", f"id={name},fd={fd}") for name, fd in descriptors.items()),
    ]:
        line, count = re.subn(pattern, replacement, line)
        if count != 1:
            raise RuntimeError(f"a worker's command line for QEMU has no {pattern}")
    return [image.command[0], *shlex.split(line)]
