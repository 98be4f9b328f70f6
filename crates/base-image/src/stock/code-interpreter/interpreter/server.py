"""Serves the contexts on loopback. The gateway has checked the sandbox's token."""

import asyncio
import json
import os
import re
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any

from tornado.iostream import StreamClosedError
from tornado.web import Application, HTTPError, RequestHandler

from . import CHART, RUN, TABLE
from .contexts import Context

PORT = 49999
READY = Path("/dev/shm/interpreter-is-ready")
LANGUAGES = {"python": "python", "python3": "python", "py": "python", "bash": "bash", "sh": "bash"}
MAX_CONTEXTS = 64
MAX_GATHERED_CHARS = 16 << 20
# The after-fork hook writes it in each new run, soon after the agent has set the clock.
VARIABLES = RUN / "variables"
HOOK_SECONDS = 10
# It puts the libraries, and what drawing needs, in the template's memory.
WARM_UP = """
def _():
    import numpy, pandas, matplotlib.pyplot as plt
    plt.plot(numpy.arange(2)); plt.show(); display(pandas.DataFrame({"a": [1]}))
_(); del _
"""
FORMATS = {
    "text/plain": "text",
    "text/html": "html",
    "text/markdown": "markdown",
    "text/latex": "latex",
    "image/svg+xml": "svg",
    "image/png": "png",
    "image/jpeg": "jpeg",
    "application/pdf": "pdf",
    "application/json": "json",
    "application/javascript": "javascript",
}
OURS = {TABLE: "data", CHART: "chart"}
SHOWN = ("execute_result", "display_data")

contexts: dict[str, Context] = {}
defaults: dict[str, str] = {}
choosing: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)


class Refusal(HTTPError):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(status)
        self.message = message


def language_called(name: object) -> str:
    if language := LANGUAGES.get(str(name or "python").strip().lower()):
        return language
    raise Refusal(400, f"the language {name!r} is not supported; use python or bash")


def context_called(name: str) -> Context:
    if context := contexts.get(name):
        return context
    raise Refusal(404, f"context {name} was not found")


async def new_context(language: str, cwd: str | None) -> Context:
    context = Context(language, os.path.abspath(cwd or "."))
    if not os.path.isdir(context.cwd):
        raise Refusal(400, f"cwd {cwd!r} is not a folder")
    async with choosing["new"]:
        if len(contexts) >= MAX_CONTEXTS:
            raise Refusal(429, f"a sandbox has at most {MAX_CONTEXTS} contexts; remove some")
        await context.start()
        contexts[context.id] = context
    return context


async def default_context(language: str) -> Context:
    async with choosing[language]:
        if defaults.get(language) not in contexts:
            defaults[language] = (await new_context(language, None)).id
    return contexts[defaults[language]]


def traceback_of(error: dict[str, Any]) -> str:
    plain = re.sub(r"\x1b\[[0-9;]*m", "", "\n".join(error["traceback"]))
    return plain or f"{error['ename']}: {error['evalue']}"


def event_for(kind: str, content: dict[str, Any]) -> dict[str, Any] | None:
    if kind == "stream":
        return {"type": content["name"], "text": content["text"], "timestamp": time.time_ns()}
    if kind == "execute_input":
        return {"type": "number_of_executions", "execution_count": content["execution_count"]}
    if kind == "error":
        name, value = content["ename"], content["evalue"]
        return {"type": "error", "name": name, "value": value, "traceback": traceback_of(content)}
    if kind not in SHOWN:
        return None
    data = dict(content["data"])
    result = {name: data.pop(it) for it, name in FORMATS.items() if it in data}
    result |= {name: json.loads(data.pop(it)) for it, name in OURS.items() if it in data}
    return result | {"type": "result", "is_main_result": kind == SHOWN[0], "extra": data}


def clock_offset() -> float:
    """The agent sets the clock whenever the guest has stood still. The monotonic one stays."""
    # A reading that is interrupted halfway is too low.
    return max(time.time() - time.monotonic() for _ in range(5))


def run_mark() -> int:
    return VARIABLES.stat().st_mtime_ns if VARIABLES.exists() else 0


