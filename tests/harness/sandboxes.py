"""Shorthands over the E2B SDK, with deadlines that suit emulated guests."""

import shlex
from pathlib import Path
from typing import Any

from e2b import Sandbox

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
