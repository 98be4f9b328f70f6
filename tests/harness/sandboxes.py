"""Shorthands over the E2B SDK, with deadlines that suit emulated guests."""

import secrets
import shlex
import zlib
from pathlib import Path
from typing import Any, Self

from e2b import Sandbox

import pattern

LIFETIME_SECONDS = 1800
PATIENCE_SECONDS = 300


def create(**options: Any) -> Sandbox:
    return Sandbox.create(
        "base", timeout=LIFETIME_SECONDS, request_timeout=PATIENCE_SECONDS, **options
    )


def fork(parent: Sandbox, placement: str) -> Sandbox:
    """Forks one child, on the `same-host` or an `other-host`."""
    header = {"Forkyard-Placement": placement}
    [child] = parent.fork(timeout=LIFETIME_SECONDS, api_headers=header)
    if isinstance(child, Exception):
        raise child
    return child


def shell(sandbox: Sandbox, command: str) -> str:
    return sandbox.commands.run(command, timeout=PATIENCE_SECONDS).stdout.strip()


def start_keeper(sandbox: Sandbox, mib: int) -> None:
    """Starts `keeper.py` in the guest, with `mib` MiB of random memory."""
    sandbox.files.write("keeper.py", Path(__file__).with_name("keeper.py").read_text())
    shell(sandbox, f"python3 keeper.py {mib}")


def ask_keeper(sandbox: Sandbox, question: str) -> str:
    ask = f"echo {shlex.quote(question)} >&3 && read -r answer <&3 && echo $answer"
    return shell(sandbox, f"exec 3<>/dev/tcp/127.0.0.1/7000 && {ask}")


class Witness:
    """Writes to a guest through `pattern.py`, and keeps on the host what the guest should have."""

    def __init__(self, sandbox: Sandbox) -> None:
        self.sandbox = sandbox
        self._memory = pattern.Contents()
        self._files: dict[str, int] = {}

    @classmethod
    def start(cls, sandbox: Sandbox) -> Self:
        sandbox.files.write("pattern.py", Path(pattern.__file__).read_text())
        shell(sandbox, "python3 -S pattern.py")
        return cls(sandbox)

    def write(self, name: str, mib: int, skipped: int = 0) -> None:
        seed = secrets.randbits(32)
        self._memory.write(name, mib, seed, skipped)
        self._tell(f"write {name} {mib} {seed} {skipped}")

    def free(self, name: str) -> None:
        self._memory.free(name)
        self._tell(f"free {name}")

    def write_file(self, name: str, mib: int) -> None:
        seed = secrets.randbits(32)
        self._files[name] = 0
        for block in pattern.blocks(mib, seed):
            self._files[name] = zlib.crc32(block, self._files[name])
        self._tell(f"write_file {name} {mib} {seed}")

    def delete_file(self, name: str) -> None:
        del self._files[name]
        shell(self.sandbox, f"rm {name}")

    def state(self) -> dict[str, int]:
        """Each request for a checksum, with its right answer as of now."""
        files = {f"file_checksum {name}": checksum for name, checksum in self._files.items()}
        return {"checksum": self._memory.checksum()} | files

    def check(self, sandbox: Sandbox | None = None, state: dict[str, int] | None = None) -> None:
        """Checks memory and disk: by default, those of this sandbox against its present state."""
        state = state or self.state()
        found = {request: int(ask_keeper(sandbox or self.sandbox, request)) for request in state}
        assert found == state, f"the guest has {found}, not {state}"

    def _tell(self, request: str) -> None:
        assert ask_keeper(self.sandbox, request) == "None", f"`{request}` failed"