class Handler(RequestHandler):
    def field(self, name: str, kind: type) -> Any:
        try:
            value = json.loads(self.request.body or "{}").get(name)
        except (ValueError, AttributeError):
            raise Refusal(400, "the body must be a JSON object") from None
        if not isinstance(value, kind | None):
            raise Refusal(400, f"{name} must be of the type {kind.__name__}")
        return value

    def write_error(self, status_code: int, **details: Any) -> None:
        error = details["exc_info"][1]
        self.finish({"message": error.message if isinstance(error, Refusal) else str(error)})


class Execute(Handler):
    """E2B's: a line of JSON for each thing that the cell does."""

    running: Context | None = None
    is_abandoned = False

    async def post(self) -> None:
        named, code = self.field("context_id", str), self.field("code", str) or ""
        language = language_called(self.field("language", str))
        variables = {k: str(v) for k, v in (self.field("env_vars", dict) or {}).items()}
        self.offset, self.mark = clock_offset(), run_mark()
        context = context_called(named) if named else await default_context(language)
        async with context.turn:
            if self.is_abandoned:
                return
            self.running = context
            async for message in context.run(code, variables):
                if event := event_for(*message):
                    self.write(json.dumps(event) + "\n")
                    with suppress(StreamClosedError):
                        await self.flush()
            self.running = None

    def on_connection_close(self) -> None:
        self.is_abandoned = True
        if self.running:
            self.interruption = asyncio.ensure_future(self.interrupt_unless_in_a_new_run())

    async def interrupt_unless_in_a_new_run(self) -> None:
        """A fork or a resume drops every connection, and its cell must go on."""
        if abs(clock_offset() - self.offset) > 0.002:
            await asyncio.sleep(HOOK_SECONDS)
        if self.running and run_mark() == self.mark:
            await self.running.interrupt()


class Run(Handler):
    """PandaStack's: all of it at the end."""

    async def post(self, name: str) -> None:
        context, code = context_called(name), self.field("code", str) or ""
        seconds = (self.field("timeout_ms", int) or 0) / 1000
        texts: dict[str, list[str]] = {"stdout": [], "stderr": [], "error": []}
        results, chars, timed_out = [], 0, False

        async def expire() -> None:
            nonlocal timed_out
            await asyncio.sleep(seconds)
            timed_out = True
            await context.interrupt()

        async with context.turn:
            began, expiry = time.monotonic(), seconds and asyncio.create_task(expire())
            async for kind, content in context.run(code, {}):
                chars += len(str(content))
                if kind == "error":
                    texts["error"].append(traceback_of(content))
                elif chars > MAX_GATHERED_CHARS:
                    texts["error"][:1] = [f"its output past {MAX_GATHERED_CHARS} bytes is left out"]
                elif kind == "stream":
                    texts[content["name"]].append(content["text"])
                elif kind in SHOWN:
                    results += [
                        {"type": it, "data": data if isinstance(data, str) else json.dumps(data)}
                        for it, data in content["data"].items()
                        if it not in OURS
                    ]
            if expiry:
                expiry.cancel()
        self.write(
            {name: "".join(parts) for name, parts in texts.items()}
            | {"results": results, "exit_code": int(bool(texts["error"])), "timed_out": timed_out}
            | {"duration_ms": int((time.monotonic() - began) * 1000)}
        )


class Contexts(Handler):
    def get(self) -> None:
        self.set_header("Content-Type", "application/json")
        self.write(json.dumps([context.describe() for context in contexts.values()]))

    async def post(self) -> None:
        language = language_called(self.field("language", str))
        self.write((await new_context(language, self.field("cwd", str))).describe())


class Removal(Handler):
    async def delete(self, name: str) -> None:
        await contexts.pop(context_called(name).id).close()


class Restart(Handler):
    async def post(self, name: str) -> None:
        await context_called(name).restart()


async def main() -> None:
    routes: Any = [
        ("/execute", Execute),
        ("/run/([^/]+)", Run),
        ("/contexts", Contexts),
        ("/contexts/([^/]+)", Removal),
        ("/contexts/([^/]+)/restart", Restart),
    ]
    async for kind, content in (await default_context("python")).run(WARM_UP, {}, counted=False):
        if kind == "error":
            raise SystemExit(traceback_of(content))
    Application(routes).listen(PORT, "127.0.0.1")
    READY.touch()
    await asyncio.Event().wait()


if __name__ == "__main__":
    asyncio.run(main())
