"""A context is a kernel of its own, which runs one cell at a time."""

import asyncio
import queue
import secrets
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any

from jupyter_client.manager import AsyncKernelManager

from . import RUN

ARGUMENTS = ["--ext=interpreter.kernel", "--HistoryManager.enabled=False"]
START_SECONDS = 300
DEATH = {
    "ename": "KernelDied",
    "evalue": "the kernel died, perhaps out of memory; the next cell starts with no variables",
    "traceback": [],
}

# A Jupyter message's type and content.
Message = tuple[str, dict[str, Any]]


class Context:
    def __init__(self, language: str, cwd: str) -> None:
        self.id, self.language, self.cwd = secrets.token_hex(16), language, cwd
        self.turn = asyncio.Lock()
        self.is_closed = False
        # A kernel ignores an interrupt until it has begun the cell, so an early one is kept.
        self.has_begun = self.owes_interrupt = False

    def describe(self) -> dict[str, str]:
        return {"id": self.id, "language": self.language, "cwd": self.cwd}

    async def start(self) -> None:
        sockets = str(RUN / secrets.token_hex(8))
        self.kernel = AsyncKernelManager(transport="ipc", ip=sockets)
        # A kernel that is not independent wakes each second, to see if its parent lives.
        await self.kernel.start_kernel(cwd=self.cwd, extra_arguments=ARGUMENTS, independent=True)
        self.client = self.kernel.client()
        self.client.start_channels(stdin=False, hb=False)
        await self.client.wait_for_ready(START_SECONDS)

    async def _stop(self) -> None:
        """A cell that is running ends, and lets go of its turn."""
        if self.kernel.has_kernel:
            await self.kernel.signal_kernel(9)

    async def _clear(self) -> None:
        (RUN / f"pid-{getattr(self.kernel.provisioner, 'pid', 0)}").unlink(missing_ok=True)
        self.client.stop_channels()
        await self.kernel.shutdown_kernel(now=True)

    async def restart(self) -> None:
        await self._stop()
        async with self.turn:
            await self._clear()
            await self.start()

    async def close(self) -> None:
        self.is_closed = True
        await self._stop()
        async with self.turn:
            await self._clear()

    async def interrupt(self) -> None:
        self.owes_interrupt = not self.has_begun
        if self.has_begun:
            await self.kernel.interrupt_kernel()

    async def run(
        self, code: str, variables: dict[str, str], counted: bool = True
    ) -> AsyncIterator[Message]:
        """The caller has the turn, and reads to the end."""
        self.has_begun = self.owes_interrupt = False
        if not await self.kernel.is_alive() and not self.is_closed:
            await self._clear()
            await self.start()
        if self.language == "bash":
            code = f"%%bash\n{code}\n"
        if variables:
            self._lend(variables)
        request = self.client.execute(
            code, store_history=counted, allow_stdin=False, stop_on_error=False
        )
        if variables:
            self._lend({})
        while True:
            try:
                message = await self.client.get_iopub_msg(timeout=1)
            except queue.Empty:
                if await self.kernel.is_alive():
                    continue
                yield "error", DEATH
                return
            if message["parent_header"].get("msg_id") != request:
                continue
            if message["content"].get("execution_state") == "idle":
                break
            if message["msg_type"] == "execute_input":
                self.has_begun = True
                if self.owes_interrupt:
                    await self.interrupt()
            yield message["msg_type"], message["content"]
        # The replies say nothing new.
        with suppress(queue.Empty):
            while True:
                await self.client.get_shell_msg(timeout=0)

    def _lend(self, variables: dict[str, str]) -> None:
        call = f"__import__('interpreter.kernel').kernel.lend({variables!r})"
        self.client.execute(call, silent=True, stop_on_error=False)
